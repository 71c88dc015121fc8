"""Three takes as step plans, with a prompt in prefills and a shared prefix."""

from dataclasses import replace

import numpy as np

from sglang_drama3.engine.plan import EngineOptions, Prefill, StepPlan
from sglang_drama3.probes.dummy_step import random_rows
from sglang_drama3.takes import Sampling

OPTIONS = EngineOptions(
    max_running=4, max_prompt_rows=60, context=128, kv_rows=512, snapshots=2, reserved_bytes=0
)
SHARED = 23  # rows that the second take has from the first one's snapshot


def scene(embeddings):
    """Returns each take's prompt and settings by slot, and the plans."""
    rng = np.random.default_rng(0)
    first, third = (random_rows(rng, rows, embeddings, 0.6) for rows in (70, 5))
    # The tower reads one row ahead, so one row more than is cached must agree.
    second = np.concatenate([first[: SHARED + 1], random_rows(rng, 9, embeddings, 0.6)])
    takes = {
        3: (first, Sampling(1)),
        1: (second, Sampling(2, 0.7)),
        4: (third, Sampling(3, top_k=5)),
    }
    free = rng.permutation(OPTIONS.kv_rows).astype(np.int32) + 1
    pages = dict(zip(takes, free.reshape(4, -1), strict=False))
    pages[1][:SHARED] = pages[3][:SHARED]
    positions = {}

    def prefill(slot, start, end, **more):
        rows, sampling = takes[slot]
        return Prefill(slot, rows, start, end, pages[slot][:end].copy(), sampling, **more)

    def plan(slots=(), *prefills):
        at = np.array([positions[slot] for slot in slots], np.int32)
        written = np.array([pages[slot][positions[slot]] for slot in slots], np.int32)
        positions.update({slot: positions[slot] + 1 for slot in slots})
        positions.update({each.slot: each.end for each in prefills})
        return StepPlan(np.array(slots, np.int32), at, written, prefills)

    return takes, [
        plan((), prefill(3, 0, 50, snapshots=((7, 0), (SHARED, 1)))),
        plan((), prefill(3, 50, 69), prefill(4, 0, 5)),
        plan((4,), prefill(3, 69, 70)),
        plan((3, 4), prefill(1, SHARED, len(second), restore=1)),
        plan((1, 3, 4)),
        plan((4, 1)),
        plan((3,)),
        plan((4, 3, 1)),
    ]


def with_a_reused_slot(plans):
    """The scene, then a new take in a slot that the step before still ran."""
    new = replace(plans[1].prefills[1], slot=3, sampling=Sampling(9, 2.0))
    return [*plans, StepPlan(prefills=(new,))]


def rows_by_slot(plans, results):
    rows = {}
    for plan, sampled in zip(plans, results, strict=True):
        slots = [
            *plan.decode_slots,
            *(prefill.slot for prefill in plan.prefills if prefill.is_last),
        ]
        for slot, row in zip(slots, sampled, strict=True):
            rows.setdefault(int(slot), []).append(row.tolist())
    return rows
