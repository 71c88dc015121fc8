"""The stage factories, which SGLang-Omni calls on the main thread of a worker process."""

import gc
import logging
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from sglang_drama3.codec.config import CodecConfig
from sglang_drama3.engine.plan import EngineOptions
from sglang_drama3.model.config import ModelConfig
from sglang_drama3.runtime.scheduling.admission import AdmissionPolicy
from sglang_drama3.runtime.scheduling.lanes import LanePolicy
from sglang_drama3.runtime.scheduling.pacing import PacketPolicy
from sglang_drama3.runtime.transport import outbox
from sglang_drama3.runtime.vocoding.stage import VocoderScheduler

if TYPE_CHECKING:
    from sglang_drama3.runtime.scheduling.scheduler import EngineScheduler

logger = logging.getLogger(__name__)

# How long a thread may keep the GIL from one that wants it. The default, 5 ms, is two steps.
_SWITCH_INTERVAL_S = 0.0002
# GPU memory that the engine leaves free: for itself, and for a vocoder on the same card.
_SPARE_BYTES = 2 << 30
_VOCODER_BYTES = 5 << 30  # weights, graphs and the encoder's activations
_VOCODER_STREAM_BYTES = 6 << 20


def create_engine(
    model_path: str,
    gpu_id: int | None,
    vocoder_streams: int,
    chunks: PacketPolicy,
    admission: AdmissionPolicy,
    state_dtype: str | None = None,
    snapshots: int | None = None,
    reserved_bytes: int | None = None,
    server_args_overrides: dict[str, Any] | None = None,
    lanes: LanePolicy | None = None,
) -> "EngineScheduler":
    """`vocoder_streams` counts those on this engine's GPU."""
    from sglang_drama3.engine.core import Engine
    from sglang_drama3.model.loader import load_weights

    gc.freeze()  # or each collection during start-up walks all that has been imported
    _quicken_hand_overs()
    started, folder, device = time.monotonic(), Path(model_path), _device(gpu_id)
    args = server_args_overrides or {}
    if "mem_fraction_static" in args and device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        reserved_bytes = int(total * (1 - args["mem_fraction_static"]))
    if reserved_bytes is None:
        reserved_bytes = _SPARE_BYTES
        if vocoder_streams:
            reserved_bytes += _VOCODER_BYTES + vocoder_streams * _VOCODER_STREAM_BYTES
    defaults = EngineOptions()
    options = EngineOptions(
        max_running=args.get("max_running_requests"),
        max_graph_batch=args.get("cuda_graph_max_bs"),
        max_prompt_rows=args.get("chunked_prefill_size", defaults.max_prompt_rows),
        context=args.get("context_length", defaults.context),
        kv_rows=args.get("max_total_tokens"),
        snapshots=0 if args.get("disable_radix_cache") else snapshots,
        state_dtype=state_dtype,
        reserved_bytes=reserved_bytes,
    )
    codec = CodecConfig.load(folder)
    with ThreadPoolExecutor(1) as pool:  # SGLang's scheduler takes seconds to import
        weights = pool.submit(
            load_weights, folder, ModelConfig.load(folder), device, options.context
        )
        from sglang_drama3.runtime.scheduling.scheduler import MAX_QUEUED, EngineScheduler
    logger.info("Weights loaded in %.1f s", time.monotonic() - started)
    engine = Engine(folder, device, options, codec.residual_codebook_size, weights.result())
    if device.type == "cuda":
        from sglang_drama3.selfcheck.model import check_kernels

        with torch.cuda.device(device):
            check_kernels(engine.model, engine.shapes)
    max_queued = args.get("max_queued_requests", MAX_QUEUED)
    scheduler = EngineScheduler(engine, 1 / codec.frame_rate, chunks, admission, max_queued, lanes)
    _ignore_signals()
    return scheduler


def create_vocoder(
    model_path: str, gpu_id: int | None, max_streams: int, max_call_frames: int
) -> VocoderScheduler:
    from sglang_drama3.codec.decoder import StreamDecoder
    from sglang_drama3.codec.encoder import Encoder

    _quicken_hand_overs()
    started, folder, device = time.monotonic(), Path(model_path), _device(gpu_id)
    decoder, encoder = StreamDecoder(folder, device, max_streams), Encoder(folder, device)
    if device.type == "cuda":
        from sglang_drama3.selfcheck.codec import check_codec

        check_codec(decoder, encoder)
    elapsed = time.monotonic() - started
    logger.info("Vocoder ready on %s in %.1f s: %d streams", device, elapsed, max_streams)
    _ignore_signals()
    return VocoderScheduler(decoder, encoder, max_streams, max_call_frames)


def _quicken_hand_overs() -> None:
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    outbox.install()


def _device(gpu_id: int | None) -> torch.device:
    return torch.device("cpu") if gpu_id is None else torch.device("cuda", gpu_id)


def _ignore_signals() -> None:
    # A signal to the whole group must not cut streams. The API process drains and then stops
    # the stages, and the kernel kills them if it dies.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
