"""The steps that the operations are tested on, and tools to look into one."""

from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch

from drama3_kernels.batch import SLOT_PAGES
from drama3_kernels.operands import DeltaNetState
from sglang_drama3.engine.plan import Capacity
from sglang_drama3.engine.pools import Pools
from sglang_drama3.engine.shapes import Shape
from sglang_drama3.engine.uploads import Uploader
from sglang_drama3.probes.dummy_step import DummyStep
from sglang_drama3.probes.spy import watched
from tests.kernels.real_shapes import CAPACITY, abridged_model


class Step(NamedTuple):
    shape: Shape
    decodes: tuple = ()  # the position of each decode row
    prompts: tuple = ()  # (start, rows) of each prefill
    snapshots: tuple = ()  # where the first prefill keeps two states, if it does


def _positions(count):
    return tuple(1 + 97 * i % 400 for i in range(count))


LAST = CAPACITY.context - 1
REAL_STEPS = {
    "one row": Step(Shape(1, 1), (70,)),
    "one early row": Step(Shape(1, 1), (1,)),
    "one late row": Step(Shape(1, 1), (LAST,)),
    "3 of 4 rows": Step(Shape(4, 4), (1, 64, 513)),
    "late rows among early ones": Step(Shape(16, 16), (2, LAST, 31, 32, 33, 4096, 5, 9001, 63)),
    "49 of 64 rows": Step(Shape(64, 64), _positions(49)),
    "256 rows": Step(Shape(256, 256), _positions(256)),
    "one prompt row": Step(Shape(64, 16, 2, 5), (), ((0, 1),)),
    "short prompts": Step(Shape(64, 16, 2, 5), (9, 130), ((5, 2), (40, 1))),
    "two snapshots": Step(Shape(256, 16, 8, 14), (77,), ((3, 150), (17, 64)), (4, 132)),
    "a late prompt": Step(Shape(256, 16, 8, 14), (16, 300), ((0, 63), (8000, 129))),
    "the largest step": Step(
        Shape(1280, 256, 16, 68),
        _positions(200),
        ((0, 700), (700, 65), *((7 * i, 1 + 2 * i) for i in range(14))),
    ),
}
SMALL_STEPS = {
    "one row": Step(Shape(1, 1), (70,)),
    "2 of 4 rows": Step(Shape(4, 4), (1, 608)),
    "short prompts": Step(Shape(6, 5, 4, 5), (9,), ((5, 2), (40, 1), (0, 1))),
    "two snapshots": Step(Shape(68, 1, 1, 4), (), ((3, 67),), (4, 69)),
}


def dummy_step(weights, step, state_dtype=None):
    model, _ = abridged_model(weights, state_dtype, Capacity(1, 1, 0, 1, 1, 1))
    dummy = DummyStep(model, step.decodes, step.prompts, step.shape)
    if step.snapshots:
        # A dummy has two snapshots a prefill, and its first prefill restores neither.
        first, *rest = dummy.plan.prefills
        first = replace(first, snapshots=tuple(zip(step.snapshots, (0, 1), strict=True)))
        dummy.plan = replace(dummy.plan, prefills=(first, *rest))
        table = dummy.batch.slot_table
        pools = Pools(Capacity(len(table) - 1, 0, 0, 0, 0, 0), dummy.model.memories, table)
        dummy.batch = Uploader(pools, weights.embeddings).batch(dummy.plan, step.shape)
    return dummy


def watch(dummy, after):
    ops = watched(dummy.model.ops, lambda name, _, result: after(name, result))
    dummy.model = replace(dummy.model, ops=ops)


def pools_and_uses(dummy):
    """Each pool tensor, with masks of the entries that the step reads and that it writes."""
    batch, pages, states = dummy.batch, ([], []), ([], [])
    for span in batch.spans:
        slot, start = batch.slots[span.first], batch.positions[span.first]
        pages[0].extend(batch.slot_table[slot, SLOT_PAGES : SLOT_PAGES + start].tolist())
        pages[1].extend(batch.pages[span.first : span.first + span.rows].tolist())
        states[0].extend([span.source] if span.source >= 0 else [])
        states[1].extend(target for _, target in span.targets)
    # Only decoding defers updates, and a snapshot has none.
    deferred = [[s for s in slots.tolist() if s] for slots in (batch.decode_slots, batch.slots)]
    for memory in dummy.model.memories:
        uses = [(memory, pages)]
        if isinstance(memory, DeltaNetState):
            uses = zip(memory, (states, states, deferred, deferred), strict=True)
        for tensor, entries_used in uses:
            masks = tensor.new_zeros(2, len(tensor), dtype=torch.bool)
            for mask, entries in zip(masks, entries_used, strict=True):
                mask[entries] = True
            yield tensor, *masks


def everything_written(dummy):
    pools = [tensor[written] for tensor, _, written in pools_and_uses(dummy)]
    return [dummy.batch.sampled, dummy.batch.slot_table, *pools]


def assert_all_equal(got, expected):
    for index, (mine, theirs) in enumerate(zip(got, expected, strict=True)):
        assert torch.equal(mine, theirs), f"tensor {index} of shape {list(mine.shape)} differs"


@contextmanager
def fresh_buffers_hold_nan():
    """Deterministic mode fills whatever `empty` returns with NaN, or the largest integer."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
