"""How a request ended, and the bounded store that keeps it for `previous_takes`."""

from collections import OrderedDict
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np

from sglang_drama3.errors import RequestError
from sglang_drama3.script.settings import ScriptSettings
from sglang_drama3.script.speech import Clip
from sglang_drama3.takes import Codes, FinishReason

TAKE_FORMS = (
    'send {"id": ...} with the X-SGLang-Omni-Speech-Id of a recent reply, {"text": ...,'
    ' "vq_codes": ...} or {"text": ..., "audio": ...}'
)
_SECONDS_DIGITS = 6

GuardKind: TypeAlias = Literal["silence", "hum", "babble", "empty"]


@dataclass(frozen=True, slots=True)
class GuardEvent:
    kind: GuardKind
    action: Literal["redrawn", "ended", "trimmed"]
    chunk: int
    frame: int  # how much of the reply had gone out


@dataclass(frozen=True, slots=True)
class SpokenChunk:
    text: str
    frames: int
    finish_reason: FinishReason | None  # None if the reply ended inside it
    start_seconds: float = 0.0  # in the delivered audio
    end_seconds: float = 0.0


@dataclass(slots=True)
class Outcome:
    seed: int
    codes: Codes  # of every frame that went out; filled in when the request ends
    status: Literal["running", "completed", "failed", "cancelled"] = "running"
    error: str | None = None
    prompt_tokens: int = 0  # summed over chunks, like the next two
    cached_tokens: int = 0
    engine_time_s: float = 0.0
    chunks: list[SpokenChunk] = field(default_factory=list)
    guard: list[GuardEvent] = field(default_factory=list)
    takes: tuple[Clip, ...] = ()  # what a later request hears of this one
    frame_seconds: float = 0.0  # as delivered, so at the request's speed
    chunk_frames: int = 0  # in all of `chunks`
    reference_codes: tuple[Codes, ...] = ()  # of the references that came as audio
    span: tuple[int, int] | None = None  # where an infill's new frames start and end

    def add_chunk(self, text: str, frames: int, finish_reason: FinishReason | None) -> None:
        start, self.chunk_frames = self.chunk_frames, self.chunk_frames + frames
        times = self._seconds(start), self._seconds(self.chunk_frames)
        self.chunks.append(SpokenChunk(text, frames, finish_reason, *times))

    def drop_unheard(self) -> None:
        """Cuts `chunks` to `codes`, after a reply that ended early."""
        chunks, self.chunks, self.chunk_frames = self.chunks, [], 0
        for chunk in chunks:
            frames = min(chunk.frames, self.completion_tokens - self.chunk_frames)
            reason = chunk.finish_reason if frames == chunk.frames else None
            if frames or reason:
                self.add_chunk(chunk.text, frames, reason)
            if reason is None:
                return

    def timings(self, offset_s: float = 0.0, first: int = 0) -> list[dict[str, Any]]:
        """The text and times of the chunks from `first` on, if the audio began at `offset_s`."""
        return [
            {
                "text": chunk.text,
                "start_seconds": round(offset_s + chunk.start_seconds, _SECONDS_DIGITS),
                "end_seconds": round(offset_s + chunk.end_seconds, _SECONDS_DIGITS),
            }
            for chunk in self.chunks[first:]
        ]

    @property
    def seconds(self) -> float:
        return self._seconds(self.completion_tokens)

    def _seconds(self, frames: int) -> float:
        return round(frames * self.frame_seconds, _SECONDS_DIGITS)

    @property
    def completion_tokens(self) -> int:
        return self.codes.shape[1]

    @property
    def finish_reason(self) -> FinishReason | None:
        if self.status != "completed":
            return None
        return "length" if any(chunk.finish_reason == "length" for chunk in self.chunks) else "stop"

    def to_json(self) -> dict[str, Any]:
        """The outcome route's body. `vq_codes` is an array, which orjson writes directly."""
        body: dict[str, Any] = {
            "status": self.status,
            "finish_reason": self.finish_reason,
            "seed": self.seed,
            "usage": {
                "prompt_tokens": self.prompt_tokens,
                "completion_tokens": self.completion_tokens,
                "total_tokens": self.prompt_tokens + self.completion_tokens,
                "cached_tokens": self.cached_tokens,
                "engine_time_s": round(self.engine_time_s, 6),
            },
            "guard": [asdict(event) for event in self.guard],
            "chunks": [asdict(chunk) for chunk in self.chunks],
            "vq_codes": np.ascontiguousarray(self.codes),
        }
        if self.reference_codes:
            body["reference_codes"] = list(map(np.ascontiguousarray, self.reference_codes))
        if self.span:
            start, end = self.span
            times = {"start_seconds": self._seconds(start), "end_seconds": self._seconds(end)}
            body["span"] = {"start_frame": start, "end_frame": end} | times
        return body if self.error is None else body | {"error": self.error}


class OutcomeStore:
    """The latest outcomes by id, bounded in number and in memory."""

    def __init__(self, settings: ScriptSettings) -> None:
        self._settings = settings
        self._outcomes: OrderedDict[str, tuple[Outcome, int]] = OrderedDict()
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._outcomes)

    def put(self, speech_id: str, outcome: Outcome) -> None:
        """Keeps an outcome. The newest one always stays, whatever its size."""
        if replaced := self._outcomes.pop(speech_id, None):
            self._bytes -= replaced[1]
        size = _size(outcome)
        self._outcomes[speech_id] = outcome, size
        self._bytes += size
        while len(self) > 1 and (
            len(self) > self._settings.max_outcomes
            or self._bytes > self._settings.max_outcome_bytes
        ):
            _, (_, freed) = self._outcomes.popitem(last=False)
            self._bytes -= freed

    def get(self, speech_id: str) -> Outcome | None:
        """Looking an outcome up renews it, so a take that is being edited stays."""
        if speech_id not in self._outcomes:
            return None
        self._outcomes.move_to_end(speech_id)
        return self._outcomes[speech_id][0]

    def takes(self, speech_id: str, field: str) -> tuple[Clip, ...]:
        """A reply as earlier takes: its only chunk, or its first and its last."""
        return self.spoken(speech_id, field, TAKE_FORMS).takes

    def spoken(self, speech_id: str, field: str, advice: str) -> Outcome:
        """The outcome of a reply that was completed, and has speech."""
        outcome = self.completed(speech_id, field, advice)
        if not outcome.takes:
            raise RequestError(field, f"names a reply with no speech; {advice}")
        return outcome

    def completed(self, speech_id: str, field: str, advice: str) -> Outcome:
        outcome = self.get(speech_id)
        if outcome is None:
            problem = "is unknown to this server or has expired"
        elif outcome.status != "completed":
            problem = f"names a reply that did not complete ({outcome.status})"
        else:
            return outcome
        raise RequestError(field, f"{problem}; {advice}")


def _size(outcome: Outcome) -> int:
    """Bytes, roughly and on the high side."""
    codes = outcome.codes.nbytes + sum(take.codes.nbytes for take in outcome.takes)
    codes += sum(reference.nbytes for reference in outcome.reference_codes)
    text = sum(4 * len(chunk.text) for chunk in outcome.chunks)
    return codes + text + 200 * (4 + len(outcome.chunks) + len(outcome.guard))
