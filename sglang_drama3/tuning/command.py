"""`sglang-drama3 tune`."""

import argparse
import sys
from pathlib import Path

from sglang_drama3.errors import KernelMismatchError
from sglang_drama3.hub import add_model_flag, resolve

_CONTEXT = 2048


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "sglang-drama3 tune",
        description="Times the kernels' tile candidates on this GPU, checks the winners against "
        "the reference, and saves a table that `serve` then loads. Keep the card otherwise idle.",
    )
    add_model_flag(parser)
    parser.add_argument(
        "--output",
        type=Path,
        help="write the table here, where `serve` does not look for it, and the codec's beside it",
    )
    arguments = parser.parse_args(argv)

    import torch

    if not torch.cuda.is_available():
        print("sglang-drama3 tune: there is no CUDA device to tune for", file=sys.stderr)
        return 1
    return _tune(arguments.model_path, arguments.output)


def _tune(model_path: str, output: Path | None) -> int:
    from drama3_kernels.fused import tiles
    from sglang_drama3.preflight import check_gpu
    from sglang_drama3.selfcheck.model import check_kernels
    from sglang_drama3.tuning.codec import tune_codec
    from sglang_drama3.tuning.model import load_abridged, served_shapes, tune

    check_gpu(model_path, 0)
    folder = resolve(model_path)
    model = load_abridged(folder, _CONTEXT)
    print("Compiling the candidates. Times are for a step of a few layers.", flush=True)
    for gain in tune(model):
        print(
            f"{gain.rows:5d} rows{', with prompts' * gain.has_prefills}: "
            f"{gain.before * 1e6:.0f} us by default, {gain.after * 1e6:.0f} us tuned",
            flush=True,
        )
    try:
        check_kernels(model, served_shapes())
    except KernelMismatchError as error:
        print(f"sglang-drama3 tune: {error}. No table was saved.", file=sys.stderr)
        return 1
    path = output or tiles.user_table_path()
    tiles.write(path)
    print(f"Saved {len(tiles.table)} tiles to {path}")
    try:
        for line in tune_codec(folder, output):
            print(line, flush=True)
    except KernelMismatchError as error:
        print(f"sglang-drama3 tune: {error}. The codec's table was not saved.", file=sys.stderr)
        return 1
    return 0
