"""A track at its final level. Any stretch can be read alone, and equals that of the whole."""

import math
from collections.abc import Callable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from sglang_drama3.audio.effects import Samples
from sglang_drama3.speak.timeline import Track

_FULL_SCALE = 32767
_BLOCK = 1 << 18
# The limiter sets a gain every `_HOP` samples, holds it `_REACH` hops to either side of a peak,
# and eases over as many again: some 12 ms each, longer than a period of a deep voice.
_HOP, _REACH = 128, 4
_MARGIN = 2 * _REACH + 2
_PASSES, _CLOSE_LU = 5, 0.1
_MOST_MAKEUP_DB = 6  # beyond this, limiting costs more than missing the target
_GATING_BLOCK_S = 0.4


class Master:
    def __init__(self, track: Track, advance: Callable[[int], None]) -> None:
        """`advance` is told of samples that are done, and may raise to stop the work."""
        self.track, self.advance = track, advance
        self._gain, self._ceiling = 1.0, _FULL_SCALE

    def normalise(self, target: float, peak: float) -> float:
        """Aims at `target` LUFS with no sample over `peak` dBFS, and returns the LUFS reached.

        The limiter takes some loudness away, so the gain is raised until that is made up.
        """
        loudness, highest = self._measure()
        if math.isinf(loudness):
            return loudness
        self._ceiling = math.floor(_FULL_SCALE * 10 ** (peak / 20))
        decibels, makeup = target - loudness, 0.0
        for _ in range(_PASSES):
            self._gain = 10 ** ((decibels + makeup) / 20)
            if highest * self._gain <= self._ceiling:
                return target
            loudness, _ = self._measure()
            if abs(target - loudness) < _CLOSE_LU or makeup == _MOST_MAKEUP_DB:
                break
            makeup = min(makeup + target - loudness, _MOST_MAKEUP_DB)
        return loudness

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[Samples]:
        stop = self.track.samples if stop is None else stop
        for at in range(start, stop, _BLOCK):
            yield self._read(at, min(at + _BLOCK, stop))

    def _read(self, start: int, stop: int) -> Samples:
        if self._gain == 1 and self._ceiling == _FULL_SCALE and not self.track.overlaps:
            return self.track.read(start, stop).astype(np.int16)
        low, high = (start // _HOP - _MARGIN) * _HOP, (stop // _HOP + 1 + _MARGIN) * _HOP
        signal = self.track.read(low, high).astype(np.float32)
        signal *= self._gain
        _limit(signal.reshape(-1, _HOP), self._ceiling)
        return np.rint(signal[start - low : stop - low]).astype(np.int16)

    def _measure(self) -> tuple[float, int]:
        """The integrated loudness of ITU-R BS.1770, and the highest sample."""
        from pyebur128 import MeasurementMode, R128State, get_loudness_global

        # The histogram keeps the meter's memory constant.
        mode = MeasurementMode.MODE_I | MeasurementMode.MODE_HISTOGRAM
        meter, highest = R128State(1, self.track.rate, mode), 0
        shortest = math.ceil(_GATING_BLOCK_S * self.track.rate)
        for block in self.blocks():
            if self.track.samples < shortest:  # too short to measure, so it is heard in a loop
                block = np.tile(block, 2 * shortest // len(block) + 1)
            meter.add_frames(block, len(block))
            self.advance(0)
            highest = max(highest, int(block.max()), -int(block.min()))
        return get_loudness_global(meter), highest


def _limit(hops: NDArray[np.float32], ceiling: int) -> None:
    """Turns the signal down around each peak, in place. Its first and last `_MARGIN` hops serve
    only as context."""
    peaks = np.abs(hops).max(axis=1)
    if peaks.max() <= ceiling:
        return
    allowed = ceiling / np.maximum(peaks, ceiling)
    held = sliding_window_view(allowed, 2 * _REACH + 3).min(axis=1)
    eased = sliding_window_view(held, 2 * _REACH + 1).mean(axis=1)  # the gain at each hop's start
    ramp = np.arange(_HOP, dtype=np.float32) / _HOP
    hops[_MARGIN - 1 : -_MARGIN] *= eased[:-1, None] + np.diff(eased)[:, None] * ramp
