"""What the engine stage counts, under the names that `Backend.stats` reports."""

from bisect import bisect_left
from itertools import accumulate
from typing import get_args

from sglang_drama3.takes import Lane

_EVENTS = (
    "steps",
    "mixed_steps",
    "prompt_rows",
    "cached_rows",
    "cache_hits",
    "cache_misses",
    "retractions",
    "aborts",
    "refusals",
)
_WAITS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0)


class Counts:
    def __init__(self) -> None:
        lanes: tuple[Lane, ...] = get_args(Lane)
        self.events = dict.fromkeys(_EVENTS, 0)
        self.yields = dict.fromkeys(lanes, 0)
        self._waits = {lane: [0] * (len(_WAITS) + 1) for lane in lanes}
        self._waited = dict.fromkeys(lanes, 0.0)

    def waited(self, lane: Lane, seconds: float) -> None:
        self._waits[lane][bisect_left(_WAITS, seconds)] += 1
        self._waited[lane] += seconds

    def stats(self) -> dict[str, float]:
        stats: dict[str, float] = {f"{name}_total": count for name, count in self.events.items()}
        for lane, waits in self._waits.items():
            for bound, count in zip((*_WAITS, "+Inf"), accumulate(waits), strict=True):
                stats[f"queue_wait_seconds_bucket,lane={lane},le={bound}"] = count
            stats[f"queue_wait_seconds_count,lane={lane}"] = count
            stats[f"queue_wait_seconds_sum,lane={lane}"] = self._waited[lane]
            stats[f"yields_total,lane={lane}"] = self.yields[lane]
        return stats
