"""An engine in exact integers, which draws a wrong row unless every page and state is right.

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


def _draw(state, values, sampling):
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
        row = _draw(state, np.array(values, np.int64), take.sampling)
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
        self.capacity = Capacity(**defaults | {"max_prompt_rows": 256, "max_pieces": 4} | sizes)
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
        drawn = [self._prefill(piece) for piece in plan.pieces]
        rows = [self._decode(*decode) for decode in decodes] + [row for row in drawn if row]
        self.uncollected += 1
        self.most_uncollected = max(self.most_uncollected, self.uncollected)

        def collect():
            self.uncollected -= 1
            return np.array(rows, np.int32).reshape(-1, 1 + CONFIG.codebooks)

        return SimpleNamespace(rows=collect)

    def _check(self, plan):
        capacity, pieces = self.capacity, plan.pieces
        slots = [*plan.decode_slots, *(piece.slot for piece in pieces)]
        assert slots and len(set(slots)) == len(slots)
        assert all(1 <= slot <= capacity.max_running for slot in slots)
        assert len(pieces) <= capacity.max_pieces
        assert sum(piece.end - piece.start for piece in pieces) <= capacity.max_prompt_rows
        written = [*plan.decode_pages, *(page for p in pieces for page in p.pages[p.start :])]
        assert len(set(written)) == len(written) and min(written) >= 1
        stored = [snapshot for piece in pieces for _, snapshot in piece.snapshots]
        assert len(set(stored)) == len(stored)
        assert not set(stored) & {piece.restore for piece in pieces}
        assert all(0 <= snapshot < capacity.snapshots for snapshot in stored)
        for piece in pieces:
            assert piece.start < piece.end == len(piece.pages) and len(piece.snapshots) <= 2
            assert all(piece.start < rows <= piece.end for rows, _ in piece.snapshots)

    def _prefill(self, piece):
        slot, rows = piece.slot, piece.rows.tolist()
        if piece.restore is not None:
            state = self._snapshots[piece.restore]
        else:
            state = self._slots[slot][0] if piece.start else 0
        self._tables[slot, : piece.end] = piece.pages
        stores = dict(piece.snapshots)
        for position in range(piece.start, min(piece.end, len(rows) - 1)):
            state = _mix(state, rows[position])
            self._values[piece.pages[position]] = _mix(state, rows[position + 1])
            if position + 1 in stores:
                self._snapshots[stores[position + 1]] = state
        self._slots[slot] = (state, rows[-1], piece.sampling)
        return self._decode(slot, piece.end - 1, piece.pages[-1]) if piece.draws else None

    def _decode(self, slot, position, page):
        state, row, sampling = self._slots[slot]
        state = _mix(state, row)
        row = _draw(state, self._values[self._tables[slot, :position]], sampling)
        self._tables[slot, position] = page
        self._values[page] = _mix(state, row)
        self._slots[slot] = (state, row, sampling)
        return row
