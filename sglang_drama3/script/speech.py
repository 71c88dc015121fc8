"""One speech request, and what it carries from chunk to chunk."""

import hashlib
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from sglang_drama3.prompt.builder import Clip
from sglang_drama3.prompt.text import speakers_of
from sglang_drama3.takes import Codes, Lane, Sampling

__all__ = ["Clip", "Scene", "Speech", "derive_seed", "first_and_latest", "new_seed"]

# Fish's default sampling, with its usual cutoff.
_NARROWEST_REDRAW = Sampling(temperature=0.7, top_p=0.7, top_k=30, epsilon_cutoff=0.001)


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
    """What has been spoken so far. Requests that share one, in turn, sound like one long text.

    Its values are replaced and never changed, so a shallow copy is a snapshot.
    """

    chunks: int = 0
    takes: tuple[Clip, ...] = ()  # the first chunk that gave audio, and the latest
    heard: Codes | None = None  # the last frames that went out, as many as the decoder recalls
    turns: Mapping[int, tuple[Clip, ...]] = field(default_factory=dict)  # `takes`, by speaker

    def remember(self, take: Clip) -> None:
        self.takes = first_and_latest(self.takes, take)
        own = {n: first_and_latest(self.turns.get(n, ()), take) for n in speakers_of(take.text)}
        self.turns = {**self.turns, **own}


def first_and_latest(takes: tuple[Clip, ...], take: Clip) -> tuple[Clip, ...]:
    return (*takes[:1], take)


def new_seed() -> int:
    """A seed for an unseeded request, small enough to survive any JSON parser."""
    return secrets.randbits(53)


def derive_seed(seed: int, chunk: int, redraw: int) -> int:
    """The seed of one try at a chunk. The very first uses the request's own."""
    if chunk == redraw == 0:
        return seed
    digest = hashlib.sha256(f"{seed % 2**64}/{chunk}/{redraw}".encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1


def take_sampling(sampling: Sampling, chunk: int, redraw: int) -> Sampling:
    """A redraw must differ from the take that failed, and greedy sampling ignores the seed."""
    if chunk or redraw:
        sampling = replace(sampling, seed=derive_seed(sampling.seed, chunk, redraw))
    if not redraw:
        return sampling
    return replace(
        sampling,
        temperature=max(sampling.temperature, _NARROWEST_REDRAW.temperature),
        top_p=max(sampling.top_p, _NARROWEST_REDRAW.top_p),
        top_k=sampling.top_k and max(sampling.top_k, _NARROWEST_REDRAW.top_k),
        epsilon_cutoff=min(sampling.epsilon_cutoff, _NARROWEST_REDRAW.epsilon_cutoff),
    )
