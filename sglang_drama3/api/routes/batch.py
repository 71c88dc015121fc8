"""`POST /v1/audio/speech/batch`: several whole files at once, each failing alone."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import orjson
import pybase64
from fastapi import FastAPI, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sglang_drama3.api.http.body import read_object
from sglang_drama3.api.http.connection import until_disconnect
from sglang_drama3.api.http.failures import Failure
from sglang_drama3.api.http.gate import new_speech_id
from sglang_drama3.api.http.replies import Handled, Reply
from sglang_drama3.api.requests import conventions
from sglang_drama3.api.requests.models import SpeechRequest, within
from sglang_drama3.api.routes import schema
from sglang_drama3.api.routes.speech import Order
from sglang_drama3.api.service import Service
from sglang_drama3.audio.encode import FileEncoder
from sglang_drama3.errors import RequestError

_BASE64_BLOCK_BYTES = 3 << 18  # a multiple of 3, so that the blocks join without padding
_DURATIONS = {"token_count", "duration_tokens", "duration_seconds"}  # three forms of one value


@dataclass(slots=True)
class _Item:
    index: int
    result: dict[str, Any]
    file: FileEncoder | None = None  # once it has succeeded

    def fail(self, error: Exception) -> None:
        if isinstance(error, RequestError):
            error = within(f"items.{self.index}", error)
        self.result |= {"status": "error", "error": Failure.of(error).detail()}


class _Room:
    """The places that a batch has for parallel chunks. Its items wait for each other's."""

    def __init__(self, places: int) -> None:
        self._places, self._taken = places, 0
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def take(self, places: int) -> AsyncIterator[None]:
        while places and self._taken and self._taken + places > self._places:
            self._freed.clear()
            await self._freed.wait()
        self._taken += places
        try:
            yield
        finally:
            self._taken -= places
            self._freed.set()


def add_routes(app: FastAPI, service: Service) -> None:
    @app.post("/v1/audio/speech/batch", **schema.BATCH)
    async def batch() -> Response:
        """Speaks each of `items`, and returns the files in base64."""
        return Handled(partial(_speak, service))


async def _speak(service: Service, scope: Scope, receive: Receive, send: Send) -> None:
    since = time.perf_counter()
    with service.admit():
        payload = await read_object(Request(scope, receive), service.wait_turn)
    entries = _entries(service, payload.pop("items", None))
    lane = _whole_file_request(payload).lane(listening=False)
    defaults = SpeechRequest.respell(payload)
    _check_total_length(service, defaults, entries)
    with service.hold(len(entries), lane), ExitStack() as held:
        items = [_Item(index, {"index": index}) for index in range(len(entries))]
        ignored: set[str] = set()
        room = _Room(service.settings.max_requests - len(entries))
        async with until_disconnect(receive):
            async with asyncio.TaskGroup() as group:
                # One at a time, so that a clip which the items share is decoded once.
                for item, entry in zip(items, entries, strict=True):
                    await service.wait_turn()
                    try:
                        order = await _order(service, defaults, entry)
                    except Exception as error:
                        item.fail(error)
                        continue
                    ignored.update(order.ignored)
                    file = held.enter_context(closing(FileEncoder(order.output)))
                    group.create_task(_record(service, room, item, order, file, since))
            reply = Reply(scope, send, {"content-type": "application/json"})
            if ignored:
                reply.headers["x-ignored-fields"] = ", ".join(sorted(ignored))
            await reply.write_all(_body(scope["speech_id"], items))
        await reply.end()


def _entries(service: Service, entries: Any) -> list[Any]:
    limit = min(service.settings.max_batch_items, service.settings.max_requests)
    if not isinstance(entries, list) or not 1 <= len(entries) <= limit:
        raise RequestError("items", f"must be a list of 1 to {limit} requests")
    return entries


def _check_total_length(service: Service, defaults: dict[str, Any], entries: list[Any]) -> None:
    """The audio waits on disk until the last item ends, so its total needs a bound."""
    texts = [
        entry.get("input") or entry.get("text") or defaults.get("input")
        for entry in entries
        if isinstance(entry, dict)
    ]
    limit = 2 * service.settings.script.max_input_chars
    if sum(len(text) for text in texts if isinstance(text, str)) > limit:
        raise RequestError("items", f"must hold at most {limit} characters of input in all")


def _whole_file_request(payload: dict[str, Any]) -> SpeechRequest:
    request = SpeechRequest.parse(payload)
    if request.stream or request.stream_format == "sse":
        raise RequestError("stream" if request.stream else "stream_format", "a batch cannot stream")
    return request


async def _order(service: Service, defaults: dict[str, Any], entry: Any) -> Order:
    if not isinstance(entry, dict):
        raise RequestError("", "must be a JSON object")
    own = SpeechRequest.respell(entry)
    if not _DURATIONS.isdisjoint(own):
        defaults = {name: value for name, value in defaults.items() if name not in _DURATIONS}
    request = _whole_file_request(defaults | own)
    request = conventions.assume(request, service.settings)
    return await Order.place(service, request, "whole", conventions.default_format(request))


async def _record(
    service: Service, room: _Room, item: _Item, order: Order, file: FileEncoder, since: float
) -> None:
    item.result["id"] = speech_id = new_speech_id()
    try:
        async with room.take(order.performance.slots - 1):
            await service.play(speech_id, order.performance, order.output, file.write, since, False)
        await file.finish()
    except Exception as error:
        item.fail(error)
        return
    item.file = file
    item.result |= {
        "status": "success",
        "format": order.output.format.name,
        "media_type": order.output.format.media_type,
        "sample_rate": order.output.rate,
        "finish_reason": order.performance.outcome.finish_reason,
    }


async def _body(batch_id: str, items: list[_Item]) -> AsyncIterator[bytes]:
    """The JSON reply in pieces, since its audio may not fit in memory."""
    total, succeeded = len(items), sum(item.file is not None for item in items)
    head = {"id": batch_id, "total": total, "succeeded": succeeded, "failed": total - succeeded}
    yield orjson.dumps(head)[:-1] + b',"results":['
    for item in items:
        result = b"," * (item.index > 0) + orjson.dumps(item.result)
        if item.file is None:
            yield result
            continue
        yield result[:-1] + b',"audio_data":"'
        async for block in item.file.blocks(_BASE64_BLOCK_BYTES):
            yield pybase64.b64encode(block)
            await asyncio.sleep(0)
        yield b'"}'
    yield b"]}"
