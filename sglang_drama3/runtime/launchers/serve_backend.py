"""The `sglang.serve_backends` entry point, which routes `sglang serve <checkpoint>` to us."""

import json
from pathlib import Path

from sglang.cli.serve_backends import (
    SERVE_BACKEND_API_VERSION,
    ServeBackend,
    ServeBackendDetection,
    ServeRequest,
)

from sglang_drama3.hub import DEFAULT_MODEL


def _detect(request: ServeRequest) -> ServeBackendDetection:
    if request.model_path is None:
        return ServeBackendDetection.UNKNOWN
    folder = Path(request.model_path).expanduser()
    repository, _, revision = request.model_path.partition("@")
    if repository == DEFAULT_MODEL and not folder.is_dir():
        return ServeBackendDetection.MATCH
    try:
        if folder.is_dir():
            path = folder / "config.json"
        else:
            from huggingface_hub import hf_hub_download

            path = Path(hf_hub_download(repository, "config.json", revision=revision or None))
        ours = json.loads(path.read_bytes()).get("model_type") == "fish_omni"
    except (OSError, ValueError):
        return ServeBackendDetection.UNKNOWN
    return ServeBackendDetection.MATCH if ours else ServeBackendDetection.NO_MATCH


def _run(request: ServeRequest) -> None:
    from sglang_omni.cli import sglang_backend

    from sglang_drama3.runtime.launchers.register import register

    register()
    sglang_backend.run(request)


def create_backend() -> ServeBackend:
    return ServeBackend(
        api_version=SERVE_BACKEND_API_VERSION, run=_run, detect=_detect, requires_model_path=False
    )
