"""When a take's frames go to the vocoder: soon at first, then as seldom as the listener allows."""

import math

from pydantic import BaseModel, ConfigDict, Field

# SGLang-Omni sends up to 16 KiB inline between processes, and has no way for more on a CPU.
MAX_PACKET_FRAMES = 128


class PacketPolicy(BaseModel):
    """`tts_engine.factory.chunks`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    # The first packet has `first_frames`, and one more for every `streams_per_frame` streams,
    # but no more than cover `margin_ms` and the steps that make the second. A single frame goes
    # alone only if it covers half that margin and a step.
    first_frames: int = Field(default=1, ge=1)
    streams_per_frame: int = Field(default=20, ge=1)
    # No packet waits for more than `max_frames`. A later one leaves with under `min_frames` only
    # if it is the last, or the first was as small.
    min_frames: int = Field(default=2, ge=1)
    max_frames: int = Field(default=32, ge=1, le=MAX_PACKET_FRAMES)
    # A later packet leaves before the listener has played `spend` of the audio in hand, and at
    # least `margin_ms` before it would run dry. That absorbs jitter on the way, and the 25 to
    # 40 ms of audio that a resampler holds back.
    spend: float = Field(default=0.5, gt=0, le=1)
    margin_ms: float = Field(default=80.0, ge=0)
    # A codec call has a fixed cost. So when one is made anyway, it also takes the packets that
    # have come `join_share` of the way to leaving.
    join_share: float = Field(default=0.5, gt=0, le=1)


class Pacer:
    """One take's view of its listener, who starts playing when the first packet leaves."""

    __slots__ = ("_frame_s", "_join_from", "_least", "_policy", "_send_by", "_started", "dry_at")

    def __init__(self, policy: PacketPolicy, frame_s: float, listening: bool) -> None:
        self._policy, self._frame_s = policy, frame_s
        self._started, self._least = not listening, policy.min_frames
        self._join_from = self._send_by = math.inf
        self.dry_at = -math.inf if listening else math.inf  # when the audio sent so far runs out

    def follow(self, ahead_s: float, now: float) -> None:
        """The listener is playing already, and has this much left."""
        self.dry_at = now + ahead_s
        self.sent(0, now)

    def is_due(self, frames: int, streams: int, now: float, step_s: float = 0.0) -> bool:
        """Whether to send `frames` now, given that the next chance comes after `step_s`."""
        policy = self._policy
        if frames >= policy.max_frames:
            return True
        if self._started:
            return now + step_s >= self._send_by and frames >= self._least
        margin_s = policy.margin_ms / 1000
        if frames == 1 and self._frame_s < margin_s / 2 + step_s:
            return False
        needed_s = margin_s + policy.min_frames * step_s
        return frames >= policy.first_frames and (
            frames >= policy.first_frames + streams // policy.streams_per_frame
            or frames * self._frame_s >= needed_s
        )

    def may_join(self, frames: int, now: float) -> bool:
        """Whether to send `frames` early, beside another take's packet."""
        policy = self._policy
        if not self._started or frames < policy.min_frames:
            return False
        return now >= self._join_from or frames >= policy.join_share * policy.max_frames

    def sent(self, frames: int, now: float) -> None:
        if frames and not self._started:
            self._least = min(self._least, frames)
        self._started = True
        self.dry_at = max(self.dry_at, now) + frames * self._frame_s
        policy, in_hand = self._policy, self.dry_at - now
        wait = min(in_hand * policy.spend, in_hand - policy.margin_ms / 1000)
        self._join_from, self._send_by = now + wait * policy.join_share, now + wait
