"""The OpenAPI description of routes that parse their own bodies and write their own replies."""

from typing import Any, Literal

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel, Field
from pydantic.json_schema import models_json_schema

from sglang_drama3.api.http.failures import ErrorDetail, ErrorReply
from sglang_drama3.api.requests.edits import DecodeRequest, InfillRequest
from sglang_drama3.api.requests.fish import FishRequest
from sglang_drama3.api.requests.models import (
    BatchRequest,
    EncodeRequest,
    SessionConfig,
    SpeechRequest,
)
from sglang_drama3.api.requests.voices import NewVoice
from sglang_drama3.audio.formats import FORMATS

_REFERENCE = "#/components/schemas/{model}"


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int = Field(description="Frames of audio.")
    total_tokens: int
    cached_tokens: int
    engine_time_s: float


class ChunkRecord(BaseModel):
    text: str = Field(description="As the model read it.")
    frames: int
    finish_reason: Literal["stop", "length"] | None
    start_seconds: float = Field(description="In the delivered audio.")
    end_seconds: float


class Span(BaseModel):
    start_frame: int
    end_frame: int
    start_seconds: float
    end_seconds: float


class SpeechOutcome(BaseModel):
    request_id: str
    status: Literal["completed", "failed", "cancelled"]
    finish_reason: Literal["stop", "length"] | None
    seed: int
    usage: Usage
    guard: list[dict[str, Any]]
    chunks: list[ChunkRecord]
    vq_codes: list[list[int]]
    reference_codes: list[list[list[int]]] | None = Field(
        None, description="Of each reference that was sent as audio."
    )
    span: Span | None = Field(None, description="An infill's new frames.")
    error: str | None = None


class BatchResult(BaseModel):
    index: int
    status: Literal["success", "error"]
    id: str | None = Field(None, description="For the outcome route and `previous_takes`.")
    audio_data: str | None = None
    format: str | None = None
    media_type: str | None = None
    sample_rate: int | None = None
    finish_reason: Literal["stop", "length"] | None = None
    error: ErrorDetail | None = None


class BatchReply(BaseModel):
    id: str
    results: list[BatchResult]
    total: int
    succeeded: int
    failed: int


class EncodeReply(BaseModel):
    vq_codes: list[list[int]]
    frames: int
    duration_s: float


class UploadedVoice(BaseModel):
    id: str
    object: Literal["audio.voice"]
    name: str
    consent: str | None = None
    created_at: int
    file_size: int | None = None
    mime_type: str | None = None
    ref_text: str
    speaker_description: str | None = None
    warning: str | None = None
    assumed_encodings: dict[str, str] | None = Field(None, description="By field, if not UTF-8.")


class ListedVoice(BaseModel):
    id: str
    name: str


class VoiceList(BaseModel):
    voices: list[ListedVoice] | None = None
    uploaded_voices: list[UploadedVoice] | None = None
    fingerprints: dict[str, str] | None = Field(None, description="Of each clip and its words.")
    assumed_encodings: dict[str, str] | None = Field(None, description="Of folder transcripts.")
    uploaded_voice_names: list[str] | None = Field(None, description="With `names_only` alone.")


def _json(model: type[BaseModel]) -> dict[str, Any]:
    return {"application/json": {"schema": {"$ref": _REFERENCE.format(model=model.__name__)}}}


def _packed(model: type[BaseModel]) -> dict[str, Any]:
    return {"application/msgpack": _json(model)["application/json"]}


def _form(
    required: list[str], optional: list[str], files: tuple[str, ...] = ("audio_sample",)
) -> dict[str, Any]:
    properties: dict[str, Any] = {name: {"type": "string"} for name in required + optional}
    properties |= {name: {"type": "string", "format": "binary"} for name in files}
    form = {"type": "object", "properties": properties, "required": required}
    return {"multipart/form-data": {"schema": form | {"additionalProperties": False}}}


def _route(reply: dict[str, Any], body: dict[str, Any] | None = None) -> dict[str, Any]:
    """Keyword arguments for a FastAPI route."""
    error = {"description": "An error. `param` names the field.", "content": _json(ErrorReply)}
    return {
        "responses": {200: {"content": reply}, "4XX": error, "5XX": error},
        "openapi_extra": {"requestBody": {"required": True, "content": body}} if body else None,
    }


_AUDIO: dict[str, Any] = {entry.media_type: {} for entry in FORMATS.values()}
_AUDIO["text/event-stream"] = {}
SPEECH = _route(_AUDIO, _json(SpeechRequest))
DECODE = _route(_AUDIO, _json(DecodeRequest))
FISH = _route(_AUDIO, _json(FishRequest) | _packed(FishRequest))
INFILL = _route(
    _AUDIO,
    _json(InfillRequest)
    | _packed(InfillRequest)
    | _form(["transcript"], InfillRequest.form_texts(), InfillRequest.files),
)
OUTCOME = _route(_json(SpeechOutcome))
BATCH = _route(_json(BatchReply), _json(BatchRequest))
ENCODE = _route(_json(EncodeReply), _json(EncodeRequest) | _form(["audio_sample"], []))
UPLOAD = _route(
    _json(UploadedVoice),
    _form(["audio_sample", "name", "consent"], ["ref_text", "speaker_description", "encoding"])
    | _json(NewVoice),
)
VOICES = _route(_json(VoiceList))
PLAIN = _route({"application/json": {"schema": {"type": "object"}}})

_REQUESTS = SpeechRequest, BatchRequest, SessionConfig, EncodeRequest, DecodeRequest, InfillRequest
_REPLIES = SpeechOutcome, BatchReply, EncodeReply, VoiceList, ErrorReply


def describe(app: FastAPI) -> dict[str, Any]:
    document = get_openapi(title=app.title, version=app.version, routes=app.routes)
    _, definitions = models_json_schema(
        [(model, "validation") for model in (*_REQUESTS, FishRequest, NewVoice, *_REPLIES)],
        ref_template=_REFERENCE,
    )
    document.setdefault("components", {}).setdefault("schemas", {}).update(definitions["$defs"])
    return document
