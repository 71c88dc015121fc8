"""Finds a device call that never returns.

The stages only number their calls, and the API process looks at the numbers now and then. So a
step pays next to nothing, and a worker that is stuck with the GIL held is found too.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable

GPU_TIMEOUT_S = 300.0
CPU_TIMEOUT_S = 3600.0  # where one step of a long prompt can take minutes
_LOOKS = 10  # in one time limit
_SILENCE = "a query to the stages"


class Calls:
    """Entered around each call of one kind, by one thread."""

    __slots__ = ("_edges", "_kind")

    def __init__(self, kind: str) -> None:
        self._kind, self._edges = kind, 0

    def __enter__(self) -> None:
        self._edges += 1

    def __exit__(self, *_: object) -> None:
        self._edges += 1

    def running(self) -> list[str]:
        """The name of the call under way, if any. No two calls share one."""
        finished, inside = divmod(self._edges, 2)
        return [f"{self._kind} {finished + 1}"] if inside else []


async def until_hang(
    running: Callable[[float], Awaitable[list[str] | None]], limit_s: float
) -> str:
    """Returns the name of a call that has run for `limit_s`.

    `running` names the calls under way, or gives None if the stages do not answer in the time
    given. Looks are counted, not seconds, so a server that was suspended does not seem to hang.
    """
    interval_s = limit_s / _LOOKS
    looks: dict[str, int] = {}
    while True:
        next_look = time.monotonic() + interval_s
        calls = await running(interval_s)
        if calls is None:
            looks[_SILENCE] = looks.get(_SILENCE, 0) + 1
        else:
            looks = {call: looks.get(call, 0) + 1 for call in calls}
        for call, count in looks.items():
            if count > _LOOKS:
                return call
        await asyncio.sleep(next_look - time.monotonic())
