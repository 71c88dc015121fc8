"""Keeps a server full of requests, and rides out its failures and restarts."""

import asyncio
import random
import resource
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from sglang_drama3.speak.client import Client, TakeError, UnavailableError
from sglang_drama3.speak.console import say
from sglang_drama3.speak.kept import Kept, Take
from sglang_drama3.speak.work import SpeakError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# The shipped preset's 256 slots, and enough in the queue that none waits for this client.
JOBS_PER_WORKER = 288
MAX_DEFAULT_JOBS = 1000  # the router's connections, as docs/deployment.md starts it
_TRIES = 3
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 3.0
_STALL_S = 1800
_SPARE_FILES = 64


class Dispatcher:
    def __init__(self, client: Client, kept: Kept, jobs: int, patience: float) -> None:
        """`patience` is how long the server may take no request at all, in seconds."""
        self.client, self._kept, self._patience = client, kept, patience
        self.jobs = _allow_files(jobs)
        self._open = 0
        self._refused_since: float | None = None
        self._told = False

    async def each(self, items: Sequence[_Item], work: Callable[[_Item], Awaitable[None]]) -> None:
        """Starts them in order, `jobs` at a time. An exception stops the rest."""
        waiting, loop = iter(items), asyncio.get_running_loop()
        limit = _STALL_S + self._patience

        async def job() -> None:
            for item in waiting:
                await work(item)
                stall.reschedule(loop.time() + limit)

        try:
            async with asyncio.timeout(limit) as stall, asyncio.TaskGroup() as group:
                for _ in range(min(self.jobs, len(items))):
                    group.create_task(job())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        except TimeoutError:
            raise SpeakError(f"the server finished nothing in {limit / 60:.0f} minutes") from None

    async def record(
        self, body: dict[str, Any], role: str, path: Path
    ) -> tuple[Take, list[list[int]]]:
        """Renders a take into `path`, and gives its codes too."""
        return await self.persist(lambda: self._record(body, role, path))

    async def persist(self, request: Callable[[], Awaitable[_Result]]) -> _Result:
        """Raises TakeError if the request keeps failing, and SpeakError if the server does."""
        tries, pause = 0, _FIRST_PAUSE_S
        while True:
            try:
                return await self._attempt(request)
            except UnavailableError as error:
                self._check_patience(error)
            except TakeError as error:
                tries += 1
                if error.refused or tries == _TRIES:
                    raise
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE_S)

    async def _attempt(self, request: Callable[[], Awaitable[_Result]]) -> _Result:
        self._open += 1
        try:
            result = await request()
        finally:
            self._open -= 1
        self._refused_since, self._told = None, False
        return result

    def _check_patience(self, error: UnavailableError) -> None:
        if self._open:  # the server may be full of our own work
            return
        self._refused_since = self._refused_since or time.monotonic()
        waited = time.monotonic() - self._refused_since
        if waited >= self._patience:
            raise SpeakError(f"{error}. The same command goes on from the finished takes")
        if waited > 1 and not self._told:
            self._told = True
            say(f"note: {error}. Waiting up to {self._patience:g} s")

    async def _record(
        self, body: dict[str, Any], role: str, path: Path
    ) -> tuple[Take, list[list[int]]]:
        async with self.client.speech(body | {"priority": "bulk"}, [role], stream=False) as reply:
            with self._kept.new_take(path, int(reply.headers["X-Sample-Rate"])) as writer:
                await writer.write(reply.content.iter_any())
                if not writer.samples:
                    raise TakeError("the model said nothing", refused=True)
                outcome = await self.client.outcome(reply)
                record = {name: outcome[name] for name in ("seed", "chunks", "guard")}
                writer.finish(record)
        return Take(path, writer.rate, writer.samples, **record), outcome["vq_codes"]


def _allow_files(jobs: int) -> int:
    """Raises the limit on open files, and returns the jobs that fit under it.

    A job may hold a take's file and two sockets.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 3 * jobs + _SPARE_FILES
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return max(1, (wanted - _SPARE_FILES) // 3)
