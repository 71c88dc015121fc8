"""The frame table: int32 [frames, CODES + codebooks], one entry for each frame of a call.

The frames of a packet are adjacent, and a call holds at most one packet of a stream. Padding frames
come last and are all zero; they write no state, and their outputs mean nothing.

A convolution's history is [banks, reach, channels]. A stream owns two banks and alternates, so
that no kernel reads the bank that it writes. Bank 0 stays zero, and a new stream starts from it.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

INDEX = 0  # of the frame in its packet
LENGTH = 1  # frames in the packet
START = 2  # frames of the stream before the packet
SLOT = 3  # the stream's place in the attention cache
SOURCE = 4  # the bank with the steps before the packet
TARGET = 5  # the bank that receives the packet's last steps
CODES = 6

MAX_PACKET = 64  # frames: the decoder's attention takes a packet as one tile
KEY_BLOCK = 64  # steps: the rings of the encoder's attention hold whole blocks
ZERO_BANK = 0


class Packet(NamedTuple):
    codes: NDArray[np.int32]  # [codebooks, frames]
    start: int
    slot: int
    source: int
    target: int


def bank_count(slots: int) -> int:
    return 1 + 2 * slots


def next_bank(slot: int, bank: int) -> int:
    """The one of a slot's two banks that is not `bank`."""
    first = 1 + 2 * slot
    return first + (bank == first)


def fill_table(table: NDArray[np.int32], packets: list[Packet]) -> None:
    first = 0
    for codes, *fields in packets:
        length = codes.shape[1]
        entries = table[first : first + length]
        entries[:, INDEX] = np.arange(length)
        entries[:, LENGTH:CODES] = (length, *fields)
        entries[:, CODES:] = codes.T
        first += length
    table[first:] = 0
