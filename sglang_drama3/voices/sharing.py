"""Work that several callers wait for, and that stops when the last of them leaves."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(slots=True)
class _Job(Generic[T]):
    future: asyncio.Future[T]
    callers: int = 0


class SharedWork(Generic[T]):
    def __init__(self) -> None:
        self._jobs: dict[str, _Job[T]] = {}

    async def result(self, key: str, start: Callable[[], Awaitable[T]]) -> T:
        """Calls `start` unless the work of that key is already under way."""
        if (job := self._jobs.get(key)) is None:
            job = self._jobs[key] = _Job(asyncio.ensure_future(start()))
        job.callers += 1
        try:
            return await asyncio.shield(job.future)
        finally:
            job.callers -= 1
            if not job.callers:
                del self._jobs[key]
                job.future.cancel()
