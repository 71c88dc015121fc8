"""Which waiting prompts join the next step.

A step with prompt rows reads nearly every expert, however few the rows, and all running streams
pay for it. So under load, prompts wait a short, bounded time and share one such step.
"""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, Field


class Candidate(NamedTuple):
    rows: int  # that the radix cache does not hold
    new_prefix: Hashable | None = None  # names the shared prefix that this prompt would cache


class Group(NamedTuple):
    chosen: list[int]  # indices of candidates
    twins: list[int]  # passed over, since a chosen one is about to cache their prefix
    full: bool  # waiting could not make the group larger


class AdmissionPolicy(BaseModel):
    """`tts_engine.factory.admission`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    # With at least `hold_from_streams` running, a prompt waits up to `hold_ms_per_stream` for
    # each of them, and never over `max_hold_ms`.
    hold_from_streams: int = Field(default=12, ge=1)
    hold_ms_per_stream: float = Field(default=0.5, ge=0)
    max_hold_ms: float = Field(default=60.0, ge=0)
    # A group leaves at once when it fills this share of a step's prompt rows.
    full_share: float = Field(default=0.85, gt=0, le=1)
    # A prompt that shares at least this many uncached rows with one in the group takes the next
    # group, and finds them cached.
    twin_rows: int = Field(default=64, ge=1)
    # Prompts may join the next step until it must be launched: when this share of the running
    # step has passed, and at least `launch_lead_ms` before its end. A share of 0 launches it as
    # soon as the running one starts.
    launch_share: float = Field(default=0.7, ge=0, le=1)
    launch_lead_ms: float = Field(default=3.0, ge=0)

    def hold_s(self, running: int) -> float:
        if running < self.hold_from_streams:
            return 0.0
        return min(running * self.hold_ms_per_stream, self.max_hold_ms) / 1000

    def group(self, candidates: Iterable[Candidate], places: int, row_budget: int) -> Group:
        """Takes candidates in order, up to `places` of them and `row_budget` rows.

        A prompt that does not fit is left whole for the next group, since its remainder would
        cost a step of its own. One that is too long for any step starts here.
        """
        chosen: list[int] = []
        twins: list[int] = []
        prefixes = set()
        rows = 0
        for index, candidate in enumerate(candidates):
            if candidate.new_prefix is not None and candidate.new_prefix in prefixes:
                twins.append(index)
                continue
            if chosen and rows + candidate.rows > row_budget >= candidate.rows:
                return Group(chosen, twins, True)
            chosen.append(index)
            prefixes.add(candidate.new_prefix)
            rows += candidate.rows
            if len(chosen) >= places or rows >= row_budget:
                return Group(chosen, twins, True)
        return Group(chosen, twins, rows >= self.full_share * row_budget)


def row_limit(context: int, kv_rows: int) -> int:
    """The most that a take may hold. SGLang admits one only if two pages are left beside it."""
    return min(context, kv_rows - 2)
