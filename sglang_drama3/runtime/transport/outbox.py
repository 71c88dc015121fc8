"""A stage's outbox that wakes the event loop itself.

Upstream parks a thread on the queue, which then wakes the loop: one more thread that must get the
GIL, for every packet.
"""

import asyncio
import queue
import threading
from collections.abc import Callable
from functools import cache, partial

from sglang_omni.scheduling.message import OutgoingMessage


class _Bell(threading.Condition):
    """`put` and upstream's `put_messages` both end in `notify`."""

    ring: Callable[[], object] | None = None

    def notify(self, n: int = 1) -> None:
        super().notify(n)
        ring, self.ring = self.ring, None
        if ring is not None:
            ring()


class Outbox(queue.Queue[OutgoingMessage]):
    not_empty: _Bell

    def __init__(self) -> None:
        super().__init__()
        self.not_empty = _Bell(self.mutex)

    async def take(self) -> OutgoingMessage:
        """For the queue's only reader."""
        filled = asyncio.Event()
        with self.mutex:
            if self.queue:
                filled.set()
            else:
                loop = asyncio.get_running_loop()
                self.not_empty.ring = partial(loop.call_soon_threadsafe, filled.set)
        try:
            await filled.wait()
        finally:
            self.not_empty.ring = None
        return self.get_nowait()


@cache
def install() -> None:
    """Makes the stages of this process wait with `Outbox.take`."""
    from sglang_omni.pipeline.stage.runtime import Stage

    upstream = Stage.wait_outbox_message

    async def wait_outbox_message(stage: Stage) -> OutgoingMessage:
        outbox = stage.scheduler.outbox
        return await (outbox.take() if isinstance(outbox, Outbox) else upstream(stage))

    Stage.wait_outbox_message = wait_outbox_message
