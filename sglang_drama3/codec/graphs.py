"""Runs the decoder on a GPU: an upload, a CUDA graph and a download for each call."""

import bisect
from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from drama3_kernels.codec import fast, tiles
from drama3_kernels.codec.frames import MAX_PACKET, Packet, fill_table
from drama3_kernels.launch import compile_only
from sglang_drama3.capturing import capturing
from sglang_drama3.codec.network import DecoderNetwork
from sglang_drama3.codec.runner import Call, count_frames

# Frames a graph. Padding frames exit at once, so these only need to be fine enough for tiling.
BUCKETS = (4, 8, 16, 32, 64, 128, 256)
_READY_TRANSFERS = 8


class _Transfer:
    """The pinned memory of one call."""

    def __init__(self, network: DecoderNetwork) -> None:
        frames, samples = BUCKETS[-1], network.config.samples_per_frame
        self.table = torch.empty(frames, network.table_width, dtype=torch.int32, pin_memory=True)
        self.samples = torch.empty(frames, samples, dtype=torch.int16, pin_memory=True)
        self.table_array, self.samples_array = self.table.numpy(), self.samples.numpy()
        self.finished = torch.cuda.Event()


class _GraphCall:
    """Gives its transfer back when dropped, whether or not anyone took the samples."""

    def __init__(self, transfer: _Transfer, frames: int, idle: deque[_Transfer]) -> None:
        self._transfer, self._frames, self._idle = transfer, frames, idle

    def __del__(self) -> None:
        self._idle.append(self._transfer)

    def done(self) -> bool:
        return self._transfer.finished.query()

    def samples(self) -> NDArray[np.int16]:
        self._transfer.finished.synchronize()
        return self._transfer.samples_array[: self._frames].copy()


class GraphRunner:
    """Compiles the kernels and captures the graphs.

    The graphs hold only our own kernels, so they share no workspace with anything else that runs
    on the device. Nothing here waits for the whole device.
    """

    max_frames = BUCKETS[-1]

    def __init__(self, network: DecoderNetwork, slots: int) -> None:
        self._network = network
        self._stream = torch.cuda.Stream(network.device)
        self._stream.wait_stream(torch.cuda.current_stream(network.device))  # for the weights
        with torch.cuda.device(network.device), torch.cuda.stream(self._stream):
            tiles.load()
            self.state = network.new_state(slots)
            shape = (self.max_frames, network.table_width)
            self._table = torch.zeros(shape, dtype=torch.int32, device=network.device)
            with compile_only():
                for frames in BUCKETS:
                    self._decode(frames)
            # Replays follow each other on one stream, so they can share memory. The largest
            # goes first, and the others fit in what it leaves.
            self._pool = torch.cuda.graph_pool_handle()
            self._graphs = {
                frames: self._capture(partial(self._decode, frames)) for frames in BUCKETS[::-1]
            }
            self._remember, _ = self._capture(partial(self._transform, MAX_PACKET))
            self._idle = deque(_Transfer(network) for _ in range(_READY_TRANSFERS))
            self._stream.synchronize()

    def decode(self, packets: list[Packet]) -> Call:
        frames = count_frames(packets)
        bucket = BUCKETS[bisect.bisect_left(BUCKETS, frames)]
        graph, samples = self._graphs[bucket]
        with torch.cuda.stream(self._stream):
            transfer = self._upload(packets)
            graph.replay()
            transfer.samples[:frames].copy_(samples[:frames], non_blocking=True)
            transfer.finished.record(self._stream)
        return _GraphCall(transfer, frames, self._idle)

    def remember(self, packet: Packet) -> None:
        with torch.cuda.stream(self._stream):
            transfer = self._upload([packet])
            self._remember.replay()
            transfer.finished.record(self._stream)
        self._idle.append(transfer)

    def _upload(self, packets: list[Packet]) -> _Transfer:
        reusable = self._idle and self._idle[0].finished.query()
        transfer = self._idle.popleft() if reusable else _Transfer(self._network)
        fill_table(transfer.table_array, packets)
        self._table.copy_(transfer.table, non_blocking=True)
        return transfer

    def _transform(self, frames: int) -> Tensor:
        return self._network.transform(fast, self.state, self._table[:frames])

    def _decode(self, frames: int) -> Tensor:
        x = self._transform(frames)
        return self._network.synthesize(fast, self.state, self._table[:frames], x)

    def _capture(self, work: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        with capturing(self._stream, self._pool) as graph:
            result = work()
        graph.replay()  # the first replay is slow; with an empty table it changes no state
        return graph, result
