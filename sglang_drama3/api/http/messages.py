"""Counts a WebSocket's messages among the bodies that the server holds."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import cast

from starlette.types import Message, Receive

from sglang_drama3.api.http.body import BodyLimits
from sglang_drama3.api.http.failures import Failure


class LimitedMessages(asyncio.Protocol):
    """`receive`, for a WebSocket. A message counts from its first byte until the next is asked for.

    ASGI shows only whole messages, so this also stands between the transport and the server's own
    protocol. uvicorn stops reading while a whole message waits, so what has been read since the
    last one is a single message, give or take one read.
    """

    def __init__(
        self, receive: Receive, limits: BodyLimits, transport: asyncio.Transport | None
    ) -> None:
        self._receive, self._limits, self._transport = receive, limits, transport
        self._arriving = self._delivered = 0  # bytes
        self._refusal: Failure | None = None
        self._waiting: asyncio.Timeout | None = None
        if transport is not None and not transport.is_closing():
            self._server = cast(asyncio.Protocol, transport.get_protocol())
            transport.set_protocol(self)

    async def __call__(self) -> Message:
        self._hold(self._arriving, 0)
        message: Message = {}
        try:
            if self._refusal is None:
                with contextlib.suppress(TimeoutError):  # how a refusal ends the wait
                    async with asyncio.timeout(None) as self._waiting:
                        message = await self._receive()
        finally:
            self._waiting = None
        if self._refusal is not None:
            raise self._refusal
        size = _size(message.get("text") or message.get("bytes") or b"")
        self._hold(0, 0)
        self._limits.check(size, size)
        self._hold(0, size)
        return message

    @contextlib.contextmanager
    def keep(self) -> Iterator[None]:
        """Lets the last message count for this block, though further ones are asked for."""
        size, self._delivered = self._delivered, 0
        try:
            yield
        finally:
            self._limits.held -= size

    def close(self) -> None:
        """For when the route has ended. What still arrives counts until the connection is lost."""
        self._hold(self._arriving, 0)
        if self._refusal and self._transport and not self._transport.is_closing():
            with contextlib.suppress(OSError):
                self._transport.write_eof()  # the server would wait for a close that is dropped

    def data_received(self, data: bytes) -> None:
        if self._refusal is not None:  # read and dropped, so that the caller gets to the error
            return
        # Framing is not held against a message, and the server refuses one that is too large.
        arriving = min(self._arriving + len(data), self._limits.max_bytes)
        try:
            # By its size before this read, which may hold further messages.
            self._limits.check(self._arriving, arriving - self._arriving)
        except Failure as failure:
            self._refusal = failure
            self._hold(0, self._delivered)
            if self._waiting is not None:
                self._waiting.reschedule(0)
        else:
            self._hold(arriving, self._delivered)
            self._server.data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._hold(0, self._delivered)
        self._server.connection_lost(exc)

    def eof_received(self) -> bool | None:
        return self._server.eof_received()

    def pause_writing(self) -> None:
        self._server.pause_writing()

    def resume_writing(self) -> None:
        self._server.resume_writing()

    def _hold(self, arriving: int, delivered: int) -> None:
        self._limits.held += arriving + delivered - self._arriving - self._delivered
        self._arriving, self._delivered = arriving, delivered


def _size(data: str | bytes) -> int:
    return len(data.encode() if isinstance(data, str) and not data.isascii() else data)
