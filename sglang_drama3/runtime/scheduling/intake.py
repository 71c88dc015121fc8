"""Applies the lanes and the admission policy to what the pools and the radix cache hold now."""

from collections.abc import Collection
from itertools import islice, tee

from sglang.srt.managers.schedule_batch import Req

from sglang_drama3.engine.plan import Capacity
from sglang_drama3.runtime.kvcache.radix import SnapshotCache
from sglang_drama3.runtime.scheduling.admission import AdmissionPolicy, Candidate
from sglang_drama3.runtime.scheduling.lanes import Lanes
from sglang_drama3.runtime.scheduling.take import Take


class Intake:
    """`chunked` is the prompt that is being read over several steps, if there is one."""

    def __init__(
        self, admission: AdmissionPolicy, lanes: Lanes, cache: SnapshotCache, capacity: Capacity
    ) -> None:
        self._admission, self._lanes = admission, lanes
        self._cache, self._capacity = cache, capacity

    def prompt_rows(self, takes: Collection[Take], chunked: Req | None) -> int:
        """The most that the next step may read. A lone seeded take stops at each cache point.

        On a GPU a step's size decides its rounding. This way a miss ends with the same steps as a
        hit, and samples the same take.
        """
        most = self._capacity.max_prompt_rows
        if len(takes) != 1 or self._cache.disable:
            return most
        (take,) = takes
        if not take.request.sampling.seeded:
            return most
        req, points = take.req, take.request.prompt.cache_points
        start = self._cache.cached_rows(req) if chunked is None else req.prefix_len
        return min([most, *(point - start for point in points if point > start)])

    def next_group(
        self, running: list[Take], chunked: Req | None, now: float, step_s: float
    ) -> tuple[list[Take], list[Take]]:
        """The takes that start in this step, and those that must yield their slots for it."""
        free = self._cache.req_to_token_pool.available_size()
        most = self._capacity.max_prefills - bool(chunked)
        rows = self._capacity.max_prompt_rows - (rows_left(chunked) if chunked else 0)
        if not self._lanes or most < 1 or rows < 1:
            return [], []
        lineup = self._lanes.lineup(running, free, most, now, step_s)
        places = min(free + len(lineup.victims), most)
        if places < 1:
            return [], []
        asked, waiting = tee(lineup.takes)
        group = self._admission.group(map(self._candidate, asked), places, rows)
        seen = list(islice(waiting, 1 + max(group.chosen + group.twins)))
        takes = [seen[index] for index in group.chosen]
        if not (chunked or lineup.due or group.full or self._held_enough(takes, running, now)):
            return [], []
        for index in group.twins:  # or they would force a step of their own at once
            seen[index].held_since = now
        return takes, lineup.victims[: max(0, len(takes) - free)]

    def _held_enough(self, group: list[Take], running: list[Take], now: float) -> bool:
        """A live take waits only for the sake of other live ones."""
        live = sum(take.live for take in running)
        holds = self._admission.hold_s(len(running)), self._admission.hold_s(live)
        return any(now - take.held_since >= holds[take.live] for take in group)

    def _candidate(self, take: Take) -> Candidate:
        req = take.req
        cached = self._cache.cached_rows(req)
        points = () if self._cache.disable else take.request.prompt.cache_points
        point = next((n for n in points if n - cached >= self._admission.twin_rows), None)
        prefix = None if point is None else req.origin_input_ids[:point].tobytes()
        return Candidate(req.seqlen - cached, prefix)


def rows_left(req: Req) -> int:
    return req.seqlen - req.prefix_len
