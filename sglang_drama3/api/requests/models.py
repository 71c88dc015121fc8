"""The one request model of the single, batch, WebSocket and `/v1/tts` routes.

Null means unset everywhere. A field is honoured, refused by name, or listed by `ignored()`.
"""

import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic.json_schema import SkipJsonSchema

from sglang_drama3.api.http.failures import short
from sglang_drama3.api.requests.text import clean
from sglang_drama3.audio.formats import FORMAT_SPELLINGS, FormatName
from sglang_drama3.errors import RequestError
from sglang_drama3.prompt.language import language_code
from sglang_drama3.prompt.text import LANGUAGE_HINT, LENGTH_HINT, SPEAKERS
from sglang_drama3.script.direction import closing_hints
from sglang_drama3.script.outcome import TAKE_FORMS
from sglang_drama3.takes import Lane
from sglang_drama3.voices.store import MAX_TRANSCRIPT_CHARS

MAX_REFERENCES = 32
MAX_PREVIOUS_TAKES = 64
MAX_PARALLEL_CHUNKS = 64
MAX_DIRECTION_CHARS = 4096  # OpenAI's limit on `instructions`
_MAX_HINT = 999_999_999
_MAX_KEYS = 100
_EXACT_FLOATS = 2**53 - 1
_IGNORED = "Ignored; named in the X-Ignored-Fields header."

Name = Annotated[str, Field(max_length=1024)]
Transcript = Annotated[str, Field(max_length=MAX_TRANSCRIPT_CHARS)]
Audio = Annotated[
    str | SkipJsonSchema[bytes],  # bytes in MessagePack and forms
    Field(description="A data URI or bare base64; a path or URL if the server allows them."),
]
Code = Annotated[int, Field(strict=False)]  # SGLang-Omni takes 7.0 too
CodeGrid = Annotated[
    list[Annotated[list[Code], Field(fail_fast=True)]],
    Field(fail_fast=True, description="Codes as [codebooks][frames]."),
]


def _add_spellings(schema: dict[str, Any], model: type["Wire"]) -> None:
    for spelling, name in model.spellings.items():
        entry = schema["properties"][name] | {"description": f"Another name for `{name}`."}
        schema["properties"][spelling] = entry | {"title": spelling}


class Wire(BaseModel):
    """A JSON object with a closed set of keys, some of which have several spellings."""

    model_config = ConfigDict(
        extra="forbid", strict=True, allow_inf_nan=False, json_schema_extra=_add_spellings
    )
    spellings: ClassVar[dict[str, str]] = {}

    @classmethod
    def parse(cls, payload: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(payload)
        except ValidationError as error:
            raise _first_problem(error) from None

    @classmethod
    def respell(cls, payload: dict[str, Any]) -> dict[str, Any]:
        """The fields that are set, each under its own name."""
        if len(payload) > _MAX_KEYS:
            raise RequestError("", f"has more than {_MAX_KEYS} fields")
        fields: dict[str, Any] = {}
        for key, value in payload.items():
            if isinstance(value, float) and value.is_integer() and abs(value) <= _EXACT_FLOATS:
                value = int(value)  # JSON has one type of number, and some languages write 7.0
            if value is not None:
                _put(fields, cls.spellings.get(key, key), value, key)
        return fields

    @model_validator(mode="before")
    @classmethod
    def _read(cls, payload: Any) -> Any:
        return cls.respell(payload) if isinstance(payload, dict) else payload


class Sample(Wire):
    """Speech and its text."""

    spellings = {
        "audio_path": "audio",
        "ref_audio": "audio",
        "data": "audio",
        "ref_text": "text",
        "ref_audio_codes": "vq_codes",
    }

    text: Transcript | None = None
    audio: Audio | None = None
    vq_codes: CodeGrid | None = None
    media_type: Name | None = Field(None, description=_IGNORED)


class Reference(Sample):
    """A voice to imitate: `audio` or `vq_codes` with `text`, or a stored `voice`."""

    voice: Name | None = None
    speaker: int | None = Field(None, ge=0, le=SPEAKERS - 1, description="N of <|speaker:N|>.")


class PreviousTake(Sample):
    """Speech to continue from: an earlier reply's `id`, or `text` with `vq_codes` or `audio`."""

    id: Name | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_bare_text(cls, payload: Any) -> Any:
        if isinstance(payload, str):
            raise RequestError("", f"text alone cannot be continued; {TAKE_FORMS}")
        return payload


class VoiceId(Wire):
    id: Name


class Generation(Wire):
    """How the take is sampled. These fields may also be sent inside `extra_params`."""

    max_new_tokens: int | None = Field(None, ge=1, le=2**31 - 1, description="Frames a chunk.")
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1, le=2**31 - 1, description="0 or -1: no cap.")
    seed: int | None = Field(None, ge=-(2**63), le=2**64 - 1)
    repetition_aware: bool | None = Field(None, description="Redraw a repeated token.")
    split_text: bool | None = Field(None, description="Cut long text into chunks.")
    silence_guard: bool | None = Field(None, description="Recover from silence and babble.")
    epsilon_cutoff: float | None = Field(
        None, ge=0, lt=1, description="Above 0, Fish's reference sampling; 0.001 is usual."
    )
    repetition_penalty: float | None = Field(None, description=_IGNORED)


