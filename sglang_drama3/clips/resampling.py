"""Resamples a whole clip on several cores, since a caller's first audio waits for it."""

import math
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

_PARTS = 4
_MIN_PART_S = 0.5  # setting the filter up costs as much as running it over this
_OVERLAP = 256  # samples at the lower rate; the filter reaches about 100 to each side
_POOL = ThreadPoolExecutor(2 * _PARTS, "resample")


def resample(samples: NDArray[np.float32], source_rate: int, rate: int) -> NDArray[np.float32]:
    """Blocks. The result is limited to -1..1. Its cuts depend on the clip alone, not on load."""
    if source_rate == rate:
        return np.clip(samples, -1.0, 1.0)
    import soxr

    # In beats: the shortest time that is a whole number of samples at both rates.
    beats_per_s = math.gcd(source_rate, rate)
    beat_in, beat_out = source_rate // beats_per_s, rate // beats_per_s
    beats, overlap = -(-len(samples) // beat_in), -(-_OVERLAP // min(beat_in, beat_out))
    parts = min(_PARTS, max(1, beats // max(4 * overlap, math.ceil(_MIN_PART_S * beats_per_s))))

    def convert(start: int, end: int) -> NDArray[np.float32]:
        first = max(0, start - overlap)
        wide = soxr.resample(
            samples[first * beat_in : (end + overlap) * beat_in], source_rate, rate
        )
        own = wide[(start - first) * beat_out : (end - first) * beat_out]
        return np.clip(own, -1.0, 1.0, out=own)

    mine, *rest = pairwise(beats * part // parts for part in range(parts + 1))
    others = [_POOL.submit(convert, *span) for span in rest]
    return np.concatenate([convert(*mine), *(other.result() for other in others)])
