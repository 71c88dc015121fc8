"""Reads request bodies within the limits on their size, their sum and their pace."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.requests import Request
from starlette.types import Message, Receive

from sglang_drama3.api.http.failures import Failure
from sglang_drama3.api.http.parsing import MAX_VALUES, parse_msgpack, parse_object
from sglang_drama3.api.settings import ApiSettings

__all__ = [
    "MAX_VALUES",
    "BodyLimits",
    "LimitedBody",
    "is_msgpack",
    "parse_msgpack",
    "parse_object",
    "read_msgpack",
    "read_object",
]

_SMALL_BODY_BYTES = 256 << 10  # never refused for the sake of others; `max_requests` bounds these
_INLINE_JSON_BYTES, _INLINE_MSGPACK_BYTES = 1 << 20, 16 << 10
_MIN_BYTES_PER_S = 1024  # or a byte a minute would hold a request's place for ever


class BodyLimits:
    """Bounds each body, and the sum of those that are held at once."""

    def __init__(self, settings: ApiSettings) -> None:
        self.max_bytes, self.timeout_s = settings.max_body_bytes, settings.reader_timeout_s
        self._max_total = max(settings.max_total_body_bytes, settings.max_body_bytes)
        self.held = 0

    def check_stated(self, content_length: bytes) -> None:
        """Reserves nothing, so a caller that states a length and stalls takes no room."""
        if content_length.isdigit():
            size = int(content_length.lstrip(b"0")[:20] or 0)
            self.check(size, size)

    def check(self, size: int, added: int) -> None:
        """For a body that grows by `added` bytes, to `size`."""
        if size > self.max_bytes:
            raise Failure(413, f"the request body is larger than {self.max_bytes} bytes", "body")
        if size > _SMALL_BODY_BYTES and self.held + added > self._max_total:
            raise Failure(503, "the server holds too many large requests; try again shortly")


class LimitedBody:
    """`receive`, for a body that may not state its length or may stop coming."""

    def __init__(self, receive: Receive, limits: BodyLimits) -> None:
        self._receive, self._limits = receive, limits
        self._bytes, self._complete = 0, False
        self._patience_s = limits.timeout_s

    async def __call__(self) -> Message:
        if self._complete:
            return await self._receive()
        since = time.monotonic()
        try:
            async with asyncio.timeout(self._patience_s):
                message = await self._receive()
        except TimeoutError:
            raise Failure(408, "the request body stopped arriving, or came too slowly") from None
        added = len(message.get("body", b""))
        earned_s = added / _MIN_BYTES_PER_S - (time.monotonic() - since)
        self._patience_s = min(self._patience_s + earned_s, self._limits.timeout_s)
        self._limits.check(self._bytes + added, added)
        self._bytes += added
        self._limits.held += added
        self._complete = not message.get("more_body", False)
        return message

    def release(self) -> None:
        """Gives its room back. A route calls this early if it drops the body before it ends."""
        self._limits.held -= self._bytes
        self._bytes = 0


async def read_object(request: Request, wait_turn: Callable[[], Awaitable[None]]) -> dict[str, Any]:
    """MessagePack if the content type says so. Any other is JSON: `curl -d` claims a form."""
    raw = b"".join([part async for part in request.stream() if part])
    await wait_turn()
    if is_msgpack(request):
        return await read_msgpack(raw)
    content_type = request.headers.get("content-type", "")
    if len(raw) > _INLINE_JSON_BYTES:
        return await asyncio.to_thread(parse_object, raw, content_type)
    return parse_object(raw, content_type)


async def read_msgpack(raw: bytes) -> dict[str, Any]:
    """Its values are counted in Python, which in a thread lets running streams have turns."""
    if len(raw) > _INLINE_MSGPACK_BYTES:
        return await asyncio.to_thread(parse_msgpack, raw)
    return parse_msgpack(raw)


def is_msgpack(request: Request) -> bool:
    return "msgpack" in request.headers.get("content-type", "").lower()