class AudioRequest(Wire):
    """How the audio is delivered."""

    spellings = {"format": "response_format", "streaming": "stream"}

    model: Name | None = Field(None, description="OpenAI's names select OpenAI's defaults.")
    response_format: FormatName | None = None
    sample_rate: int | None = Field(None, ge=8000, le=48_000)
    speed: float | None = Field(None, ge=0.25, le=4, description="Keeps the pitch.")
    volume: float | None = Field(None, ge=-20, le=20, description="Gain in dB.")
    mp3_bitrate: Literal[64, 128, 192] | None = Field(None, description="kbit/s.")
    opus_bitrate: int | None = Field(None, description="bit/s, or -1000 for automatic.")
    stream: bool | None = None
    stream_format: Literal["audio", "sse"] | None = None
    priority: Lane | None = Field(None, description="By default, what is streamed is live.")

    @classmethod
    def respell(cls, payload: dict[str, Any]) -> dict[str, Any]:
        fields = super().respell(payload)
        if isinstance(name := fields.get("response_format"), str):
            name = name.strip().lower()
            fields["response_format"] = FORMAT_SPELLINGS.get(name, name)
        return fields

    def lane(self, listening: bool) -> Lane:
        return self.priority or ("live" if listening else "bulk")


class SpeechRequest(AudioRequest, Generation):
    """A speech request. In a batch or a WebSocket session, `input` comes separately."""

    spellings = AudioRequest.spellings | {
        "text": "input",
        "speaker": "voice",
        "reference_id": "voice",
    }

    input: str | None = Field(None, description="What to say.")
    voice: Name | VoiceId | None = Field(None, description="Inline references win over it.")
    references: list[Reference] | None = Field(None, max_length=MAX_REFERENCES, fail_fast=True)
    ref_audio: Audio | None = None
    ref_audio_codes: CodeGrid | None = None
    ref_text: Transcript | None = None
    previous_takes: list[PreviousTake] | None = Field(
        None, max_length=MAX_PREVIOUS_TAKES, fail_fast=True
    )
    extra_params: Generation | None = None
    single_chunk: bool | None = Field(None, description="The opposite of `split_text`.")
    task_type: Literal["Base"] | None = None
    x_vector_only_mode: Literal[False] | None = None
    stream_codec_output: Literal[False] | None = None

    parallel_chunks: int | None = Field(
        None, ge=1, le=MAX_PARALLEL_CHUNKS, description="Chunks that are rendered side by side."
    )
    split_turns: bool | None = Field(None, description="A take for each speaker's turn.")
    text_format: Literal["plain", "markdown"] | None = None
    instructions: str | None = Field(None, description="A direction for every chunk.")
    voice_description: str | None = Field(
        None, max_length=MAX_DIRECTION_CHARS, description="Designs a voice from words."
    )
    language: Name | None = Field(None, description="A code or a name.")
    token_count: int | None = Field(None, description="Frames that the whole text should take.")
    duration_tokens: int | None = Field(None, description="The same as `token_count`.")
    duration_seconds: float | None = Field(None, gt=0, le=86_400)

    initial_codec_chunk_frames: int | None = Field(None, description=_IGNORED)
    suppress_bootstrap_silence: bool | None = Field(None, description=_IGNORED)
    chunk_length: int | None = Field(None, description=_IGNORED)
    normalize: bool | None = Field(None, description=_IGNORED)
    latency: Name | None = Field(None, description=_IGNORED)
    use_memory_cache: Name | None = Field(None, description=_IGNORED)
    user: Name | None = Field(None, description=_IGNORED)

    @classmethod
    def respell(cls, payload: dict[str, Any]) -> dict[str, Any]:
        fields = super().respell(payload)
        if isinstance(extra := fields.get("extra_params"), dict):
            try:
                Generation.parse(extra)
            except RequestError as error:
                raise within("extra_params", error) from None
            del fields["extra_params"]
            for key, value in Generation.respell(extra).items():
                _put(fields, key, value, f"extra_params.{key}")
        if isinstance(fields.get("single_chunk"), bool):
            _put(fields, "split_text", not fields.pop("single_chunk"), "single_chunk")
        if not isinstance(fields.get("previous_takes", []), list):
            raise RequestError("previous_takes", f"must be a list; in it, {TAKE_FORMS}")
        if isinstance(name := fields.get("task_type"), str):
            fields["task_type"] = name.strip().title()
        if isinstance(words := fields.get("voice_description"), str) and not clean(words).strip():
            del fields["voice_description"]
        return fields

    @model_validator(mode="after")
    def _check_duration(self) -> Self:
        if self.duration_seconds and self.duration_frames:
            other = "token_count" if self.token_count == self.duration_frames else "duration_tokens"
            raise RequestError("duration_seconds", f"cannot be sent with {other}; send one of them")
        return self

    @property
    def voice_name(self) -> str | None:
        return self.voice.id if isinstance(self.voice, VoiceId) else self.voice

    @property
    def language_code(self) -> str | None:
        return language_code(self.language) if self.language else None

    @property
    def duration_frames(self) -> int | None:
        for frames in (self.token_count, self.duration_tokens):
            if frames and 0 < frames <= _MAX_HINT:
                return frames
        return None

    @property
    def direction(self) -> str | None:
        return self.instructions if len(self.instructions or "") <= MAX_DIRECTION_CHARS else None

    def ignored(self) -> list[str]:
        """The fields that were sent and change nothing."""
        names = sorted((self.model_fields_set & _IGNORED_FIELDS).union(self._unused_controls()))
        if self.repetition_penalty == 1:
            names.remove("repetition_penalty")
        for name in ("references", "previous_takes"):
            for index, sample in enumerate(getattr(self, name) or ()):
                if sample.media_type is not None:  # audio is judged by its content
                    names.append(f"{name}[{index}].media_type")
        return names

    def _unused_controls(self) -> Iterator[str]:
        """Those with a value that the model cannot take, or that lose to a hint in the text."""
        if self.instructions and not self.direction:
            yield "instructions"
        if self.language and self.language.strip().lower() != "auto":
            hint = closing_hints(self.input or "")[1].get(LANGUAGE_HINT)
            if not self.language_code or hint not in (None, self.language_code):
                yield "language"
        for name in self.model_fields_set & {"token_count", "duration_tokens"}:
            if getattr(self, name) != self.duration_frames or LENGTH_HINT.search(self.input or ""):
                yield name


