"""Times GPU work the way a server runs it: as replays of a CUDA graph."""

from collections.abc import Callable
from functools import cache
from itertools import pairwise
from statistics import median
from typing import Any

import torch

from sglang_drama3.engine.graphs import capture

_WARM_REPLAYS = 2


class Timer:
    """Its graphs share one memory pool, so only the latest may be replayed."""

    def __init__(self) -> None:
        self._pool: Any = torch.cuda.graph_pool_handle()
        self.graph: torch.cuda.CUDAGraph | None = None

    def seconds(self, run: Callable[[], None], replays: int) -> float:
        """The median time of one replay."""
        torch.cuda.synchronize()
        # The old graph lives until the new one exists, which keeps the pool alive.
        self.graph = capture(_stream(), run, self._pool)
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(_WARM_REPLAYS + replays)]
        for mark in marks:
            self.graph.replay()
            mark.record()
        torch.cuda.synchronize()
        return median(a.elapsed_time(b) for a, b in pairwise(marks[_WARM_REPLAYS - 1 :])) / 1000


@cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
