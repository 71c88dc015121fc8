"""Runs the encoder on a GPU: one CUDA graph for each call, with its upload and its download."""

import bisect
import threading
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from drama3_kernels.codec import fast, tiles
from drama3_kernels.codec.frames import fill_table
from drama3_kernels.codec.resampling import resample
from drama3_kernels.launch import compile_only
from sglang_drama3.capturing import capturing
from sglang_drama3.clips.recording import Clip
from sglang_drama3.codec.clip_calls import MAX_CLIPS, MAX_FRAMES, ClipPart, pack_clips
from sglang_drama3.codec.clip_sources import PLAN_FIELDS, ClipSources
from sglang_drama3.codec.encoder_network import EncoderNetwork
from sglang_drama3.takes import Codes

# Frames a graph. They share their kernels, so a bucket costs only its capture.
BUCKETS = tuple(range(32, MAX_FRAMES + 1, 32))


class GraphEncoder:
    """Callers take turns, and wait only for its own stream."""

    def __init__(self, network: EncoderNetwork) -> None:
        self.network = network
        config, device = network.config, network.device
        self._lock = threading.Lock()
        # As high as the engine's, or under load a caller's first audio would wait for idle moments.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._stream.wait_stream(torch.cuda.current_stream(device))  # for the weights
        self._table = _pinned(network.table_width, torch.int32)
        self._sources, self._plan = ClipSources(config), _pinned(PLAN_FIELDS, torch.int32)
        self._source = torch.zeros(self._sources.most_samples(MAX_FRAMES), pin_memory=True)
        self._codes = _pinned(config.codebooks, torch.int32)
        # Made once, because each call of torch gives up the GIL and must wait to get it back.
        self._inputs = self._table.numpy(), self._source.numpy(), self._plan.numpy()
        self._output = self._codes.numpy()
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        with torch.cuda.device(device), torch.cuda.stream(self._stream):
            tiles.load()
            self._filters = torch.from_numpy(self._sources.filters).to(device)
            self._state = network.new_state(MAX_CLIPS, MAX_FRAMES)
            with compile_only():
                self._encode(MAX_FRAMES)
            pool = torch.cuda.graph_pool_handle()
            for frames in BUCKETS[::-1]:  # the others fit in the memory of the largest
                with capturing(self._stream, pool) as graph:
                    self._graphs[frames] = graph, self._encode(frames)
                graph.replay()  # the first replay is slow
            self._stream.synchronize()

    def encode(self, clips: Sequence[Clip]) -> list[Codes]:
        codes = self._output
        parts = [[codes[:0]] for _ in clips]
        with self._lock, torch.cuda.stream(self._stream):
            for part, _ in self._run(clips):
                parts[part.clip].append(codes[part.span].copy())
        return [np.ascontiguousarray(np.concatenate(each).T) for each in parts]

    def latents(self, clips: Sequence[Clip]) -> list[Tensor]:
        """On the CPU, [frames, latent] for each clip."""
        parts = [[torch.empty(0, self.network.config.latent_dim)] for _ in clips]
        with self._lock, torch.cuda.stream(self._stream):
            for part, latent in self._run(clips):
                parts[part.clip].append(latent[part.span].cpu())
        return [torch.cat(each) for each in parts]

    def _run(self, clips: Sequence[Clip]) -> Iterator[tuple[ClipPart, Tensor]]:
        """Yields each part, and its call's latents, before the next call overwrites them."""
        table, source, plan = self._inputs
        for call in pack_clips(self.network.config, clips):
            fill_table(table, [part.packet for part in call])
            self._sources.fill(source, plan, call)
            graph, latent = self._graphs[BUCKETS[bisect.bisect_left(BUCKETS, call[-1].span.stop)]]
            graph.replay()
            self._stream.synchronize()
            yield from ((part, latent) for part in call)

    def _encode(self, frames: int) -> Tensor:
        network = self.network
        source = self._source[: self._sources.most_samples(frames)]
        table, plan, source = (
            each.to(network.device, non_blocking=True)
            for each in (self._table[:frames], self._plan[:frames], source)
        )
        size = network.config.samples_per_frame
        samples = resample(source, self._filters, plan, size, network.dtype)
        latent = network.latent(fast, self._state, table, samples)
        codes = fast.quantize(network.quantizer, latent, table)
        self._codes[:frames].copy_(codes, non_blocking=True)
        return latent


def _pinned(width: int, dtype: torch.dtype) -> Tensor:
    return torch.zeros(MAX_FRAMES, width, dtype=dtype, pin_memory=True)
