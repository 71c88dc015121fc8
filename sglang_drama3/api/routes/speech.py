"""`POST /v1/audio/speech`, and the outcome of a reply."""

import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from fastapi import FastAPI, Request
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sglang_drama3.api.http import replies
from sglang_drama3.api.http.body import read_object
from sglang_drama3.api.http.connection import until_disconnect
from sglang_drama3.api.http.failures import Failure, json_response
from sglang_drama3.api.http.replies import Handled, Reply
from sglang_drama3.api.requests import conventions
from sglang_drama3.api.requests.models import AudioRequest, SpeechRequest
from sglang_drama3.api.routes import schema
from sglang_drama3.api.service import Service, speech_of
from sglang_drama3.audio.effects import Samples
from sglang_drama3.audio.encode import FileEncoder, Output, StreamEncoder
from sglang_drama3.audio.formats import FormatName
from sglang_drama3.script.rendering import Rendering

_Request = TypeVar("_Request", bound=AudioRequest)


@dataclass(frozen=True, slots=True)
class Order:
    """A request that has passed every check. It holds none of the caller's audio."""

    performance: Rendering
    output: Output
    delivery: conventions.Delivery
    ignored: list[str]

    @classmethod
    async def place(
        cls,
        service: Service,
        request: SpeechRequest,
        delivery: conventions.Delivery,
        default_format: FormatName,
    ) -> "Order":
        spoken = service.input_text(request)
        output = conventions.output(request, service.codec.sample_rate, default_format)
        cast = await service.casting.resolve(request)
        speech = speech_of(request, spoken, cast, stream=delivery != "whole")
        performance = await service.performer.prepare(speech)
        performance.outcome.reference_codes = cast.encoded
        ignored = [*request.ignored(), *cast.ignored, *performance.ignored]
        return cls(performance, output, delivery, ignored)


def add_routes(app: FastAPI, service: Service) -> None:
    @app.post("/v1/audio/speech", **schema.SPEECH)
    async def speech() -> Response:
        """Speaks `input`."""
        return Handled(partial(speak, service, SpeechRequest.parse))

    @app.get("/v1/audio/speech/{speech_id}", **schema.OUTCOME)
    async def outcome(speech_id: str) -> Response:
        """How a recent reply ended, by its X-SGLang-Omni-Speech-Id."""
        found = service.outcomes.get(speech_id)
        if found is None:
            raise Failure(404, "no reply with this id has ended here lately", "speech_id")
        return json_response({"request_id": speech_id} | found.to_json())


async def speak(
    service: Service,
    parse: Callable[[dict[str, Any]], SpeechRequest],
    scope: Scope,
    receive: Receive,
    send: Send,
) -> None:
    async def read(service: Service, request: Request) -> SpeechRequest:
        return parse(await read_object(request, service.wait_turn))

    await fulfil(service, read, _place, scope, receive, send)


async def _place(service: Service, request: SpeechRequest) -> Order:
    delivery, default = conventions.delivery(request), conventions.default_format(request)
    return await Order.place(service, request, delivery, default)


async def fulfil(
    service: Service,
    read: Callable[[Service, Request], Awaitable[_Request]],
    place: Callable[[Service, _Request], Awaitable[Order]],
    scope: Scope,
    receive: Receive,
    send: Send,
) -> None:
    """The course of every request that is answered with audio."""
    since = time.perf_counter()
    with service.admit():
        request = await read(service, Request(scope, receive))
    request = conventions.assume(request, service.settings)
    with service.hold(1, request.lane(conventions.delivery(request) != "whole")):
        async with until_disconnect(receive):
            order = await place(service, request)
            del request
            scope["body"].release()
            headers = replies.audio_headers(
                order.output, order.performance.outcome.seed, order.ignored
            )
            reply = Reply(scope, send, headers | scope.get("reply_headers", {}))
            deliver = _send_file if order.delivery == "whole" else _send_stream
            await deliver(service, scope["speech_id"], order, reply, since)
        await reply.end()


async def _send_file(
    service: Service, speech_id: str, order: Order, reply: Reply, since: float
) -> None:
    with closing(FileEncoder(order.output)) as file:
        await service.play(speech_id, order.performance, order.output, file.write, since, False)
        await file.finish()
        reply.headers |= replies.outcome_headers(order.performance.outcome) | {
            "content-length": file.size,
            "content-disposition": f'attachment; filename="speech.{order.output.format.name}"',
        }
        await reply.write_all(file.blocks())


async def _send_stream(
    service: Service, speech_id: str, order: Order, reply: Reply, since: float
) -> None:
    sse = order.delivery == "sse"
    reply.headers["x-accel-buffering"] = "no"  # or nginx holds the stream back
    events = replies.Events(order.performance.outcome) if sse else None
    if sse:
        reply.headers |= {"content-type": "text/event-stream", "cache-control": "no-cache"}
    with closing(StreamEncoder(order.output)) as encoder:

        async def write(samples: Samples) -> None:
            data = await encoder.write(samples)
            await reply.write(events.audio(data) if events else data)

        try:
            await service.play(speech_id, order.performance, order.output, write, since, True)
            tail = await encoder.finish()
        except ClientDisconnect:
            raise
        except Exception as error:
            if not (sse and reply.started):
                raise
            # The body is broken off as well, since some clients skip error events.
            failure = Failure.of(error)
            await reply.write(replies.event({"type": "error", "error": failure.detail()}))
            raise failure from None
        await reply.write(events.end(tail) if events else tail)
