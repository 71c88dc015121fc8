"""Tempo and rate changes that carry their state from packet to packet, so they leave no seams."""

from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

Samples = NDArray[np.int16]

_SLOWEST_TEMPO = 0.5  # of one atempo filter
_FASTEST_TEMPO = 2.0  # above this it skips samples rather than blending them


class Stretcher:
    """Changes the tempo and keeps the pitch."""

    def __init__(self, rate: int, speed: float) -> None:
        import av

        self._rate, self._position = rate, 0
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
        parts = [samples[:0]]
        while True:
            try:
                stretched = self._graph.pull()
            except (av.BlockingIOError, av.EOFError):
                return np.concatenate(parts)
            assert isinstance(stretched, av.AudioFrame)
            parts.append(stretched.to_ndarray()[0])


class Resampler:
    def __init__(self, source_rate: int, rate: int) -> None:
        import soxr

        # Float, because soxr dithers 16-bit output, and a seeded take must repeat exactly.
        self._stream = soxr.ResampleStream(source_rate, rate, 1, dtype="float32")

    def process(self, samples: Samples, last: bool) -> Samples:
        resampled = self._stream.resample_chunk(samples.astype(np.float32), last=last)
        return np.clip(np.rint(resampled), -32768, 32767).astype(np.int16)
