"""The caller's side of a request: it may hang up, or stop reading."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import AsyncIterator, Awaitable

from starlette.requests import ClientDisconnect
from starlette.types import Receive

_UNSENT_BYTES = 64 << 10


class Connection:
    def __init__(self, receive: Receive, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self.timed_out = False  # the caller took nothing for too long, and was cut off
        # ASGI cannot drop a connection or size its buffers; under uvicorn its transport can.
        owner = getattr(receive, "__self__", None)
        self.transport: asyncio.Transport | None = getattr(owner, "transport", None)

    def limit_lead(self) -> None:
        """Keeps the kernel from hiding a stalled reader behind megabytes of unsent audio."""
        self._set_option(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)

    def reset_on_close(self, reset: bool) -> None:
        """While set, closing the socket shows at the other end as an error."""
        self._set_option(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))

    async def deliver(self, sending: Awaitable[None]) -> None:
        """Awaits a send, which waits only while the caller has not taken the earlier ones."""
        if self.transport is not None and not self.transport.get_write_buffer_size():
            await sending
            return
        try:
            async with asyncio.timeout(self._timeout_s):
                await sending
        except TimeoutError:
            self.timed_out = True
            if self.transport is not None:
                self.transport.abort()  # close() would wait for the reader to take the rest
                await asyncio.sleep(0)  # lets the server see that the connection has gone
            raise ClientDisconnect from None

    def _set_option(self, level: int, option: int, value: int | bytes) -> None:
        if self.transport is not None and (own := self.transport.get_extra_info("socket")):
            with contextlib.suppress(OSError):  # closed already, or not TCP
                own.setsockopt(level, option, value)


@contextlib.asynccontextmanager
async def until_disconnect(receive: Receive) -> AsyncIterator[None]:
    """Interrupts the block with `ClientDisconnect` when the caller hangs up.

    The body must have been read, and the block must end before the reply does.
    """

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        if deadline.expired():
            raise ClientDisconnect from None
        raise
