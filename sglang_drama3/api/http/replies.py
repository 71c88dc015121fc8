"""Writes audio to an HTTP caller: as it is made, as server-sent events, or as one file."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import orjson
import pybase64
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sglang_drama3.api.http.connection import Connection
from sglang_drama3.audio.encode import Output
from sglang_drama3.script.outcome import Outcome

_SLICE_BYTES = 256 << 10  # the reader's time-out applies to each


class Handled(Response):
    """A route's whole work as one ASGI call, so that its clean-up covers the sending too."""

    def __init__(self, handler: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        self._handler = handler
        self.background = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._handler(scope, receive, send)


class Reply:
    """A 200 reply whose headers wait for its first bytes: until then an error has its status."""

    def __init__(self, scope: Scope, send: Send, headers: dict[str, Any]) -> None:
        self._send, self.headers = send, headers
        self._connection: Connection = scope["connection"]
        # HTTP/1.0, which nginx may speak to its upstreams, ends a stream by closing. A failure
        # must not look the same.
        self._ends_by_closing = scope["http_version"] == "1.0"
        self.started = False

    async def write(self, data: bytes | memoryview) -> None:
        if not self.started:
            self.started = True
            headers = [(name.encode(), str(value).encode()) for name, value in self.headers.items()]
            if self._ends_by_closing:
                self._connection.reset_on_close(True)
            start = {"type": "http.response.start", "status": 200, "headers": headers}
            await self._connection.deliver(self._send(start))
            await self._write(data)
            self._connection.limit_lead()
        else:
            await self._write(data)

    async def write_all(self, blocks: AsyncIterator[bytes]) -> None:
        async for block in blocks:
            await self.write(block)

    async def end(self) -> None:
        if not self.started:
            await self.write(b"")
        await self._connection.deliver(self._send({"type": "http.response.body"}))
        if self._ends_by_closing:  # the socket closes on a later turn of the loop
            self._connection.reset_on_close(False)

    async def _write(self, data: bytes | memoryview) -> None:
        for start in range(0, len(data), _SLICE_BYTES):
            body = data[start : start + _SLICE_BYTES]
            message = {"type": "http.response.body", "body": body, "more_body": True}
            await self._connection.deliver(self._send(message))


def audio_headers(output: Output, seed: int, ignored: list[str]) -> dict[str, Any]:
    headers = {
        "content-type": output.format.media_type,
        "x-sample-rate": output.rate,
        "x-channels": 1,
        "x-bit-depth": output.format.bits,
        "x-seed": seed,
    }
    if ignored:
        headers["x-ignored-fields"] = ", ".join(ignored)
    return headers


def outcome_headers(outcome: Outcome) -> dict[str, Any]:
    prompt, completion = outcome.prompt_tokens, outcome.completion_tokens
    return {
        "x-finish-reason": outcome.finish_reason,
        "x-prompt-tokens": prompt,
        "x-completion-tokens": completion,
        "x-cached-tokens": outcome.cached_tokens,
        "x-engine-time": f"{outcome.engine_time_s:.6f}",
        "x-guard-events": len(outcome.guard),
        "x-sglang-omni-input-tokens": prompt,
        "x-sglang-omni-output-tokens": completion,
        "x-sglang-omni-total-tokens": prompt + completion,
    }


def event(content: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(content)


def audio_event(data: bytes | memoryview) -> bytes:
    if not data:
        return b""
    return b'data: {"type":"speech.audio.delta","audio":"%b"}\n\n' % pybase64.b64encode(data)


def done_event(outcome: Outcome) -> bytes:
    prompt, completion = outcome.prompt_tokens, outcome.completion_tokens
    usage = {
        "input_tokens": prompt,
        "output_tokens": completion,
        "total_tokens": prompt + completion,
    }
    done = {"type": "speech.audio.done", "usage": usage, "finish_reason": outcome.finish_reason}
    return event(done | {"duration": outcome.seconds, "chunks": outcome.timings()})


class Events:
    """One reply's events. A chunk's timing rides on the first audio that follows its last frame,
    so that clients which know only OpenAI's two types of event see no other."""

    def __init__(self, outcome: Outcome) -> None:
        self._outcome, self._timed = outcome, 0

    def audio(self, data: bytes | memoryview) -> bytes:
        chunks = self._outcome.chunks
        if len(chunks) == self._timed or not data or chunks[-1].finish_reason is None:
            return audio_event(data)
        timings, self._timed = self._outcome.timings(first=self._timed), len(chunks)
        audio = pybase64.b64encode_as_string(data)
        return event({"type": "speech.audio.delta", "audio": audio, "chunks": timings})

    def end(self, tail: bytes | memoryview) -> bytes:
        return audio_event(tail) + done_event(self._outcome)