class BatchRequest(SpeechRequest):
    """Several requests. The fields beside `items` are defaults that an item may override."""

    items: list[SpeechRequest] = Field(min_length=1)


class SessionConfig(SpeechRequest):
    """The `session.config` message that opens the WebSocket `/v1/audio/speech/stream`."""

    stream_audio: bool | None = Field(None, description="Send audio as it is made.")
    split_granularity: Literal["sentence", "clause", "none"] | None = None


class EncodeRequest(Wire):
    spellings = {"audio_path": "audio", "ref_audio": "audio", "data": "audio"}

    audio: Audio | None = None


_IGNORED_FIELDS = frozenset(
    name for name, field in SpeechRequest.model_fields.items() if field.description == _IGNORED
)


def within(parent: str, error: RequestError) -> RequestError:
    """The same error, for a field of `parent`."""
    field = ".".join(filter(None, (parent, error.field))) or "body"
    return RequestError(field, str(error).removeprefix(f"{error.field}: "))


def _put(fields: dict[str, Any], name: str, value: Any, spelling: str) -> None:
    try:
        if fields.setdefault(name, value) is not value and fields[name] != value:
            raise RequestError(spelling, f"gives {name} a second, different value; send it once")
    except RecursionError:
        raise RequestError(spelling, "is nested too deeply") from None


_UNION_MEMBER = re.compile(r"str|bytes|constrained-str|function-before.*|VoiceId")


def _first_problem(error: ValidationError) -> RequestError:
    problem = error.errors(include_url=False, include_input=False)[0]
    field = "".join(
        f"[{part}]" if isinstance(part, int) else f".{short(part)}"
        for part in problem["loc"]
        if not _UNION_MEMBER.fullmatch(str(part))
    ).removeprefix(".")
    if isinstance(cause := problem.get("ctx", {}).get("error"), RequestError):
        return within(field, cause)
    if problem["type"] == "extra_forbidden":
        return RequestError(field, "is not a field that this server takes")
    if problem["type"] == "model_type":
        return RequestError(field, "must be a JSON object")
    if problem["type"] == "too_long":
        return RequestError(field, f"must have at most {problem['ctx']['max_length']} items")
    return RequestError(field, problem["msg"].replace("Input should", "must"))
