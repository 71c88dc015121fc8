"""Changes of tempo, rate and level. They carry state from packet to packet, and leave no seams."""

import io
import math
from fractions import Fraction
from functools import cache

import numpy as np
from numpy.typing import NDArray

Samples = NDArray[np.int16]

_SLOWEST_TEMPO = 0.5  # of one atempo filter
_FASTEST_TEMPO = 2.0  # above this it skips samples rather than blending them
_FILTER_REACH = 100  # of soxr's filter to either side, in samples at the lower rate
_BLOCK_SAMPLES = 900  # output that soxr's stream may hold; more only costs another call
_LONGEST_PERIOD = 441  # of the usual rates; at others, starting anew costs less than the silence


class Stretcher:
    """Changes the tempo and keeps the pitch. The length is exact, so that timings add up."""

    def __init__(self, rate: int, speed: float) -> None:
        import av

        self._rate, self._speed = rate, speed
        self._position = self._given = 0
        self._graph = av.filter.Graph()
        self._graph.threads = 1
        tempos = [speed] if _SLOWEST_TEMPO <= speed <= _FASTEST_TEMPO else [speed**0.5] * 2
        self._graph.link_nodes(
            self._graph.add_abuffer(
                format="s16", layout="mono", sample_rate=rate, time_base=Fraction(1, rate)
            ),
            *(self._graph.add("atempo", repr(tempo)) for tempo in tempos),
            self._graph.add("abuffersink"),
        ).configure()

    def process(self, samples: Samples, last: bool) -> Samples:
        import av

        if len(samples):
            frame = av.AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")
            frame.sample_rate, frame.pts = self._rate, self._position
            self._position += len(samples)
            self._graph.push(frame)
        if last:
            self._graph.push(None)
        stretched = self._pull()
        if last:  # atempo ends up to 75 ms early, or 12 ms late
            owed = max(0, round(self._position / self._speed) - self._given)
            stretched = np.pad(stretched[:owed], (0, max(0, owed - len(stretched))))
        self._given += len(stretched)
        return stretched

    def _pull(self) -> Samples:
        import av

        parts = [np.empty(0, np.int16)]
        while True:
            try:
                stretched = self._graph.pull()
            except (av.BlockingIOError, av.EOFError):
                return np.concatenate(parts)
            assert isinstance(stretched, av.AudioFrame)
            parts.append(stretched.to_ndarray()[0])


class Resampler:
    """Holds back only the samples that later input can still change: 4 ms at 24 kHz.

    soxr's own stream works in blocks, and would hold back up to 70 ms. A listener who has just had
    a first packet of 93 ms cannot spare that. So each packet is pushed through with silence, and
    its last samples are given again with the next.
    """

    def __init__(self, source_rate: int, rate: int) -> None:
        import soxr

        # Float, because soxr dithers 16-bit output, and a seeded take must repeat exactly.
        self._stream = soxr.ResampleStream(source_rate, rate, 1, dtype="float32")
        # The two grids of samples meet once in a period.
        self._period_in, self._period_out = Fraction(source_rate, rate).as_integer_ratio()
        self._reach = math.ceil(_FILTER_REACH * max(1, rate / source_rate))
        block = math.ceil(_BLOCK_SAMPLES * source_rate / rate)
        self._silence = np.zeros(block + -block % self._period_in, np.float32)
        self._window: Samples = np.empty(0, np.int16)  # starts with a period
        self._given = 0  # of the window's output
        self._owed = 0  # output for the last silence that the stream still holds

    def process(self, samples: Samples, last: bool) -> Samples:
        window = np.concatenate([self._window, samples])
        end = int(len(window) * self._period_out / self._period_in + 0.5)
        if not last:
            end -= self._reach
            if end < max(self._given, self._reach):  # soxr treats the very start apart
                self._window = window
                return window[:0]
        resampled = self._resample(window, end)[self._given : end]
        periods = max(0, end - self._reach) // self._period_out
        self._window = window[periods * self._period_in :]
        self._given = end - periods * self._period_out
        return _to_samples(resampled)

    def _resample(self, window: Samples, wanted: int) -> NDArray[np.float32]:
        if self._period_in > _LONGEST_PERIOD:
            self._stream.clear()
            return self._stream.resample_chunk(window.astype(np.float32), last=True)
        gap = self._silence[: -len(window) % self._period_in]
        fed = np.concatenate([window, gap, self._silence], dtype=np.float32)
        resampled, length = self._stream.resample_chunk(fed), len(fed)
        while len(resampled) < self._owed + wanted:
            resampled = np.concatenate([resampled, self._stream.resample_chunk(self._silence)])
            length += len(self._silence)
        resampled = resampled[self._owed :]
        self._owed = length // self._period_in * self._period_out - len(resampled)
        return resampled


class Gain:
    def __init__(self, decibels: float) -> None:
        self._factor = np.float32(10 ** (decibels / 20))

    def process(self, samples: Samples, last: bool) -> Samples:
        return _to_samples(samples * self._factor)


def compand(samples: Samples, law: str) -> bytes:
    """G.711: a byte a sample."""
    return _companding_table(law).take(samples.view(np.uint16)).tobytes()


@cache
def _companding_table(law: str) -> NDArray[np.uint8]:
    import soundfile

    file, every_sample = io.BytesIO(), np.arange(1 << 16, dtype=np.uint16).view(np.int16)
    soundfile.write(file, every_sample, 8000, format="RAW", subtype=law)
    return np.frombuffer(file.getvalue(), np.uint8)


def _to_samples(signal: NDArray[np.float32]) -> Samples:
    return np.rint(signal).clip(-32768, 32767).astype(np.int16)
