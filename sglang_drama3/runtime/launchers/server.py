"""Serves our HTTP app on SGLang-Omni's pipeline runner, whichever route launched it."""

import asyncio
import contextlib
import functools
import ipaddress
import logging
import os
import re
import socket
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from sglang_omni.client import Client
from sglang_omni.http.admin_auth import resolve_admin_api_key
from sglang_omni.pipeline.mp_runner import MultiProcessPipelineRunner
from sglang_omni.serve import launcher
from sglang_omni.serve.openai_api import register_admin

from sglang_drama3 import hub, preflight
from sglang_drama3.api.app import create_app
from sglang_drama3.api.http.server import uvicorn_config
from sglang_drama3.api.key import KEY_VARIABLE, key_from_environment
from sglang_drama3.api.settings import ApiSettings
from sglang_drama3.codec.config import CodecConfig
from sglang_drama3.engine.plan import EngineOptions
from sglang_drama3.errors import BackendError, CheckpointError
from sglang_drama3.model.config import ModelConfig
from sglang_drama3.runtime.config import ENGINE_STAGE, Drama3ServerConfig
from sglang_drama3.runtime.launchers.placement import placed
from sglang_drama3.runtime.launchers.warmup import warm_up
from sglang_drama3.runtime.scheduling.admission import row_limit
from sglang_drama3.runtime.transport import watchdog
from sglang_drama3.runtime.transport.client import PipelineBackend

if TYPE_CHECKING:
    from fastapi import FastAPI

logger = logging.getLogger(__name__)

_LAST_WRITES_S = 3  # after the drain, for replies that are complete but not yet sent
# A stage that cannot start is reported as the text of its traceback.
_STAGE_REFUSAL = re.compile(rf"^[\w.]+\.{CheckpointError.__name__}: (.+)", re.MULTILINE)


def install() -> None:
    """Wraps `launcher.run_server`, through which every launch route passes."""
    stock = launcher.run_server

    @functools.wraps(stock)
    async def dispatch(pipeline_config: Any, **options: Any) -> None:
        ours = isinstance(pipeline_config, Drama3ServerConfig)
        await (run_server if ours else stock)(pipeline_config, **options)

    launcher.run_server = dispatch


async def run_server(
    config: Drama3ServerConfig,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    model_name: str | None = None,
    log_level: str = "info",
    client_kwargs: Any = None,
    enable_realtime: bool = False,
    allowed_local_media_path: str | None = None,
    allowed_media_domains: list[str] | None = None,
    tts_batch_max_items: int = launcher.DEFAULT_TTS_BATCH_MAX_ITEMS,
    skip_server_warmup: bool = False,
) -> None:
    """Takes upstream's arguments. Returns after a drain, and raises if a stage dies or hangs."""
    if enable_realtime or client_kwargs:
        raise ValueError("sglang-drama3 supports neither enable_realtime nor client_kwargs")
    settings = _with_stock_flags(
        config.api, allowed_local_media_path, allowed_media_domains, tts_batch_max_items
    )
    settings = _with_key(settings, host)
    if (voices := settings.voices.dir) and not Path(voices).expanduser().is_dir():
        raise ValueError(f"api.voices.dir is {voices}, which is not a folder")
    port = launcher.find_available_port(host, port)
    config = placed(config, torch.cuda.device_count())
    if (gpu := config.stage_named(ENGINE_STAGE).gpu) is not None:
        preflight.check_gpu(config.model_path, gpu)
    folder = hub.resolve(config.model_path)
    model = _checked_model(folder)
    runner = await _start_stages(config.model_copy(update={"model_path": str(folder)}))
    coordinator = runner.coordinator
    backend = PipelineBackend(coordinator)
    usual_s = watchdog.CPU_TIMEOUT_S if gpu is None else watchdog.GPU_TIMEOUT_S
    hang = _stage_hang(runner, backend, config.hang_timeout_s or usual_s)
    watchers = [asyncio.create_task(w) for w in (_stage_death(runner), hang, runner.wait_failed())]
    try:
        if not skip_server_warmup:
            await warm_up(backend, model)

        def healthy() -> bool:
            return coordinator.running and not server.should_exit

        name = model_name or _name(config)
        app = create_app(backend, folder, name, settings, healthy, _take_rows(config))
        if settings.admin_routes:
            app.state.client = Client(coordinator)
            register_admin(app, resolve_admin_api_key())
        server = _Server(app, settings, host, port, log_level, config.drain_timeout_s)
        await launcher.serve_with_failure_watch(server, watchers)
        if not server.started:
            raise BackendError("the HTTP app failed to start; the cause is logged above")
        if coordinator.fatal_error is not None:  # during the drain
            raise BackendError(coordinator.fatal_error)
    finally:
        for watcher in watchers:  # or stopping the stages is reported as their death
            watcher.cancel()
        await asyncio.gather(*watchers, return_exceptions=True)
        await runner.stop()


