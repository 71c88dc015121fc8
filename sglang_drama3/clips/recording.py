"""A clip that keeps its own rate on the way to the encoder, which resamples it on a GPU."""

from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from sglang_drama3.clips.resampling import resample

TAPS = 256  # source samples that make one at the codec's rate; the filter is silent beyond them
_USUAL_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000)
_LONGEST_PERIOD = 441  # samples after which the two rates' grids meet again
_MOST_SURPLUS = 1.1  # the filter of a higher rate than this outgrows TAPS


@dataclass(frozen=True, slots=True)
class Recording:
    """Its length is the one that it has at the codec's rate."""

    samples: NDArray[np.float32]  # mono
    rate: int  # one of `kept_rates(codec_rate)`
    codec_rate: int

    def __len__(self) -> int:
        return int(len(self.samples) / (self.rate / self.codec_rate) + 0.5)  # as soxr rounds

    def resampled(self) -> NDArray[np.float32]:
        """Blocks."""
        if self.rate == self.codec_rate:
            return self.samples
        return resample(self.samples, self.rate, self.codec_rate)


# What the encoder takes. Plain samples are at the codec's rate.
Clip: TypeAlias = Recording | NDArray[np.float32]


def recording_of(clip: Clip, codec_rate: int) -> Recording:
    return clip if isinstance(clip, Recording) else Recording(clip, codec_rate, codec_rate)


def samples_of(clip: Clip) -> NDArray[np.float32]:
    """At the codec's rate. Blocks."""
    return clip.resampled() if isinstance(clip, Recording) else clip


@cache
def kept_rates(codec_rate: int) -> tuple[int, ...]:
    """The rates that a recording may have."""
    return tuple(
        rate
        for rate in sorted({*_USUAL_RATES, codec_rate})
        if rate <= _MOST_SURPLUS * codec_rate and max(periods(rate, codec_rate)) <= _LONGEST_PERIOD
    )


@cache
def periods(rate: int, codec_rate: int) -> tuple[int, int]:
    """The shortest time that is a whole number of samples at both rates, in samples of each."""
    return Fraction(rate, codec_rate).as_integer_ratio()


def filter_taps(rate: int, codec_rate: int) -> NDArray[np.float32]:
    """[outputs of a period, TAPS]: soxr's filter, read from its answer to a train of impulses.

    Output n weighs the TAPS source samples that end at `n * rate // codec_rate + TAPS // 2`.
    """
    import soxr

    period_in, period_out = periods(rate, codec_rate)
    gap = -(-2 * TAPS // period_in) * period_in + 1  # so each falls one later in its period
    impulses = gap - 1 + gap * np.arange(period_in)
    train = np.zeros(impulses[-1] + gap, np.float32)
    train[impulses] = 1
    answer: NDArray[np.float32] = soxr.resample(train, rate, codec_rate)
    output = np.arange(period_out)[:, None]
    source = output * period_in // period_out + np.arange(TAPS) + 1 - TAPS // 2
    return answer[output + (impulses[source % period_in] - source) // period_in * period_out]
