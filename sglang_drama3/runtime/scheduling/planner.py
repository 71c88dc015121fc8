"""Turns the batch that SGLang chose into the engine's step plan."""

from collections.abc import Mapping

import numpy as np
from sglang.srt.managers.schedule_batch import ScheduleBatch

from sglang_drama3.engine.plan import Prefill, StepPlan, slowest_first
from sglang_drama3.runtime.kvcache.radix import SnapshotCache
from sglang_drama3.runtime.scheduling.take import Take


class Planner:
    """Prefixes enter the cache as they are planned: the engine runs plans in order, so any later
    plan finds their pages and snapshots written."""

    def __init__(self, cache: SnapshotCache, takes: Mapping[str, Take]) -> None:
        self._cache, self._takes = cache, takes
        self._page_table = cache.req_to_token_pool.req_to_token.numpy()

    def plan(self, batch: ScheduleBatch) -> tuple[StepPlan, list[Take]]:
        """Returns the plan, and the takes that it samples a row for, in the engine's order."""
        takes = [self._takes[req.rid] for req in batch.reqs]
        # In a mixed batch the prompts come first.
        prompts = (
            0 if batch.forward_mode.is_decode() else len(takes) - len(batch.decoding_reqs or ())
        )
        slots = batch.req_pool_indices_cpu.numpy()[prompts:].astype(np.int32)
        positions = batch.seq_lens_cpu.numpy()[prompts:].astype(np.int32) - 1
        order = slowest_first(positions.tolist())
        slots, positions = slots[order], positions[order]
        remaps = self._cache.take_remaps()  # before this plan's prefills add theirs
        prefills = self._prefills(takes[:prompts])
        active = [take for take, prefill in zip(takes, prefills, strict=False) if prefill.is_last]
        plan = StepPlan(slots, positions, self._page_table[slots, positions], prefills, remaps)
        return plan, [takes[prompts + index] for index in order] + active

    def _prefills(self, takes: list[Take]) -> tuple[Prefill, ...]:
        restores = [
            self._cache.restore(take.req)
            if take.req.prefix_len and take.req.extend_batch_idx == 1  # its first prefill
            else None
            for take in takes
        ]
        pinned = {snapshot for snapshot in restores if snapshot is not None}
        return tuple(
            self._prefill(take, restore, pinned)
            for take, restore in zip(takes, restores, strict=True)
        )

    def _prefill(self, take: Take, restore: int | None, pinned: set[int]) -> Prefill:
        req = take.req
        slot, start, end = req.kv.req_pool_idx, req.prefix_len, req.extend_end
        pages = self._page_table[slot, :end].copy()
        snapshots = []
        for point in () if self._cache.disable else take.request.prompt.cache_points:
            if not start < point <= end:
                continue
            snapshot = self._cache.store(req, point, pinned)
            if snapshot is not None:
                snapshots.append((point, snapshot))
                pinned.add(snapshot)
        return Prefill(
            slot, take.rows(), start, end, pages, take.request.sampling, restore, tuple(snapshots)
        )
