"""Chooses the codec's tiles by timing each product alone, on weights that are not in the cache."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from drama3_kernels.codec import fast, frames, tiles
from drama3_kernels.codec.convolution import empty_outputs
from drama3_kernels.codec.layers import Conv, Ops, Signal
from drama3_kernels.launch import compile_only
from sglang_drama3.codec.checkpoint import CodecWeights
from sglang_drama3.codec.config import CodecConfig
from sglang_drama3.codec.encoder_network import TILE_FRAMES, EncoderNetwork
from sglang_drama3.codec.graphs import BUCKETS
from sglang_drama3.codec.layout import tensor_shapes
from sglang_drama3.codec.network import DecoderNetwork
from sglang_drama3.probes.timing import Timer
from sglang_drama3.selfcheck.codec import check_decoder, check_encoder

_PACKET_FRAMES = 16
_CLIP_FRAMES = 104  # the mean of the Seed-TTS references
_COLD_BYTES = 256 << 20  # of weights that one timing goes through: more than any card's cache
_MOST_COPIES = 24
_REPLAYS = 7
_NEGLIGIBLE = 0.04  # a gain under this share does not pay for one more kernel to compile at start


class Job(NamedTuple):
    """One place where a network poses a problem. Its tensors hold nothing."""

    layers: tuple[Conv, ...]  # a convolution, or the two of a residual unit
    steps: int  # a frame
    table: Tensor
    has_residual: bool

    @property
    def problem(self) -> tiles.Problem:
        pose = tiles.conv_problem if len(self.layers) == 1 else tiles.unit_problem
        return pose(self.layers[0], self.steps * len(self.table))


def tune_codec(folder: Path, output: Path | None = None) -> Iterator[str]:
    """Tunes, checks and saves the table, and yields lines that say how it goes.

    `output` is where the model's table went, if not to the usual place.
    Raises `KernelMismatchError`, and saves nothing, if a chosen tile gives a wrong result.
    """
    weights = CodecWeights.load(folder, torch.device("cuda"))
    jobs, timer = list_jobs(weights.config), Timer()
    tiles.table.clear()
    yield f"Compiling the codec's candidates for {len(jobs)} products."
    compile_tiles((job, tile) for job in jobs for tile in tiles.candidates(job.problem))
    for job in jobs:
        choose(job.problem, time_candidates(job, timer))
    check_decoder(DecoderNetwork(weights, torch.float16))
    check_encoder(EncoderNetwork(weights, torch.float16))
    path = tiles.beside(output) if output else tiles.user_table_path()
    tiles.write(path)
    yield f"Saved {len(tiles.table)} tiles of the codec to {path}"


def list_jobs(config: CodecConfig) -> list[Job]:
    """One for each problem that is served."""
    meta = torch.device("meta")
    tensors = {name: torch.empty(size, device=meta) for name, size in tensor_shapes(config).items()}
    weights, recorder = CodecWeights(config, tensors, meta), _Recorder()
    ops = cast(Ops, recorder)
    decoder = DecoderNetwork(weights, torch.float16)
    state = decoder.new_state(1)
    for size in BUCKETS[::-1]:
        table = _table(config, size, size, _PACKET_FRAMES)
        decoder.synthesize(ops, state, table, decoder.transform(ops, state, table))
    encoder = EncoderNetwork(weights, torch.float16)
    samples = torch.empty(TILE_FRAMES, config.samples_per_frame, dtype=torch.float16, device=meta)
    table = _table(config, TILE_FRAMES, _CLIP_FRAMES, _CLIP_FRAMES)
    encoder.latent(ops, encoder.new_state(1, TILE_FRAMES), table, samples)
    return list(recorder.jobs.values())


def compile_tiles(trials: Iterable[tuple[Job, tiles.Tile]]) -> None:
    with compile_only():
        for job, tile in trials:
            with _trying(job.problem, tile):
                _runner(job, 1, "meta")()


def time_candidates(job: Job, timer: Timer) -> dict[tiles.Tile, float]:
    """Seconds for each that the card can run."""
    copies = _copies(job)
    run, times = _runner(job, copies), {}
    for tile in tiles.candidates(job.problem):
        with _trying(job.problem, tile), suppress(OutOfResources):
            times[tile] = timer.seconds(run, _REPLAYS) / copies
    return times


def choose(problem: tiles.Problem, times: dict[tiles.Tile, float]) -> None:
    """The fastest, or one nearly as fast that the same layer takes in a call of another size."""
    layer = str(problem).partition("@")[0]
    taken = {tile for name, tile in tiles.table.items() if name.startswith(layer)}
    tiles.table[str(problem)] = min(
        times, key=lambda tile: times[tile] * (1 if tile in taken else 1 + _NEGLIGIBLE)
    )


@contextmanager
def _trying(problem: tiles.Problem, tile: tiles.Tile) -> Iterator[None]:
    tiles.table[str(problem)] = tile
    try:
        yield
    finally:
        del tiles.table[str(problem)]


def _copies(job: Job) -> int:
    size = sum(layer.weight.nbytes for layer in job.layers)
    size += job.problem.height * job.problem.outputs * 2
    return min(_MOST_COPIES, max(2, math.ceil(_COLD_BYTES / size)))


def _table(config: CodecConfig, size: int, live: int, packet: int) -> Tensor:
    codes = np.zeros((config.codebooks, min(packet, live)), np.int32)
    packets = [
        frames.Packet(codes, 0, slot, 1 + 2 * slot, 2 + 2 * slot)
        for slot in range(live // codes.shape[1])
    ]
    table = np.empty((size, frames.CODES + config.codebooks), np.int32)
    frames.fill_table(table, packets)
    return torch.from_numpy(table)


def _runner(job: Job, copies: int, device: str = "cuda") -> Callable[[], None]:
    """Runs the job on noise, once for each copy of its weights."""

    def noise(*shape: int, scale: float = 1, dtype: torch.dtype = torch.float16) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device).normal_(std=scale)

    def filled(layer: Conv) -> Conv:
        parts: dict[str, Any] = {
            name: noise(*tensor.shape, dtype=tensor.dtype)
            for name in ("bias", "scale", "snake")
            if (tensor := getattr(layer, name)) is not None
        }
        weight = noise(*layer.weight.shape, scale=layer.weight.shape[1] ** -0.5)
        return replace(layer, weight=weight, **parts)

    first, table = job.layers[0], job.table.to(device)
    height = job.steps * len(table)
    x = noise(height, first.channels)
    residual = noise(height, len(first.weight)) if job.has_residual else None
    banks = frames.bank_count(math.ceil(len(table) / _PACKET_FRAMES))
    history = noise(banks, first.reach, first.channels) if first.reach else None
    sets = [[filled(layer) for layer in job.layers] for _ in range(copies)]

    def run() -> None:
        for layer, *pointwise in sets:
            if pointwise:
                assert residual is not None and history is not None
                fast.residual_unit(layer, pointwise[0], Signal(residual, x), table, history)
            else:
                fast.conv(layer, x, table, history, residual)

    return run


class _Recorder:
    """`Ops` that only follow shapes, and keep a job for each problem."""

    def __init__(self) -> None:
        self.jobs: dict[tiles.Problem, Job] = {}

    def embed(self, books: Any, table: Tensor) -> tuple[Tensor, None]:
        return books.vectors.new_empty(len(table), books.vectors.shape[1]), None

    def attend(self, qkv: Tensor, *_: Any) -> Tensor:
        return qkv.chunk(3, 1)[0]

    def attend_clips(self, layer: Any, qkv: Tensor, *_: Any) -> Tensor:
        return self.attend(qkv)

    def depthwise(self, layer: Any, x: Tensor, *_: Any) -> Tensor:
        return x

    norm = depthwise

    def conv(
        self, layer: Conv, x: Tensor, table: Tensor, history: Any = None, residual: Any = None
    ) -> Signal:
        job = Job((layer,), len(x) // len(table), table, residual is not None)
        self.jobs.setdefault(job.problem, job)
        return empty_outputs(layer, x)

    def residual_unit(
        self, wide: Conv, pointwise: Conv, x: Signal, table: Tensor, history: Any
    ) -> Signal:
        job = Job((wide, pointwise), len(x.plain) // len(table), table, True)
        if wide.channels in tiles.UNITS:
            self.jobs.setdefault(job.problem, job)
        else:
            self.conv(pointwise, self.conv(wide, x.snaked, table).snaked, table, residual=x.plain)
        return empty_outputs(pointwise, x.plain)
