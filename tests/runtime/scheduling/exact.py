"""An engine in exact integers, which samples a wrong row unless every page and state is right.

Like the model, it has a recurrent state for each slot and a value for each row, kept in pages. A
row's value depends on the state and on the next row.
"""

from itertools import pairwise
from types import SimpleNamespace

import numpy as np

from sglang_drama3.engine.plan import Capacity

PRIME = 2**31 - 1
CONFIG = SimpleNamespace(
    codebooks=10, codebook_size=64, vocab_size=200, eos_token=99, semantic_start=100
)
EOS_ONE_IN = 40


def _mix(state, row):
    for value in row:
        state = (state * 48271 + int(value) + 1) % PRIME
    return state


def _sample(state, values, sampling):
    weighted = int((values * np.arange(1, len(values) + 1) % PRIME).sum())
    number = _mix(state, [weighted % PRIME, sampling.seed % PRIME, len(values)])
    if sampling.repetition_aware and number % EOS_ONE_IN == 0:
        return [CONFIG.eos_token] + [0] * CONFIG.codebooks
    codes = [_mix(number, [j, j]) % CONFIG.codebook_size for j in range(CONFIG.codebooks)]
    return [CONFIG.semantic_start + codes[0], *codes]


def expected(take):
    """The codes and finish reason of a take run alone. It never ends unless `repetition_aware`."""
    rows, state, values, frames = take.prompt.rows.tolist(), 0, [], []
    for row, following in pairwise(rows):
        state = _mix(state, row)
        values.append(_mix(state, following))
    row = rows[-1]
    while len(frames) < take.max_frames:
        state = _mix(state, row)
        row = _sample(state, np.array(values, np.int64), take.sampling)
        if row[0] == CONFIG.eos_token:
            return frames, "stop"
        values.append(_mix(state, row))
        frames.append(row[1:])
    return frames, "length"


class ExactEngine:
    """Also asserts the rules of `StepPlan`."""

    config = CONFIG

    def __init__(self, **sizes):
        defaults = {"max_running": 8, "kv_rows": 4096, "snapshots": 4, "context": 512}
        self.capacity = Capacity(**defaults | {"max_prompt_rows": 256, "max_prefills": 4} | sizes)
        self.plans = []
        self.uncollected = self.most_uncollected = 0
        self._values = np.full(self.capacity.kv_rows + 1, -1, np.int64)
        self._tables = np.zeros((self.capacity.max_running + 1, self.capacity.context), np.int64)
        self._slots, self._snapshots = {}, {}

    def launch(self, plan):
        self._check(plan)
        self.plans.append(plan)
        for slot, pages in plan.remaps:
            self._tables[slot, : len(pages)] = pages
        decodes = zip(plan.decode_slots, plan.decode_positions, plan.decode_pages, strict=True)
        # Prompts go first, so that one which writes a running take's page does harm at once.
        sampled = [self._prefill(prefill) for prefill in plan.prefills]
        rows = [self._decode(*decode) for decode in decodes] + [row for row in sampled if row]
        self.uncollected += 1
        self.most_uncollected = max(self.most_uncollected, self.uncollected)

        def collect():
            self.uncollected -= 1
            return np.array(rows, np.int32).reshape(-1, 1 + CONFIG.codebooks)

        return SimpleNamespace(rows=collect)

    def _check(self, plan):
        capacity, prefills = self.capacity, plan.prefills
        slots = [*plan.decode_slots, *(prefill.slot for prefill in prefills)]
        assert slots and len(set(slots)) == len(slots)
        assert all(1 <= slot <= capacity.max_running for slot in slots)
        assert len(prefills) <= capacity.max_prefills
        assert sum(prefill.end - prefill.start for prefill in prefills) <= capacity.max_prompt_rows
        written = [*plan.decode_pages, *(page for p in prefills for page in p.pages[p.start :])]
        assert len(set(written)) == len(written) and min(written) >= 1
        stored = [snapshot for prefill in prefills for _, snapshot in prefill.snapshots]
        assert len(set(stored)) == len(stored)
        assert not set(stored) & {prefill.restore for prefill in prefills}
        assert all(0 <= snapshot < capacity.snapshots for snapshot in stored)
        for prefill in prefills:
            assert prefill.start < prefill.end == len(prefill.pages) and len(prefill.snapshots) <= 2
            assert all(prefill.start < rows <= prefill.end for rows, _ in prefill.snapshots)

    def _prefill(self, prefill):
        slot, rows = prefill.slot, prefill.rows.tolist()
        if prefill.restore is not None:
            state = self._snapshots[prefill.restore]
        else:
            state = self._slots[slot][0] if prefill.start else 0
        self._tables[slot, : prefill.end] = prefill.pages
        stores = dict(prefill.snapshots)
        for position in range(prefill.start, min(prefill.end, len(rows) - 1)):
            state = _mix(state, rows[position])
            self._values[prefill.pages[position]] = _mix(state, rows[position + 1])
            if position + 1 in stores:
                self._snapshots[stores[position + 1]] = state
        self._slots[slot] = (state, rows[-1], prefill.sampling)
        return self._decode(slot, prefill.end - 1, prefill.pages[-1]) if prefill.is_last else None

    def _decode(self, slot, position, page):
        state, row, sampling = self._slots[slot]
        state = _mix(state, row)
        row = _sample(state, self._values[self._tables[slot, :position]], sampling)
        self._tables[slot, position] = page
        self._values[page] = _mix(state, row)
        self._slots[slot] = (state, row, sampling)
        return row
