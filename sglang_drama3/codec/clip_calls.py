"""Packs clips into calls of the encoder."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from drama3_kernels.codec.frames import ZERO_BANK, Packet, next_bank
from sglang_drama3.clips.recording import Clip, Recording, recording_of
from sglang_drama3.codec.config import CodecConfig

MAX_FRAMES = 256  # of a call; it bounds the memory that a long clip takes
MAX_CLIPS = 4  # of a call


class ClipPart(NamedTuple):
    clip: int
    span: slice  # its frames of the call
    packet: Packet
    recording: Recording  # all of it


def pack_clips(config: CodecConfig, clips: Iterable[Clip]) -> Iterator[list[ClipPart]]:
    """Calls, to be run in order. Where a long clip is cut depends on that clip alone."""
    size = config.samples_per_frame
    call: list[ClipPart] = []
    for clip, given in enumerate(clips):
        recording, bank = recording_of(given, config.sample_rate), ZERO_BANK
        for first in range(0, len(recording), MAX_FRAMES * size):
            length = min(MAX_FRAMES, math.ceil((len(recording) - first) / size))
            if call and (len(call) == MAX_CLIPS or call[-1].span.stop + length > MAX_FRAMES):
                yield call
                call = []
            # A part that has a sequel fills a call, so both come first in theirs and share a slot.
            slot, start = len(call), call[-1].span.stop if call else 0
            no_codes = np.zeros((config.codebooks, length), np.int32)
            packet = Packet(no_codes, first // size, slot, bank, next_bank(slot, bank))
            call.append(ClipPart(clip, slice(start, start + length), packet, recording))
            bank = packet.target
    if call:
        yield call


def call_samples(config: CodecConfig, call: list[ClipPart]) -> NDArray[np.float32]:
    """[frames, samples], resampled by soxr. A clip's last frame ends in zeros."""
    size = config.samples_per_frame
    samples = np.zeros((call[-1].span.stop, size), np.float32)
    for part in call:
        out = samples[part.span].reshape(-1)
        own = part.recording.resampled()[part.packet.start * size :][: len(out)]
        out[: len(own)] = own
    return samples
