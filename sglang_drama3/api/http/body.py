"""Reads and parses request bodies at a bounded cost, and says where a bad one goes wrong."""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable
from typing import Any

import orjson
from starlette.requests import Request
from starlette.types import Message, Receive

from sglang_drama3.api.http.failures import Failure
from sglang_drama3.api.settings import ApiSettings
from sglang_drama3.errors import RequestError

# Parsing holds the GIL, for a time that follows the number of values far more than the bytes.
# A prompt of the greatest length has 82,000 codes.
MAX_VALUES = 500_000
_KEY = re.compile(r'"([A-Za-z_]{1,40})"\s*:')
_KEY_SEARCH_CHARS = 1 << 20
_SMALL_BODY_BYTES = 256 << 10  # never refused for the sake of others; `max_requests` bounds these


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

    async def __call__(self) -> Message:
        if self._complete:
            return await self._receive()
        try:
            async with asyncio.timeout(self._limits.timeout_s):
                message = await self._receive()
        except TimeoutError:
            raise Failure(408, "the request body stopped arriving") from None
        added = len(message.get("body", b""))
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
    """Any content type will do, since `curl -d` claims to send a form."""
    if "msgpack" in request.headers.get("content-type", ""):
        raise RequestError("body", "MessagePack is not served; send JSON, with audio in base64")
    raw = b"".join([part async for part in request.stream()])
    await wait_turn()
    return parse_object(raw)


def parse_object(raw: bytes) -> dict[str, Any]:
    if len(raw) > 2 * MAX_VALUES and raw.count(b",") > MAX_VALUES:
        raise RequestError("body", f"holds more than {MAX_VALUES} values")
    try:
        payload = orjson.loads(raw)
    except orjson.JSONDecodeError:
        payload = _parse_leniently(raw)
    if not isinstance(payload, dict):
        raise RequestError("body", "must be a JSON object")
    return payload


def _parse_leniently(raw: bytes) -> Any:
    """Takes a byte-order mark and UTF-16, as Windows tools write them."""
    encoding = json.detect_encoding(raw)
    try:
        return orjson.loads(raw.decode(encoding))
    except UnicodeDecodeError as error:
        field = _last_key(raw[: error.start][-_KEY_SEARCH_CHARS:].decode("latin-1"))
        raise RequestError(field, f"byte {error.start} is not UTF-8; send JSON in UTF-8") from None
    except orjson.JSONDecodeError as error:
        before = error.doc[max(0, error.pos - _KEY_SEARCH_CHARS) : error.pos]
        problem = f"is not valid JSON at character {error.pos}: {error.msg}"
        raise RequestError(_last_key(before), problem) from None


def _last_key(text: str) -> str:
    keys = _KEY.findall(text)
    return keys[-1] if keys else "body"
