"""What a session has still to do, in order."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

_STEP_CHARS = 8  # what a step counts for, so that empty ones are bounded too


@dataclass(frozen=True, slots=True)
class _Step:
    run: Callable[[], Awaitable[None]]
    chars: int
    lasting: bool


class Agenda:
    def __init__(self) -> None:
        self._steps: deque[_Step] = deque()
        self._added = asyncio.Event()
        self._starting = asyncio.Lock()
        self._interruptible: asyncio.Future[None] | None = None
        self.chars = 0  # of the steps that wait

    def add(
        self, run: Callable[[], Awaitable[None]], chars: int = 0, lasting: bool = False
    ) -> None:
        """A `lasting` step outlives an interruption."""
        self._steps.append(_Step(run, chars + _STEP_CHARS, lasting))
        self.chars += chars + _STEP_CHARS
        self._added.set()

    async def run_next(self, wait_s: float) -> bool:
        """Runs a step to its end, or returns false if none comes in time."""
        if not self._steps:
            self._added.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(wait_s):
                    await self._added.wait()
        async with self._starting:
            if not self._steps:
                return False
            step = self._steps.popleft()
            self.chars -= step.chars
            task = asyncio.ensure_future(step.run())
            self._interruptible = None if step.lasting else task
        try:
            await task
        except asyncio.CancelledError:
            own = asyncio.current_task()
            if own is None or own.cancelling():
                raise
        finally:
            self._interruptible = None
        return True

    @asynccontextmanager
    async def interrupted(self) -> AsyncIterator[None]:
        """Stops and drops every step but the lasting ones, which wait for the block to end."""
        async with self._starting:
            self._steps = deque(step for step in self._steps if step.lasting)
            self.chars = sum(step.chars for step in self._steps)
            if running := self._interruptible:
                running.cancel()
                await asyncio.wait([running])
            yield
