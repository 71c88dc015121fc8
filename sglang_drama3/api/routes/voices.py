"""The routes that store, list and delete voices, and `POST /v1/audio/encode`."""

from typing import Any

import numpy as np
from fastapi import FastAPI, Request
from numpy.typing import NDArray
from starlette.responses import Response

from sglang_drama3.api.http.body import read_object
from sglang_drama3.api.http.connection import until_disconnect
from sglang_drama3.api.http.failures import Failure, json_response, short
from sglang_drama3.api.http.forms import ENCODING_FIELD, Form, Upload, is_form, read_form
from sglang_drama3.api.requests.casting import DEFAULT_VOICE, max_clip_frames
from sglang_drama3.api.requests.models import EncodeRequest
from sglang_drama3.api.requests.voices import NewVoice
from sglang_drama3.api.routes import schema
from sglang_drama3.api.service import Service
from sglang_drama3.api.settings import ApiSettings
from sglang_drama3.audio.decode import MAX_SECONDS
from sglang_drama3.errors import RequestError
from sglang_drama3.script.direction import without_hints
from sglang_drama3.takes import Codes
from sglang_drama3.voices.folder import name_key
from sglang_drama3.voices.store import VoiceInfo

_FILE = "audio_sample"
_TAKE_ADVICE = "send the X-SGLang-Omni-Speech-Id of a recent reply"


def add_routes(app: FastAPI, service: Service) -> None:
    @app.get("/v1/audio/voices", **schema.VOICES)
    async def list_voices(names_only: bool = False) -> Response:
        """Every name that `voice` may take. `names_only` serves the router."""
        voices = await service.voices.list(uploaded_only=names_only)
        if names_only:  # the router pins these to one worker, so the shared folder's stay out
            return json_response({"uploaded_voice_names": [voice.name for voice in voices]})
        return json_response(_listing(voices, service.settings))

    @app.post("/v1/audio/voices", **schema.UPLOAD)
    async def upload_voice(request: Request) -> Response:
        """Stores a clip, or a recent take, under a name. It replaces any upload of that name."""
        with service.admit(lane="bulk"):
            if is_form(request):
                form = await read_form(request, [_FILE], NewVoice.model_fields)
                fields: dict[str, Any] = form.texts
            else:
                form, fields = Form(), await read_object(request, service.wait_turn)
                if "take_id" not in fields:
                    problem = f"must be multipart/form-data with a file in {_FILE}, or hold take_id"
                    raise RequestError("body", problem)
            wanted = NewVoice.parse(fields)
            async with until_disconnect(request.receive):
                if wanted.take_id is None:
                    voice, replaced = await _upload(service, wanted, form.files.get(_FILE))
                elif form.files:
                    raise RequestError("take_id", f"cannot be sent together with {_FILE}")
                else:
                    voice, replaced = await _keep_take(service, wanted, wanted.take_id)
        reply = json_response(_describe(voice) | _cautions(voice, replaced, form))
        reply.headers.update(form.assumed_header())
        return reply

    @app.delete("/v1/audio/voices/{name}", **schema.PLAIN)
    async def delete_voice(name: str) -> Response:
        if await service.voices.delete(name):
            return json_response({"success": True, "message": f"deleted the voice {name!r}"})
        failure = Failure(404, f"name: there is no uploaded voice {short(name)!r}", "name")
        return json_response({"success": False, "error": failure.detail()}, 404)

    @app.post("/v1/audio/encode", **schema.ENCODE)
    async def encode(request: Request) -> Response:
        """Turns a clip into `vq_codes`, which cost a later request almost nothing."""
        with service.admit(lane="bulk"):
            field, source = await _clip_to_encode(request, service)
            async with until_disconnect(request.receive):
                clip = await service.encoder.load(await service.media.read(source, field), field)
                codes = await service.encoder.encode(clip)
        seconds = clip.length / service.codec.sample_rate
        return json_response(
            {"vq_codes": codes.tolist(), "frames": codes.shape[1], "duration_s": round(seconds, 3)}
        )


async def _clip_to_encode(request: Request, service: Service) -> tuple[str, str | bytes]:
    if is_form(request):
        if file := (await read_form(request, [_FILE], [])).files.get(_FILE):
            return _FILE, file.data
        raise RequestError(_FILE, "is required, as a file")
    audio = EncodeRequest.parse(await read_object(request, service.wait_turn)).audio
    if audio is None:
        raise RequestError("audio", "is required: a data URI or base64")
    return "audio", audio


async def _upload(
    service: Service, wanted: NewVoice, file: Upload | None
) -> tuple[VoiceInfo, bool]:
    if file is None:
        raise RequestError(_FILE, "is required, as a file; or send a take_id")
    if not wanted.consent:
        raise RequestError("consent", "is required")
    details = wanted.notes()
    details.update(file_size=len(file.data), mime_type=file.media_type)
    return await service.voices.upload(wanted.name, file.data, wanted.transcript(), details)


async def _keep_take(service: Service, wanted: NewVoice, take_id: str) -> tuple[VoiceInfo, bool]:
    """The voice is the reply's first chunk, with the very codes that its later chunks heard."""
    take = service.outcomes.spoken(take_id, "take_id", _TAKE_ADVICE).takes[0]
    if take.codes.shape[1] > max_clip_frames(service.codec):
        raise RequestError("take_id", f"names a take that is longer than {MAX_SECONDS:g} s")

    async def sound() -> tuple[Codes, NDArray[np.int16]]:
        return take.codes, (await service.performer.studio.decode(take.codes, None, "bulk")).samples

    transcript = wanted.transcript() or without_hints(take.text)
    return await service.voices.add(wanted.name, transcript, wanted.notes(), sound)


def _describe(voice: VoiceInfo) -> dict[str, Any]:
    facts = {"name": voice.name, "created_at": voice.created_at, "ref_text": voice.transcript}
    return voice.details | facts | {"id": voice.name, "object": "audio.voice"}


def _cautions(voice: VoiceInfo, replaced: bool, form: Form) -> dict[str, Any]:
    warnings = [f"replaced the earlier voice {voice.name!r}"] if replaced else []
    if not voice.transcript:
        warnings.append("there is no ref_text, and the likeness suffers without the clip's words")
    warnings += [
        f"{name} is not UTF-8 and was read as {encoding}; if that is wrong, send it again with "
        f"the form field {ENCODING_FIELD}"
        for name, encoding in form.assumed.items()
    ]
    cautions = {"warning": "; ".join(warnings), "assumed_encodings": form.assumed}
    return {key: value for key, value in cautions.items() if value}


def _listing(voices: list[VoiceInfo], settings: ApiSettings) -> dict[str, Any]:
    stored = {name_key(voice.name): (voice.name, voice) for voice in voices}
    targets = {DEFAULT_VOICE: settings.default_voice or ""} | settings.voice_map
    aliases = {
        name_key(alias): (alias, stored[name_key(target)][1])
        for alias, target in targets.items()
        if name_key(target) in stored
    }
    named = dict((aliases | stored).values())
    return {
        "voices": [{"id": name, "name": name} for name in {DEFAULT_VOICE: None} | named],
        "uploaded_voices": [_describe(voice) for voice in voices if voice.uploaded],
        "fingerprints": {name: voice.fingerprint for name, voice in named.items()},
        "assumed_encodings": {v.name: v.assumed_encoding for v in voices if v.assumed_encoding},
    }
