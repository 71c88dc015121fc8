"""Settles the device of each stage, before anything is downloaded."""

import logging

from sglang_drama3.preflight import weight_bytes
from sglang_drama3.runtime.config import Drama3ServerConfig

logger = logging.getLogger(__name__)

_SMALL_WEIGHTS = 1 << 30


def placed(config: Drama3ServerConfig, gpus: int) -> Drama3ServerConfig:
    """Returns a copy whose stages have a `gpu`, one of `gpus`, unless they run on the CPU."""
    config = config.model_copy(deep=True)
    if config.device == "auto" and not gpus and weight_bytes(config.model_path) < _SMALL_WEIGHTS:
        logger.warning("No GPU is visible: running this small checkpoint on the CPU")
        config.device = "cpu"
    if config.device == "cpu":
        for stage in config.stages:
            stage.gpu = None
        return config
    if not gpus:
        raise ValueError(
            f"no GPU is visible to serve {config.model_path}; `sglang-drama3 serve --demo` needs "
            "none, and --device cpu runs any checkpoint, far slower than real time"
        )
    for stage in config.stages:
        if isinstance(stage.gpu, list):
            (stage.gpu,) = stage.gpu
        if stage.gpu is None or stage.gpu >= gpus:
            raise ValueError(
                f"{stage.name}.gpu is {stage.gpu}, but the visible GPUs are 0 to {gpus - 1}"
            )
    return config
