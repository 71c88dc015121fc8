"""Runs one packed call of the decoder. `graphs.GraphRunner` is the GPU's form."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from drama3_kernels.codec import reference
from drama3_kernels.codec.frames import MAX_PACKET, Packet, fill_table
from sglang_drama3.codec.encoder_network import EncoderNetwork
from sglang_drama3.codec.network import DecoderNetwork


class Call(Protocol):
    def done(self) -> bool: ...

    def samples(self) -> NDArray[np.int16]:
        """[frames, samples]. Waits for the call."""
        ...


class Runner(Protocol):
    max_frames: int

    def decode(self, packets: list[Packet]) -> Call: ...

    def remember(self, packet: Packet) -> None:
        """Advances the attention cache alone."""
        ...


@dataclass(frozen=True, slots=True)
class _FinishedCall:
    result: NDArray[np.int16]

    def done(self) -> bool:
        return True

    def samples(self) -> NDArray[np.int16]:
        return self.result


class EagerRunner:
    """Does the work before it returns."""

    max_frames = MAX_PACKET

    def __init__(self, network: DecoderNetwork, slots: int) -> None:
        self._network = network
        self.state = network.new_state(slots)

    @torch.inference_mode()
    def decode(self, packets: list[Packet]) -> Call:
        table = make_table(self._network, packets)
        x = self._network.transform(reference, self.state, table)
        samples = self._network.synthesize(reference, self.state, table, x)
        return _FinishedCall(samples.cpu().numpy())

    @torch.inference_mode()
    def remember(self, packet: Packet) -> None:
        self._network.transform(reference, self.state, make_table(self._network, [packet]))


def count_frames(packets: list[Packet]) -> int:
    return sum(packet.codes.shape[1] for packet in packets)


def make_table(
    network: DecoderNetwork | EncoderNetwork, packets: list[Packet], rows: int = 0
) -> torch.Tensor:
    """The frame table on the network's device, padded to at least `rows` frames."""
    table = np.empty((max(count_frames(packets), rows), network.table_width), np.int32)
    fill_table(table, packets)
    return torch.from_numpy(table).to(network.device)
