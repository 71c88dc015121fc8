"""The request model as Fish Audio's clients spell it, and the defaults that they count on."""

from typing import Any

from pydantic import Field

from sglang_drama3.api.requests import conventions
from sglang_drama3.api.requests.models import Name, SessionConfig, SpeechRequest, Wire, within
from sglang_drama3.api.settings import ApiSettings
from sglang_drama3.audio.formats import FORMATS
from sglang_drama3.errors import RequestError
from sglang_drama3.prompt.text import SPEAKERS

_RATE = 44_100
_NARROWEST_TOP_P = 1e-6  # the likeliest token alone
_IGNORED = ("condition_on_previous_chunks", "early_stop_threshold", "features", "min_chunk_length")


class Prosody(Wire):
    speed: float | None = Field(None, ge=0.25, le=4)
    volume: float | None = Field(None, ge=-20, le=20)
    normalize_loudness: bool | None = None


class FishRequest(SpeechRequest):
    prosody: Prosody | None = None
    condition_on_previous_chunks: bool | None = None
    early_stop_threshold: float | None = None
    features: list[Name] | None = Field(None, max_length=32)
    min_chunk_length: int | None = None

    @classmethod
    def respell(cls, payload: dict[str, Any]) -> dict[str, Any]:
        fields = super().respell(payload)
        if isinstance(fields.get("prosody"), dict):
            try:
                prosody = Prosody.parse(fields["prosody"])
            except RequestError as error:
                raise within("prosody", error) from None
            for name, value in (("speed", prosody.speed), ("volume", prosody.volume)):
                if value is not None and fields.setdefault(name, value) != value:
                    raise RequestError(f"prosody.{name}", f"differs from {name}; send it once")
        _cast_speakers(fields)
        return fields

    def ignored(self) -> list[str]:
        names = super().ignored() + [name for name in _IGNORED if name in self.model_fields_set]
        if self.prosody and self.prosody.normalize_loudness:
            names.append("prosody.normalize_loudness")
        return names


class FishConfig(FishRequest, SessionConfig):
    """The `request` of a `start` message."""


def parse_json(settings: ApiSettings, payload: dict[str, Any]) -> FishRequest:
    """The model card's examples expect WAV, also of a stream."""
    request = FishRequest.parse(payload)
    if not settings.openai_conventions:
        request.response_format = request.response_format or "wav"
    return request


def parse_packed(payload: dict[str, Any]) -> FishRequest:
    request = FishRequest.parse(_without_zeros(payload))
    _add_defaults(request)
    request.stream = request.stream is not False
    return request


def parse_start(payload: Any) -> FishConfig:
    if not isinstance(payload, dict):
        raise RequestError("request", "must be a map")
    config = FishConfig.parse(_without_zeros(payload))
    _add_defaults(config)
    config.stream_audio = True
    clips = config.references or config.ref_audio or config.ref_audio_codes or config.previous_takes
    if not (clips or config.voice or config.voice_description):
        # Barge-in closes the socket, and the next one must sound the same.
        config.voice = conventions.FISH_VOICE
    return config


def _add_defaults(request: FishRequest) -> None:
    request.response_format = name = request.response_format or "mp3"
    request.sample_rate = request.sample_rate or FORMATS[name].nearest_rate(_RATE)


def _without_zeros(payload: dict[str, Any]) -> dict[str, Any]:
    """Fish's clients allow 0 in fields where the request model does not."""
    meanings = {"top_p": _NARROWEST_TOP_P, "max_new_tokens": None, "sample_rate": None}
    return payload | {name: value for name, value in meanings.items() if payload.get(name) == 0}


def _cast_speakers(fields: dict[str, Any]) -> None:
    """Item N of `reference_id` is speaker N, and so is list N of `references`."""
    names, references = fields.get("voice"), fields.get("references")
    if isinstance(references, list) and references and isinstance(references[0], list):
        if not all(isinstance(clips, list) for clips in references):
            raise RequestError("references", "must be a list of clips, or a list for each speaker")
        fields["references"] = [
            {"speaker": speaker} | clip if isinstance(clip, dict) else clip
            for speaker, clips in enumerate(references)
            for clip in clips
        ]
    if not isinstance(names, list):
        return
    if len(names) > SPEAKERS or not all(isinstance(name, str) for name in names):
        raise RequestError("reference_id", f"must be a name, or a list of at most {SPEAKERS} names")
    del fields["voice"]
    if names and references:
        fields["voice"] = names[0]  # loses to the references, and is reported as ignored
    elif names:
        fields["references"] = [{"voice": name, "speaker": n} for n, name in enumerate(names)]
