"""`sglang-drama3 serve`: the preset, the user's flags on top, then SGLang-Omni's launcher."""

import argparse
import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sglang_drama3.api.settings import ApiSettings
from sglang_drama3.runtime.config import ENGINE_STAGE, Drama3ServerConfig
from sglang_drama3.runtime.launchers.register import register


def serve(
    model_path: str | Path | None,
    device: str | None,
    host: str,
    port: int,
    api_settings: dict[str, Any],
    extra_args: list[str],
) -> None:
    """Blocks while it serves. None leaves a value to the config file.

    `extra_args` are flags of `sgl-omni serve`. A bad one raises ValueError.
    """
    flags, dotted = _parser().parse_known_args(extra_args)
    logging.basicConfig(
        level=flags.log_level.upper(), format="%(asctime)s [%(levelname)s] %(name)s: %(message)s"
    )
    for flag, value in (
        ("--model-path", model_path),
        ("--device", device),
        (f"--{ENGINE_STAGE}.engine.mem_fraction_static", flags.mem_fraction_static),
    ):
        if value is not None:
            dotted += [flag, str(value)]
    with _importing():
        config = load_config(flags.config, dotted)
        from sglang_omni.serve.launcher import DEFAULT_TTS_BATCH_MAX_ITEMS, launch_server
        from sglang_omni.utils.logging import configure_dependency_loggers
    config.api = ApiSettings.model_validate(_merged(config.api.model_dump(), api_settings))
    configure_dependency_loggers()
    launch_server(
        config,
        host=host,
        port=port,
        model_name=flags.model_name,
        log_level=flags.log_level,
        allowed_local_media_path=flags.allowed_local_media_path,
        allowed_media_domains=[d for ds in flags.allowed_media_domain for d in ds.split(",")],
        tts_batch_max_items=flags.tts_batch_max_items or DEFAULT_TTS_BATCH_MAX_ITEMS,
        skip_server_warmup=flags.skip_server_warmup,
    )


def configured(extra_args: list[str]) -> Drama3ServerConfig:
    """What the config file and the dotted flags among `extra_args` set."""
    flags, dotted = _parser().parse_known_args(extra_args)
    with _importing():
        return load_config(flags.config, dotted)


@contextmanager
def _importing() -> Iterator[None]:
    gc.disable()  # collecting would take a fifth of the time of SGLang's imports
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def load_config(path: str | Path | None, dotted: list[str]) -> Drama3ServerConfig:
    """A config file, or the defaults, which equal the preset; then SGLang-Omni's dotted flags."""
    from sglang_omni.config.manager import ConfigManager

    register()
    manager = ConfigManager.from_file(str(path)) if path else ConfigManager(Drama3ServerConfig())
    if not isinstance(manager.config, Drama3ServerConfig):
        raise ValueError(f"{path} must have config_cls: {Drama3ServerConfig.__name__}")
    try:
        pairs = manager.parse_extra_args(dotted)
    except ValueError:  # it repeats the word that is left over, which may be a key
        flags = ", ".join(word.partition("=")[0] for word in dotted if word.startswith("--"))
        problem = f"each of these flags takes exactly one value: {flags}"
        raise ValueError(problem if flags else "a value follows no flag") from None
    return manager.merge_config(pairs)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("sglang-drama3 serve", add_help=False, allow_abbrev=False)
    parser.add_argument("--config")
    parser.add_argument("--model-name")
    levels = ("debug", "info", "warning", "error", "critical")
    parser.add_argument("--log-level", choices=levels, default="info")
    parser.add_argument("--allowed-local-media-path", "--allowed_local_media_path")
    parser.add_argument(
        "--allowed-media-domain", "--allowed_media_domain", action="append", default=[]
    )
    parser.add_argument("--tts-batch-max-items", type=int)
    parser.add_argument("--mem-fraction-static")
    parser.add_argument("--skip-server-warmup", "--skip_server_warmup", action="store_true")
    return parser


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if nested else value
    return merged
