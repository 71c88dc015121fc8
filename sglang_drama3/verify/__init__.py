"""`sglang-drama3 verify`."""

import argparse
import re
import sys

from sglang_drama3.hub import add_model_flag, resolve


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "sglang-drama3 verify",
        description="Compares the GPU kernels with their float32 references, on this card and "
        "these weights: one by one, layer by layer, along whole takes, beside a running codec, and "
        "in the codec.",
    )
    add_model_flag(parser)
    parser.add_argument("--device", type=_gpu, default="cuda", help="cuda (the default) or cuda:N")
    arguments = parser.parse_args(argv)

    import torch

    if arguments.device >= torch.cuda.device_count():
        return _fail(f"there is no CUDA device {arguments.device} to verify")

    from drama3_kernels import fused
    from drama3_kernels.fused import tiles
    from sglang_drama3.preflight import check_gpu
    from sglang_drama3.verify.parts import Verification

    check_gpu(arguments.model_path, arguments.device)
    folder, device = resolve(arguments.model_path), torch.device("cuda", arguments.device)
    torch.cuda.set_device(device)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, weights {folder}")
    print(f"Kernel tiles: {tiles.load()}", flush=True)
    if failed := Verification(folder, device, fused).run():
        return _fail(f"FAILED: {', '.join(failed)}")
    print("Every part passed.")
    return 0


def _gpu(text: str) -> int:
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", text)):
        raise argparse.ArgumentTypeError("must be cuda or cuda:N; a CPU runs the reference itself")
    return int(match[1] or 0)


def _fail(message: str) -> int:
    print(f"sglang-drama3 verify: {message}", file=sys.stderr)
    return 1
