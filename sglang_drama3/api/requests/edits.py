"""Requests for audio from frames that exist already: to decode them, or to replace some."""

from contextlib import suppress
from typing import Any, ClassVar, Self

from pydantic import Field

from sglang_drama3.api.requests.models import (
    Audio,
    AudioRequest,
    CodeGrid,
    Generation,
    Name,
    SpeechRequest,
    Transcript,
)
from sglang_drama3.errors import RequestError

_VOICE_FIELDS = ("voice", "references", "ref_audio", "ref_audio_codes", "previous_takes")
_FORM_WORDS = {"": None, "null": None, "true": True, "false": False}
_FROM_START = "Counted from the take's start."


class DecodeRequest(AudioRequest):
    """Codes, and the audio to make of them. A reply of `/v1/audio/encode` is one as it stands."""

    vq_codes: CodeGrid | None = None
    frames: int | None = Field(None, description="Not read.")
    duration_s: float | None = Field(None, description="Not read.")


class InfillRequest(AudioRequest, Generation):
    """A take as `id`, `vq_codes` or `audio`, with a span of it; or the audio on either side."""

    files: ClassVar[tuple[str, ...]] = ("audio", "prefix_audio", "suffix_audio")

    transcript: Transcript | None = Field(None, description="The whole text, as revised.")
    id: Name | None = Field(None, description="The X-SGLang-Omni-Speech-Id of a recent reply.")
    vq_codes: CodeGrid | None = None
    audio: Audio | None = None
    prefix_frames: int | None = Field(None, ge=0, description="Where the span starts.")
    prefix_seconds: float | None = Field(None, ge=0, le=86_400)
    suffix_frames: int | None = Field(None, ge=0, description=f"Where it ends. {_FROM_START}")
    suffix_seconds: float | None = Field(None, ge=0, le=86_400, description=_FROM_START)
    prefix_audio: Audio | None = None
    suffix_audio: Audio | None = None

    @classmethod
    def form_texts(cls) -> list[str]:
        names = (*cls.model_fields, *cls.spellings)
        return [name for name in names if name not in (*cls.files, "vq_codes")]

    @classmethod
    def parse_form(cls, files: dict[str, bytes], texts: dict[str, str]) -> Self:
        """A form spells numbers and switches as text, and a blank field is unset."""
        fields: dict[str, Any] = {name: text or None for name, text in texts.items()}
        for name in texts.keys() - {"transcript", "id", "model"}:
            fields[name] = _form_value(texts[name])
        return cls.parse(fields | files)

    @classmethod
    def respell(cls, payload: dict[str, Any]) -> dict[str, Any]:
        fields = super().respell(payload)
        for key in fields:
            if SpeechRequest.spellings.get(key, key) in (*_VOICE_FIELDS, "voice_description"):
                raise RequestError(
                    key, "cannot be sent with transcript: the voice is that of the audio kept"
                )
        return fields

    def source(self) -> str | None:
        """The field that gives the whole take; None if its two sides come instead."""
        whole = self._sent("id", "vq_codes", "audio")
        sides = self._sent("prefix_audio", "suffix_audio")
        starts = self._sent("prefix_frames", "prefix_seconds")
        ends = self._sent("suffix_frames", "suffix_seconds")
        for rivals in (whole + sides[:1], sides[:1] + (starts + ends)[:1], starts, ends):
            if len(rivals) > 1:
                raise RequestError(rivals[1], f"cannot be sent with {rivals[0]}; send one of them")
        if not (whole or sides):
            raise RequestError("audio", "is required, or id, vq_codes or prefix_audio in its place")
        return whole[0] if whole else None

    def span(self, frames: int, frame_seconds: float) -> tuple[int, int]:
        """The frames to replace in a take of so many. An end that is not given is the take's."""
        start, start_field = self._position("prefix", 0, frame_seconds)
        end, end_field = self._position("suffix", frames, frame_seconds)
        for position, field in ((start, start_field), (end, end_field)):
            if position > frames:
                length = f"{frames} frames or {frames * frame_seconds:.3f} s"
                raise RequestError(field, f"is past the end of the take, which has {length}")
        if end < start:
            raise RequestError(end_field, f"is before {start_field}; both count from the start")
        if (start, end) == (0, frames):
            raise RequestError(start_field, f"and {end_field} keep none of the take")
        return start, end

    def ignored(self) -> list[str]:
        return self._sent("repetition_penalty", "split_text")

    def _position(self, side: str, default: int, frame_seconds: float) -> tuple[int, str]:
        if (seconds := getattr(self, f"{side}_seconds")) is not None:
            return round(seconds / frame_seconds), f"{side}_seconds"
        frames = getattr(self, f"{side}_frames")
        return default if frames is None else frames, f"{side}_frames"

    def _sent(self, *names: str) -> list[str]:
        return [name for name in names if name in self.model_fields_set]


def _form_value(text: str) -> object:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return _FORM_WORDS.get(text.lower(), text)
