"""Lays a call's clips out for the resampling kernel, each at its own rate."""

import math
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from sglang_drama3.clips.recording import TAPS, filter_taps, kept_rates, periods
from sglang_drama3.codec.clip_calls import MAX_CLIPS, ClipPart
from sglang_drama3.codec.config import CodecConfig

PLAN_FIELDS = 6


class ClipSources:
    """Its arrays are the arguments of `drama3_kernels.codec.resampling.resample`."""

    def __init__(self, config: CodecConfig) -> None:
        self._size, self._rate = config.samples_per_frame, config.sample_rate
        rates = kept_rates(self._rate)
        parts = [filter_taps(rate, self._rate) for rate in rates]
        self.filters = np.concatenate(parts)
        self._first_rows = dict(zip(rates, accumulate(map(len, parts), initial=0), strict=False))

    def most_samples(self, frames: int) -> int:
        """Of the source, for a call of so many frames."""
        densest = max(self._first_rows) / self._rate
        return math.ceil(frames * self._size * densest) + MAX_CLIPS * (TAPS + 1)

    def fill(
        self, source: NDArray[np.float32], plan: NDArray[np.int32], call: list[ClipPart]
    ) -> None:
        at = 0
        for part in call:
            clip = part.recording
            period_in, period_out = periods(clip.rate, self._rate)
            starts = (part.packet.start + np.arange(part.span.stop - part.span.start)) * self._size
            first = int(starts[0])
            last = min(len(clip), int(starts[-1]) + self._size) - 1
            # Counted from the first output's first tap, which may lie before the clip.
            low, high = (time * period_in // period_out for time in (first, last))
            _copy(clip.samples, low + 1 - TAPS // 2, source[at : at + high - low + TAPS])
            rows = plan[part.span]
            rows[:, 0] = np.minimum(len(clip) - starts, self._size)
            rows[:, 1] = starts // period_out * period_in + (at - low)
            rows[:, 2] = starts % period_out
            rows[:, 3:] = period_in, period_out, self._first_rows[clip.rate]
            at += high - low + TAPS
        plan[call[-1].span.stop :] = 0


def _copy(samples: NDArray[np.float32], start: int, out: NDArray[np.float32]) -> None:
    """From `start` on, with silence before and after the clip."""
    before, own = max(0, -start), samples[max(0, start) : start + len(out)]
    out[:before] = 0
    out[before : before + len(own)] = own
    out[before + len(own) :] = 0
