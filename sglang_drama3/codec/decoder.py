"""Decodes many streams a packet at a time, with the samples that one whole decode would give."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from drama3_kernels.codec.frames import MAX_PACKET, ZERO_BANK, Packet, next_bank
from sglang_drama3.codec.checkpoint import CodecWeights
from sglang_drama3.codec.network import DecoderNetwork
from sglang_drama3.codec.runner import Call, EagerRunner, Runner
from sglang_drama3.errors import OverloadedError
from sglang_drama3.takes import Codes


@dataclass(slots=True)
class _Stream:
    frames: int = 0
    bank: int = ZERO_BANK


class PendingAudio:
    """The result of a launch. It may be collected on another thread, in any order."""

    def __init__(self, calls: list[Call], spans: list[list[tuple[int, slice]]]) -> None:
        self._calls = calls
        self._spans = spans  # for each packet: (call, frames of that call), in order
        self._samples: list[NDArray[np.int16]] | None = None

    def done(self) -> bool:
        return all(call.done() for call in self._calls[-1:])

    def samples(self) -> list[NDArray[np.int16]]:
        """One array for each packet launched. Waits with the GIL released."""
        if self._samples is None:
            results = [call.samples() for call in self._calls]
            self._samples = [
                _join([results[call][frames].reshape(-1) for call, frames in spans])
                for spans in self._spans
            ]
            self._calls = []  # frees their pinned memory
        return self._samples


class StreamDecoder:
    """Up to `max_streams` open streams. Call its methods from one thread at a time.

    On a GPU it runs half-precision Triton kernels as CUDA graphs on a stream of its own, and
    `launch` and `prime` do not wait. On a CPU, or with `exact`, it runs float32 torch.
    """

    def __init__(
        self,
        folder: Path | str,
        device: torch.device | str,
        max_streams: int,
        *,
        exact: bool = False,
    ) -> None:
        weights = CodecWeights.load(folder, torch.device(device))
        self.config = weights.config
        self.max_streams = max_streams
        self._runner: Runner
        if weights.device.type == "cuda" and not exact:
            from sglang_drama3.codec.graphs import GraphRunner  # imports Triton

            network = DecoderNetwork(weights, torch.float16)
            self._runner = GraphRunner(network, max_streams)
        else:
            network = DecoderNetwork(weights, torch.float32)
            self._runner = EagerRunner(network, max_streams)
        self.network = network
        self._reach = network.reach_frames
        self._free = list(reversed(range(max_streams)))
        self._streams: dict[int, _Stream] = {}

    @property
    def open_streams(self) -> int:
        return len(self._streams)

    def open(self) -> int:
        if not self._free:
            raise OverloadedError(f"all {self.max_streams} vocoder streams are in use")
        stream = self._free.pop()
        self._streams[stream] = _Stream()
        return stream

    def close(self, stream: int) -> None:
        """Frees the stream at once. Packets that were launched still give their samples."""
        self._check_open(stream)
        del self._streams[stream]
        self._free.append(stream)

    def prime(self, stream: int, codes: Codes) -> None:
        """Advances the stream as `launch` would, but gives no samples."""
        self._check(stream, codes)
        # Frames beyond the convolutions' reach matter only to attention.
        early, late = codes[:, : -self._reach], codes[:, -self._reach :]
        for first in range(0, early.shape[1], MAX_PACKET):
            self._runner.remember(self._advance(stream, early[:, first : first + MAX_PACKET]))
        if early.size:
            self._streams[stream].bank = ZERO_BANK
        self.launch([(stream, late)])

    def launch(self, packets: Sequence[tuple[int, Codes]]) -> PendingAudio:
        """Starts decoding each (stream, codes [codebooks, frames]). Packets may be of any size."""
        for stream, codes in packets:
            self._check(stream, codes)
        batches: list[list[Packet]] = []
        sizes: list[int] = []
        spans: list[list[tuple[int, slice]]] = []
        latest: dict[int, int] = {}  # the last batch that holds each stream
        limit = self._runner.max_frames
        for stream, codes in packets:
            spans.append([])
            while codes.shape[1]:
                batch = latest.get(stream, -1) + 1
                while batch < len(sizes) and sizes[batch] == limit:
                    batch += 1
                if batch == len(sizes):
                    batches.append([])
                    sizes.append(0)
                length = min(codes.shape[1], MAX_PACKET, limit - sizes[batch])
                batches[batch].append(self._advance(stream, codes[:, :length]))
                spans[-1].append((batch, slice(sizes[batch], sizes[batch] + length)))
                sizes[batch] += length
                latest[stream] = batch
                codes = codes[:, length:]
        return PendingAudio([self._runner.decode(batch) for batch in batches], spans)

    def _advance(self, stream: int, codes: Codes) -> Packet:
        state = self._streams[stream]
        packet = Packet(codes, state.frames, stream, state.bank, next_bank(stream, state.bank))
        state.frames += codes.shape[1]
        state.bank = packet.target
        return packet

    def _check(self, stream: int, codes: Codes) -> None:
        self._check_open(stream)
        if codes.ndim != 2 or len(codes) != self.config.codebooks:
            raise ValueError(
                f"codes must be [{self.config.codebooks}, frames], not {list(codes.shape)}"
            )

    def _check_open(self, stream: int) -> None:
        if stream not in self._streams:
            raise ValueError(f"stream {stream} is not open")


def _join(pieces: list[NDArray[np.int16]]) -> NDArray[np.int16]:
    if len(pieces) == 1:
        return pieces[0]
    return np.concatenate(pieces) if pieces else np.empty(0, np.int16)