def _with_key(settings: ApiSettings, host: str) -> ApiSettings:
    key = settings.api_key or key_from_environment()
    if key is None and not _is_loopback(host):
        logger.warning(
            "Serving on %s with no API key: whoever reaches the port can speak, and store or "
            "delete voices. Set %s or api.api_key",
            host or "every address",
            KEY_VARIABLE,
        )
    return settings.model_copy(update={"api_key": key})


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _checked_model(folder: Path) -> ModelConfig:
    """Finds what is wrong with the checkpoint's sizes, before any stage starts."""
    model, codec = ModelConfig.load(folder), CodecConfig.load(folder)
    if codec.codebooks != model.codebooks:
        raise CheckpointError(
            f"config.json: audio_decoder_config.num_codebooks is {model.codebooks}, but the codec "
            f"has {codec.codebooks}"
        )
    return model


async def _start_stages(config: Drama3ServerConfig) -> MultiProcessPipelineRunner:
    runner = MultiProcessPipelineRunner(config)
    try:
        await runner.start(timeout=float(os.environ.get("SGLANG_OMNI_STARTUP_TIMEOUT", "600")))
    except RuntimeError as error:
        if refusal := _STAGE_REFUSAL.search(str(error)):
            raise CheckpointError(refusal[1]) from error
        raise
    return runner


class _Server(launcher.PipelineUvicornServer):
    def __init__(
        self,
        app: "FastAPI",
        settings: ApiSettings,
        host: str,
        port: int,
        log_level: str,
        drain_timeout_s: float,
    ) -> None:
        config = uvicorn_config(
            app,
            settings,
            host=host,
            port=port,
            log_level=log_level,
            timeout_keep_alive=launcher.KEEP_ALIVE_S,
            timeout_graceful_shutdown=_LAST_WRITES_S,
        )
        super().__init__(config, freeze_api_gc_on_startup=True)
        self._app, self._drain_timeout_s = app, drain_timeout_s

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Drains with the port still open, so that /health and new requests get a 503."""
        drain = asyncio.create_task(self._app.state.service.drain())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._drain_timeout_s):
                while not (drain.done() or self.force_exit):  # a second Ctrl-C forces it
                    await asyncio.wait([drain], timeout=0.1)
        if drain.cancel():
            logger.warning("Cutting the requests that are still open")
        await super().shutdown(sockets)


async def _stage_death(runner: MultiProcessPipelineRunner) -> None:
    """Fails all requests the moment a stage's process ends. Upstream looks every five seconds."""
    loop, died, coordinator = asyncio.get_running_loop(), asyncio.Event(), runner.coordinator
    processes = [process for group in runner.groups for process in group.processes]
    ended = []

    def on_exit(process: Any) -> None:
        ended.append(process.name)
        died.set()

    for process in processes:
        loop.add_reader(process.sentinel, on_exit, process)
    try:
        await died.wait()
    finally:
        for process in processes:
            loop.remove_reader(process.sentinel)
    error = BackendError(f"the worker process {ended[0]} died")
    await coordinator.fail_pending_requests(error)
    raise error


async def _stage_hang(
    runner: MultiProcessPipelineRunner, backend: PipelineBackend, limit_s: float
) -> None:
    """Fails all requests first, since a process that is stuck in the driver may be slow to die."""
    call = await watchdog.until_hang(backend.running_calls, limit_s)
    error = BackendError(f"a stage hung: {call} took over {limit_s:g} s (hang_timeout_s)")
    await runner.coordinator.fail_pending_requests(error)
    for group in runner.groups:
        for process in group.processes:
            process.kill()
    raise error


def _name(config: Drama3ServerConfig) -> str:
    """Upstream fills in `name` before --model-path has replaced the preset's."""
    return config.model_path if config.name == hub.DEFAULT_MODEL else config.name


def _take_rows(config: Drama3ServerConfig) -> int:
    """KV rows that the engine sizes itself are never fewer than the context."""
    args = config.stage_named(ENGINE_STAGE).engine
    context = args.context_length or EngineOptions().context
    return row_limit(context, args.max_total_tokens) if args.max_total_tokens else context


def _with_stock_flags(
    settings: ApiSettings, media_path: str | None, domains: list[str] | None, batch_items: int
) -> ApiSettings:
    values = settings.model_dump()
    if media_path is not None:
        values["allowed_media_paths"] = [*settings.allowed_media_paths, media_path]
    values["allowed_media_domains"] = [*settings.allowed_media_domains, *(domains or ())]
    if batch_items != launcher.DEFAULT_TTS_BATCH_MAX_ITEMS:
        values["max_batch_items"] = batch_items
    return ApiSettings.model_validate(values)
