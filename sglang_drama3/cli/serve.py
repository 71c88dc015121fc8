"""`sglang-drama3 serve`."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from sglang_drama3.api.settings import ApiSettings
from sglang_drama3.cli import presets
from sglang_drama3.errors import BackendError
from sglang_drama3.hub import DEFAULT_MODEL
from sglang_drama3.voices.settings import VoiceSettings

_DEMO_NOTICE = (
    "DEMO: this server has a tiny checkpoint of random weights. The API is the real one, but the "
    "audio is noise, not speech."
)


def main(argv: list[str]) -> int:
    arguments, passed_on = _parser().parse_known_args(argv)
    try:
        with ExitStack() as stack:
            _serve(arguments, passed_on, stack)
    except ValidationError as error:
        return _refuse("; ".join(map(_problem, error.errors())))
    except (ValueError, OSError, BackendError) as error:
        return _refuse(str(error))
    return 0


def _serve(arguments: argparse.Namespace, passed_on: list[str], stack: ExitStack) -> None:
    settings = _api_settings(arguments)
    ApiSettings.model_validate(settings)  # now, since the imports below take a while
    if arguments.config:
        passed_on = ["--config", str(presets.find(arguments.config)), *passed_on]
    model_path, device = arguments.model_path, arguments.device
    if arguments.demo:
        print(_DEMO_NOTICE, file=sys.stderr, flush=True)
    from sglang_drama3.runtime.launchers.command import configured, serve

    if arguments.demo:
        from sglang_drama3.synthetic import write_checkpoint

        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="drama3-demo-")))
        model_path = write_checkpoint(scratch / "checkpoint")
        config = configured(passed_on) if passed_on else None
        if config is None or config.device == "auto":
            device = device or "cpu"
        # The demo's uploads stay out of the usual store, but go to one that the user chose.
        if not (config.api.voices if config else VoiceSettings()).chosen_store():
            settings.setdefault("voices", {}).setdefault("store_dir", str(scratch / "voices"))
        passed_on = ["--model-name", "demo-noise", *passed_on]
    serve(model_path, device, arguments.host, arguments.port, settings, passed_on)


def _problem(error: ErrorDetails) -> str:
    place, message = ".".join(map(str, error["loc"])), error["msg"].removeprefix("Value error, ")
    return f"{place}: {message}" if place else message


def _refuse(message: str) -> int:
    print(f"sglang-drama3 serve: {message}", file=sys.stderr)
    return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "sglang-drama3 serve",
        description="Serves Drama 3 on POST /v1/audio/speech.",
        epilog="--model-name, --log-level and SGLang-Omni's dotted flags are passed on, for "
        "example --vocoder.process vocoder, --tts_engine.engine.max_running_requests 64 or "
        f"--api.script.guard.stuck_frames 160. The presets are in {presets.FOLDER}.",
        allow_abbrev=False,
    )
    model = parser.add_mutually_exclusive_group()
    model.add_argument(
        "--model-path", help=f"a folder, or a hub id[@revision] (default: {DEFAULT_MODEL})"
    )
    model.add_argument(
        "--demo", action="store_true", help="random weights on the CPU: the audio is noise"
    )
    parser.add_argument("--config", help=f"a YAML file, or one of {', '.join(presets.names())}")
    parser.add_argument("--device", choices=("auto", "cuda", "cpu"), help="(default: auto)")
    parser.add_argument("--host", default="127.0.0.1", help="(default: %(default)s)")
    parser.add_argument("--port", type=_port, default=8000, help="(default: %(default)s)")
    group = parser.add_argument_group("API settings", "These win over the config file's `api:`.")
    for path, field in _api_fields():
        flag = "--" + path.replace(".", "-").replace("_", "-")
        group.add_argument(flag, dest=path, **_flag_options(field))
    return parser


def _api_fields() -> Iterator[tuple[str, FieldInfo]]:
    """The settings that have a flag of their own. The rest are reached as `--api.script...`."""
    for name, field in ApiSettings.model_fields.items():
        if name not in ("script", "voices"):
            yield name, field
    for name, field in VoiceSettings.model_fields.items():
        yield f"voices.{name}", field


def _flag_options(field: FieldInfo) -> dict[str, Any]:
    default = f" (default: {field.default})" if field.default else ""
    options = {"help": f"{field.description or ''}{default}".replace("%", "%%")}
    if field.annotation is bool:
        return options | {"action": argparse.BooleanOptionalAction}
    if get_origin(field.annotation) is list:
        return options | {"action": "extend", "nargs": "+", "metavar": "VALUE"}
    if get_origin(field.annotation) is dict:
        return options | {"action": "extend", "nargs": "+", "metavar": "KEY=VALUE", "type": _pair}
    return options | {"metavar": "VALUE"}


def _api_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Only what the user set, so that the config file decides the rest."""
    settings: dict[str, Any] = {}
    for path, field in _api_fields():
        if (value := getattr(arguments, path)) is not None:
            section, _, name = path.rpartition(".")
            target = settings.setdefault(section, {}) if section else settings
            target[name] = dict(value) if get_origin(field.annotation) is dict else value
    return settings


def _pair(text: str) -> tuple[str, str]:
    key, _, value = text.partition("=")
    if not key or not value:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, not {text!r}")
    return key, value


def _port(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 65536:
        raise argparse.ArgumentTypeError(f"expected 1 to 65535, not {text!r}")
    return int(text)
