"""Puts our pipeline in SGLang-Omni's registry, in place of the built-in Drama 3 backend."""

import os
import sys

from sglang_drama3.runtime.config import Drama3ServerConfig
from sglang_drama3.runtime.launchers import yaml_errors

_ARCHITECTURE = Drama3ServerConfig.architecture


def register() -> None:
    """Idempotent. With SGLANG_DRAMA3_DISABLE=1 a checkpoint still selects the built-in.

    Either way, a config file can name either class in `config_cls`.
    """
    from sglang_omni.models.registry import PIPELINE_CONFIG_REGISTRY

    yaml_errors.hide_values()
    configs = PIPELINE_CONFIG_REGISTRY.configs
    if Drama3ServerConfig in configs.values():
        return
    if os.environ.get("SGLANG_DRAMA3_DISABLE") == "1":
        configs[f"{_ARCHITECTURE}:sglang-drama3"] = Drama3ServerConfig
        return
    if _ARCHITECTURE in configs:
        configs[f"{_ARCHITECTURE}:built-in"] = configs[_ARCHITECTURE]
    configs[_ARCHITECTURE] = Drama3ServerConfig
    # Logging is not set up yet when the registry loads.
    print(
        "sglang-drama3 serves Drama 3 here; SGLANG_DRAMA3_DISABLE=1 selects the built-in backend",
        file=sys.stderr,
    )
