"""Refuses a GPU or a checkpoint that cannot be served, before anything is downloaded."""

import json
from pathlib import Path

from sglang_drama3.errors import CheckpointError

INT4_MODEL, INT4_METHOD = "fishaudio/drama-3-int4", "drama3-int4"
USE_BUILT_IN = (
    "SGLang-Omni's built-in backend serves the INT4 checkpoint, from compute capability 8.0: "
    f"SGLANG_DRAMA3_DISABLE=1 sgl-omni serve --model-path {INT4_MODEL}"
)
_PUBLISHED_BYTES = 39_600_000_000  # Drama 3 without its codec
# A floor only: the engine makes the exact check once it has loaded.
_WORKING_BYTES = 6 << 30
_HOPPER = (9, 0)


def check_gpu(model_path: str, gpu: int) -> None:
    """Raises unless `gpu` can run the kernels and has room for the weights."""
    import torch  # the command line loads this module, and must answer --help at once

    refuse_int4(model_path)
    card = torch.cuda.get_device_properties(gpu)
    if (card.major, card.minor) < _HOPPER:
        raise CheckpointError(
            f"GPU {gpu} ({card.name}) has compute capability {card.major}.{card.minor}; the FP8 "
            f"kernels need Hopper (9.0) or later, such as an H100 or a B200. {USE_BUILT_IN}"
        )
    weights = weight_bytes(model_path)
    needed, free = weights + _WORKING_BYTES, _free_bytes(gpu, str(card.uuid))
    if free < needed:
        raise CheckpointError(
            f"GPU {gpu} ({card.name}) has {free / 2**30:.1f} of {card.total_memory / 2**30:.1f} "
            f"GiB free, but {model_path} needs at least {needed / 2**30:.1f} GiB, "
            f"{weights / 2**30:.1f} of them for weights; free it, or choose another card with "
            "CUDA_VISIBLE_DEVICES" + (f". {USE_BUILT_IN}" if card.total_memory < needed else "")
        )


def refuse_int4(model_path: str | Path) -> None:
    """Knows a hub id by its name and a folder by its config, so that nothing has to be fetched."""
    try:
        config = json.loads((Path(model_path).expanduser() / "config.json").read_bytes())
        int4 = config["quantization_config"]["quant_method"] == INT4_METHOD
    except (OSError, ValueError, LookupError, TypeError):  # the parser says what is wrong
        int4 = str(model_path).partition("@")[0].lower() == INT4_MODEL
    if int4:
        raise CheckpointError(
            f"{model_path} is the INT4 checkpoint (quant_method {INT4_METHOD!r}), and "
            f"sglang-drama3 serves only the FP8 one. {USE_BUILT_IN}"
        )


def weight_bytes(model_path: str) -> int:
    """A hub id counts as the published checkpoint, so that nothing has to be fetched."""
    folder = Path(model_path).expanduser()
    if not folder.is_dir():
        return _PUBLISHED_BYTES
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def _free_bytes(gpu: int, uuid: str) -> int:
    """Asks the driver, since asking CUDA would leave this process a context on the card."""
    import pynvml
    import torch

    try:
        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")).free
    except pynvml.NVMLError:  # as for a MIG slice
        return torch.cuda.mem_get_info(gpu)[0]
