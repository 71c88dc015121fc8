"""What every benchmark does first: read its arguments, and say what it runs on.

This folder has no `__init__.py`. SGLang-Omni's checkout has a `benchmarks` folder without one too,
and Python joins the two only as long as neither is a regular package.
"""

import argparse


def argument_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        f"python -m benchmarks.{name}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def open_gpu(parser: argparse.ArgumentParser) -> None:
    """Names the card and the versions behind the figures, or exits if there is no card."""
    import torch  # here, since the clients of a server need neither
    import triton

    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
