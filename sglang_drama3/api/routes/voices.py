"""The routes that store, list and delete voices, and `POST /v1/audio/encode`."""

import re
from typing import Any

from fastapi import FastAPI, Request
from starlette.datastructures import UploadFile
from starlette.responses import Response

from sglang_drama3.api.http.body import read_object
from sglang_drama3.api.http.failures import Failure, json_response, short
from sglang_drama3.api.requests import text
from sglang_drama3.api.requests.casting import DEFAULT_VOICE
from sglang_drama3.api.requests.models import EncodeRequest
from sglang_drama3.api.routes import schema
from sglang_drama3.api.service import Service
from sglang_drama3.errors import RequestError
from sglang_drama3.voices.folder import name_key
from sglang_drama3.voices.store import VoiceInfo
from sglang_drama3.voices.textfile import TextFileError, decode_text

_FILE = "audio_sample"
_NOTE_CHARS = 2000
_FORM_FIELDS = 16
_FORM_FIELD_BYTES = 64 << 10
# The form parser reads what is not UTF-8 as Latin-1. These show it to be UTF-16 or Windows-1252.
_NOT_LATIN_1 = re.compile("[\0\x80-\x9f]|^(?:\xff\xfe|\xfe\xff)")


def add_routes(app: FastAPI, service: Service) -> None:
    @app.get("/v1/audio/voices", **schema.VOICES)
    async def list_voices(names_only: bool = False) -> Response:
        """Every name that `voice` may take. `names_only` serves the router."""
        voices = await service.voices.list(uploaded_only=names_only)
        uploaded = [voice for voice in voices if voice.uploaded]
        if names_only:  # the router pins these to one worker, so the shared folder's stay out
            return json_response({"uploaded_voice_names": [voice.name for voice in uploaded]})
        stored = {name_key(voice.name): voice.name for voice in voices}
        aliases = {
            name_key(alias): alias
            for alias, target in service.settings.voice_map.items()
            if name_key(target) in stored
        }
        names = ({DEFAULT_VOICE: DEFAULT_VOICE} | aliases | stored).values()
        return json_response(
            {
                "voices": [{"id": name, "name": name} for name in names],
                "uploaded_voices": [_describe(voice) for voice in uploaded],
            }
        )

    @app.post("/v1/audio/voices", **schema.UPLOAD)
    async def upload_voice(request: Request) -> Response:
        """Stores a clip with its transcript under a name, replacing any upload of that name."""
        with service.admit():
            data, media_type, fields = await _read_form(
                request, ("name", "consent", "ref_text", "speaker_description")
            )
            for name in ("name", "consent", "ref_text"):
                if name not in fields:
                    raise RequestError(name, "is required")
            details: dict[str, str | int] = {"file_size": len(data), "mime_type": media_type}
            for name in fields.keys() & {"consent", "speaker_description"}:
                if len(fields[name]) > _NOTE_CHARS:
                    raise RequestError(name, f"must be at most {_NOTE_CHARS} characters")
                details[name] = fields[name]
            transcript = text.speakable(fields["ref_text"], "ref_text")
            voice, replaced = await service.voices.upload(fields["name"], data, transcript, details)
        warning = {"warning": f"replaced the earlier voice {voice.name!r}"} if replaced else {}
        return json_response(_describe(voice) | warning)

    @app.delete("/v1/audio/voices/{name}", **schema.PLAIN)
    async def delete_voice(name: str) -> Response:
        if await service.voices.delete(name):
            return json_response({"success": True, "message": f"deleted the voice {name!r}"})
        failure = Failure(404, f"name: there is no uploaded voice {short(name)!r}", "name")
        return json_response({"success": False, "error": failure.detail()}, 404)

    @app.post("/v1/audio/encode", **schema.ENCODE)
    async def encode(request: Request) -> Response:
        """Turns a clip into `vq_codes`, which cost a later request almost nothing."""
        with service.admit():
            if _is_form(request):
                field, (data, _, _) = _FILE, await _read_form(request, ())
            else:
                audio = EncodeRequest.parse(await read_object(request, service.wait_turn)).audio
                if audio is None:
                    raise RequestError("audio", "is required: a data URI or base64")
                field, data = "audio", await service.media.read(audio, "audio")
            clip = await service.encoder.load(data, field)
            codes = await service.encoder.encode(clip)
        seconds = clip.length / service.codec.sample_rate
        return json_response(
            {"vq_codes": codes.tolist(), "frames": codes.shape[1], "duration_s": round(seconds, 3)}
        )


def _describe(voice: VoiceInfo) -> dict[str, Any]:
    facts = {"name": voice.name, "created_at": voice.created_at, "ref_text": voice.transcript}
    return voice.details | facts


def _is_form(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("multipart/form-data")


async def _read_form(request: Request, names: tuple[str, ...]) -> tuple[bytes, str, dict[str, str]]:
    """The file, its stated type, and those of the text fields `names` that are not blank."""
    if not _is_form(request):
        raise RequestError("body", f"must be multipart/form-data, with the file in {_FILE}")
    try:
        form = await request.form(
            max_files=_FORM_FIELDS, max_fields=_FORM_FIELDS, max_part_size=_FORM_FIELD_BYTES
        )
    except (ValueError, LookupError):  # bad framing, or an unknown character set
        raise RequestError("body", "is not valid multipart/form-data") from None
    try:
        fields = {}
        for name, value in form.multi_items():
            if name != _FILE and name not in names:
                raise RequestError(short(name), "is not a field that this route takes")
            if len(form.getlist(name)) > 1:
                raise RequestError(name, "must be sent once")
            if name != _FILE:
                fields[name] = await _form_text(name, value)
        file = form.get(_FILE)
        if not isinstance(file, UploadFile):
            raise RequestError(_FILE, "is required, as a file")
        media_type = (file.content_type or "application/octet-stream")[:100]
        return await file.read(), media_type, {name: t for name, t in fields.items() if t}
    finally:
        await form.close()


async def _form_text(name: str, value: str | UploadFile) -> str:
    """A transcript may come from a file, as in `curl -F ref_text=@anna.txt` or `=<anna.txt`."""
    try:
        if isinstance(value, UploadFile):
            if (value.size or 0) > _FORM_FIELD_BYTES:
                raise RequestError(name, f"must be at most {_FORM_FIELD_BYTES} bytes")
            value = decode_text(await value.read())
        elif _NOT_LATIN_1.search(value) and max(value) <= "\xff":
            value = decode_text(value.encode("latin-1"))
        value.encode()  # some character sets can spell a lone surrogate
    except TextFileError as error:
        raise RequestError(name, str(error)) from None
    except UnicodeError:
        raise RequestError(name, "must be text in UTF-8") from None
    return text.clean(value).strip()
