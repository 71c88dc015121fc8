"""What the front end asks of the pipeline: one take, one clip to encode or codes to decode.

A *row* is `[token, c0, ..., c9]`; a *frame* is an audio row's ten codes; a *take* is one run of
the model from a prompt to end-of-speech or a frame cap.
"""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from sglang_drama3.clips.recording import Recording

Rows: TypeAlias = NDArray[np.int32]  # [rows, 1 + codebooks]
Codes: TypeAlias = NDArray[np.int32]  # [codebooks, frames]
FinishReason: TypeAlias = Literal["stop", "length"]
# Someone is listening to a live take as it is made. A bulk take gives way to those.
Lane: TypeAlias = Literal["live", "bulk"]


@dataclass(frozen=True, slots=True)
class Sampling:
    """How codes are sampled. Each sample depends on (seed, position, codebook) and its logits."""

    seed: int = 0  # any integer; its low 64 bits count
    temperature: float = 1.0
    top_p: float = 0.9
    top_k: int = 0  # 0: no cap on the token; codes 1-9 never take more than 30
    repetition_aware: bool = True
    # The caller chose the seed, and so wants the same take again more than the earliest audio.
    seeded: bool = False
    # Above 0, Fish's reference sampling, in which no token less likely than this is sampled.
    epsilon_cutoff: float = 0.0


@dataclass(frozen=True, slots=True)
class Prompt:
    """Prompt rows, and the prefixes of them that later prompts are likely to share."""

    rows: Rows
    # Ascending row counts n < len(rows), where rows 0..n (one more than n) are shared.
    cache_points: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class TakeRequest:
    prompt: Prompt
    sampling: Sampling
    max_frames: int
    # False when nobody listens yet, which lets the vocoder use large packets from the start.
    stream: bool = True
    # Frames that the listener heard just before. The vocoder decodes them first and drops their
    # samples, so that the take's audio joins them without a seam.
    lead_in: Codes | None = None
    lane: Lane = "live"
    # The audio that the listener has yet to play before this take's first frame.
    ahead_s: float = 0.0


@dataclass(frozen=True, slots=True)
class AudioPacket:
    """Whole frames, with the codes that made them."""

    codes: Codes
    samples: NDArray[np.int16]  # [frames * samples_per_frame], mono


AudioChunk = AudioPacket  # its name in 0.1


@dataclass(frozen=True, slots=True)
class TakeEnd:
    finish_reason: FinishReason
    cached_rows: int
    engine_time_s: float


class Backend(Protocol):
    """The pipeline as the front end sees it. Failures raise the types in `errors`."""

    def generate(self, take: TakeRequest) -> AsyncGenerator[AudioPacket | TakeEnd, None]:
        """Yields packets (maybe none), then one `TakeEnd`. Closing it aborts the take."""
        ...

    async def encode(self, samples: NDArray[np.float32]) -> Codes:
        """Turns mono samples in -1..1, at the codec's rate, into codes."""
        ...

    async def decode(
        self, codes: Codes, lead_in: Codes | None = None, lane: Lane = "bulk"
    ) -> NDArray[np.int16]:
        """The samples of these frames, as they sound after `lead_in`."""
        ...

    async def stats(self) -> dict[str, float]:
        """Gauges and counters of the engine and the vocoder, by name.

        Labels follow a name, as in `yields_total,lane=bulk`.
        """
        ...


@runtime_checkable
class Resamples(Protocol):
    """A backend that also takes clips at their own rate. Others get them resampled."""

    async def encode_recording(self, recording: Recording) -> Codes: ...
