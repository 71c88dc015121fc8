"""One speech request, and what it carries from chunk to chunk."""

import hashlib
import secrets
from dataclasses import dataclass, field

from sglang_drama3.prompt.builder import Clip
from sglang_drama3.takes import Codes, Lane, Sampling

__all__ = ["Clip", "Scene", "Speech", "derive_seed", "first_and_latest", "new_seed"]


@dataclass(frozen=True, slots=True)
class Speech:
    """A request whose text is clean and whose audio is already codes."""

    text: str
    references: tuple[Clip, ...] = ()
    previous_takes: tuple[Clip, ...] = ()
    sampling: Sampling = field(default_factory=Sampling)
    max_new_tokens: int | None = None  # frames a chunk; None takes the server's setting
    stream: bool = True
    split_text: bool = True
    silence_guard: bool = True
    lane: Lane = "live"
    parallel_chunks: int = 1
    split_turns: bool = False
    markdown: bool = False
    language: str | None = None  # a two-letter code
    duration_frames: int | None = None  # of the whole text; wins over the next
    duration_seconds: float | None = None
    instructions: str | None = None
    voice_description: str | None = None


@dataclass(slots=True)
class Scene:
    """What has been spoken so far. Requests that share one, in turn, sound like one long text."""

    chunks: int = 0
    takes: tuple[Clip, ...] = ()  # the first chunk that gave audio, and the latest
    heard: Codes | None = None  # the last frames that went out, as many as the decoder recalls


def first_and_latest(takes: tuple[Clip, ...], take: Clip) -> tuple[Clip, ...]:
    return (*takes[:1], take)


def new_seed() -> int:
    """A seed for an unseeded request, small enough to survive any JSON parser."""
    return secrets.randbits(53)


def derive_seed(seed: int, chunk: int, redraw: int) -> int:
    """The seed of one draw of one chunk. The very first uses the request's own."""
    if chunk == redraw == 0:
        return seed
    digest = hashlib.sha256(f"{seed % 2**64}/{chunk}/{redraw}".encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1
