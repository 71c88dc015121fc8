"""Who waits and who gives way: live speech goes before bulk, by when its listener runs dry."""

from bisect import insort
from collections.abc import Iterable
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from sglang_drama3.takes import Lane

if TYPE_CHECKING:
    from sglang_drama3.runtime.scheduling.take import Take

# Shares of `ahead_s`. A waiting stream is due when its listener has the first left, and may then
# have the slot of one with the second.
_DUE_SHARE, _SPARE_SHARE = 0.25, 0.5
# Of the streams beyond its slots that the device could keep playing, the share that it takes on.
_OVERBOOKING = 0.5


class LanePolicy(BaseModel):
    """`tts_engine.factory.lanes`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    # A live stream whose listener has this much audio in hand may yield its slot to a new one.
    ahead_s: float = Field(default=4.0, gt=0)
    # Bulk never yields this share of the slots. While it has less, a bulk take that has waited
    # `bulk_wait_s` gets the next free slot, and keeps it.
    bulk_share: float = Field(default=0.125, ge=0, le=1)
    bulk_wait_s: float = Field(default=1.0, ge=0)


class Lineup(NamedTuple):
    takes: Iterable["Take"]  # that wait, the most urgent first
    victims: list["Take"]  # running takes that may yield to them, the first choice first
    due: bool = False  # the first continues a stream that is about to run dry


class Lanes:
    """The takes that wait for a slot."""

    def __init__(self, policy: LanePolicy, slots: int, frame_s: float) -> None:
        self._policy, self._slots, self._frame_s = policy, slots, frame_s
        self._bulk_slots = int(slots * policy.bulk_share)
        self._streams: list[Take] = []  # live, and continuing what someone hears
        self._new: list[Take] = []  # live
        self._bulk: list[Take] = []

    def __bool__(self) -> bool:
        return bool(self._new or self._bulk or self._streams)

    def waiting(self) -> dict[Lane, int]:
        return {"live": len(self._streams) + len(self._new), "bulk": len(self._bulk)}

    def add(self, take: "Take") -> None:
        if not take.live:  # requests under way are finished first
            insort(self._bulk, take, key=lambda each: (not each.continues, each.arrived_at))
        else:
            (self._streams if take.continues else self._new).append(take)

    def remove(self, take: "Take") -> None:
        if not take.live:
            self._bulk.remove(take)
        else:
            (self._streams if take in self._streams else self._new).remove(take)

    def lineup(
        self, running: list["Take"], free: int, most: int, now: float, step_s: float
    ) -> Lineup:
        """The order for a step that has `free` slots, and can start `most` takes."""
        if not (self._streams or self._new):
            return Lineup(self._bulk, [])
        ahead_s = self._policy.ahead_s
        self._streams.sort(key=lambda take: take.needed_at)
        due = [take for take in self._streams if take.needed_at <= now + ahead_s * _DUE_SHARE]
        starved = self._starved(running, free - len(due), now)
        pressing = [*due, *starved, *self._new[:most]]
        if len(due) > free:
            victims = self._victims(running, now + ahead_s * _SPARE_SHARE)
            return Lineup(due, victims[: len(due) - free], True)
        if len(pressing) > free:
            spare = self._slots * _OVERBOOKING * (self._frame_s / max(step_s, 1e-6) - 1)
            victims = self._victims(running, now + ahead_s, int(spare) - len(self._streams))
            return Lineup(pressing, victims[: len(pressing) - free], bool(due))
        rest = chain(self._new[most:], self._streams[len(due) :], self._bulk[len(starved) :])
        return Lineup(chain(pressing, rest), [], bool(due))

    def spare_bulk(self, running: list["Take"]) -> list["Take"]:
        """The bulk takes that may yield, first those with the least to read again."""
        bulk = [take for take in running if not take.live]
        spare = len(bulk) - self._bulk_slots
        if spare <= 0:
            return []
        movable = (take for take in bulk if not take.keeps_slot)
        return sorted(movable, key=lambda take: take.own_rows)[:spare]

    def _victims(
        self, running: list["Take"], plays_until: float, streams: int | None = None
    ) -> list["Take"]:
        """Bulk, then at most so many streams whose audio lasts until then, the longest first."""
        ahead = [take for take in running if take.live and take.needed_at >= plays_until]
        ahead.sort(key=lambda take: -take.needed_at)
        return self.spare_bulk(running) + (ahead if streams is None else ahead[: max(0, streams)])

    def _starved(self, running: list["Take"], free: int, now: float) -> list["Take"]:
        """The bulk takes that go ahead of all live ones but those that are due."""
        if free < 1 or not self._bulk:
            return []
        owed = max(1, self._bulk_slots) - sum(not take.live for take in running)
        first = self._bulk[: max(0, min(owed, free))]
        if not any(now - take.arrived_at >= self._policy.bulk_wait_s for take in first):
            return []
        for take in first:
            take.keeps_slot = True
        return first
