"""`POST /v1/audio/decode` and `/v1/audio/infill`."""

import asyncio
from functools import partial

from fastapi import FastAPI, Request
from starlette.responses import Response

from sglang_drama3.api.http.body import read_object
from sglang_drama3.api.http.forms import is_form, read_form
from sglang_drama3.api.http.replies import Handled
from sglang_drama3.api.requests import conventions, text
from sglang_drama3.api.requests.casting import max_clip_frames
from sglang_drama3.api.requests.edits import DecodeRequest, InfillRequest
from sglang_drama3.api.routes import schema
from sglang_drama3.api.routes.speech import Order, fulfil
from sglang_drama3.api.service import Service, sampling_of
from sglang_drama3.audio.decode import MAX_SECONDS
from sglang_drama3.errors import RequestError
from sglang_drama3.script.infill import Infill
from sglang_drama3.script.rendering import Replay
from sglang_drama3.script.speech import Speech
from sglang_drama3.takes import Codes


def add_routes(app: FastAPI, service: Service) -> None:
    @app.post("/v1/audio/decode", **schema.DECODE)
    async def decode() -> Response:
        """Turns `vq_codes` into audio: the inverse of /v1/audio/encode."""
        return Handled(partial(fulfil, service, _read_decode, _place_decode))

    @app.post("/v1/audio/infill", **schema.INFILL)
    async def infill() -> Response:
        """Replaces or inserts words in a take, and keeps the rest."""
        return Handled(partial(fulfil, service, _read_infill, _place_infill))


async def _read_decode(service: Service, request: Request) -> DecodeRequest:
    return DecodeRequest.parse(await read_object(request, service.wait_turn))


async def _place_decode(service: Service, request: DecodeRequest) -> Order:
    output = conventions.output(
        request, service.codec.sample_rate, conventions.default_format(request)
    )
    if request.vq_codes is None:
        raise RequestError("vq_codes", "is required: the codes of an outcome or /v1/audio/encode")
    if any(len(row) > max_clip_frames(service.codec) for row in request.vq_codes):
        limit = f"{max_clip_frames(service.codec)} frames, which is {MAX_SECONDS:g} s"
        raise RequestError("vq_codes", f"must have at most {limit}")
    codes = service.performer.check_codes(request.vq_codes, "vq_codes")
    delivery = conventions.delivery(request)
    replay = Replay(service.performer.studio, codes, request.lane(delivery != "whole"))
    return Order(replay, output, delivery, [])


async def _read_infill(service: Service, request: Request) -> InfillRequest:
    if not is_form(request):
        return InfillRequest.parse(await read_object(request, service.wait_turn))
    form = await read_form(request, InfillRequest.files, InfillRequest.form_texts())
    request.scope["reply_headers"] = form.assumed_header()
    files = {name: file.data for name, file in form.files.items()}
    return InfillRequest.parse_form(files, form.texts)


async def _place_infill(service: Service, request: InfillRequest) -> Order:
    output = conventions.output(request, service.codec.sample_rate, "mp3")
    if request.transcript is None:
        raise RequestError("transcript", "is required: the take's whole text, as revised")
    delivery = conventions.delivery(request)
    speech = Speech(
        text.speakable(request.transcript, "transcript"),
        sampling=sampling_of(request),
        max_new_tokens=request.max_new_tokens,
        stream=delivery != "whole",
        silence_guard=request.silence_guard is not False,
        lane=request.lane(delivery != "whole"),
    )
    before, after = await _kept(service, request)
    infill = await asyncio.to_thread(Infill, service.performer.studio, speech, before, after)
    return Order(infill, output, delivery, request.ignored())


async def _kept(service: Service, request: InfillRequest) -> tuple[Codes, Codes]:
    """The frames before the span, and those after it."""
    source, frame_seconds = request.source(), 1 / service.codec.frame_rate
    if source is None:
        before = await _encode(service, request.prefix_audio, "prefix_audio")
        return before, await _encode(service, request.suffix_audio, "suffix_audio")
    if request.id is not None:
        outcome = service.outcomes.completed(request.id, "id", "send its vq_codes or its audio")
        codes, frame_seconds = outcome.codes, outcome.frame_seconds
    elif request.vq_codes is not None:
        codes = service.performer.check_codes(request.vq_codes, "vq_codes")
    else:
        codes = await _encode(service, request.audio, "audio")
    start, end = request.span(codes.shape[1], frame_seconds)
    return codes[:, :start], codes[:, end:]


async def _encode(service: Service, audio: str | bytes | None, field: str) -> Codes:
    if audio is None:
        return service.performer.studio.no_codes
    clip = await service.encoder.load(await service.media.read(audio, field), field)
    return await service.encoder.encode(clip)
