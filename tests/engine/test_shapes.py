"""Every step that the capacity allows has a graph."""

import numpy as np
import pytest

from drama3_kernels.batch import SEGMENT_ROWS
from sglang_drama3.engine.plan import Capacity, Prefill, StepPlan
from sglang_drama3.engine.pools import MAX_PREFILLS
from sglang_drama3.engine.shapes import Shape, exact_shape, graph_shapes, prefill_segments
from sglang_drama3.takes import Sampling


def random_prefill(rng, rows):
    start = int(rng.integers(100))
    end = start + rows
    # Snapshots just past a segment's end make the most segments.
    points = [start + 1, start + 2] if rng.random() < 0.5 else rng.integers(start, end, 2) + 1
    points = sorted({min(int(point), end) for point in points})[: rng.choice([0, 1, 2, 2])]
    whole = np.empty((end + (rng.random() < 0.2), 0), np.int32)
    snapshots = tuple((point, index) for index, point in enumerate(points))
    return Prefill(1, whole, start, end, whole, Sampling(), None, snapshots)


def up_to(rng, low, high):
    """Favours both limits."""
    return int(rng.choice([low, high, high, rng.integers(low, high + 1)]))


def random_plan(rng, capacity):
    count = up_to(
        rng, 0, min(capacity.max_prefills, capacity.max_running, capacity.max_prompt_rows)
    )
    decodes = np.zeros(up_to(rng, 0 if count else 1, capacity.max_running - count), np.int32)
    sizes = []
    if count:
        spare = up_to(rng, 0, capacity.max_prompt_rows - count)
        sizes = 1 + rng.multinomial(spare, rng.dirichlet(np.ones(count)))
    return StepPlan(decodes, decodes, decodes, tuple(random_prefill(rng, int(n)) for n in sizes))


@pytest.mark.parametrize("max_running", [1, 2, 3, 17, 64, 200, 256, 700])
@pytest.mark.parametrize("max_prompt_rows", [1, 20, 64, 500, 1024, 4096])
def test_the_first_shape_that_holds_a_plan_is_of_its_kind(max_running, max_prompt_rows):
    rng = np.random.default_rng([max_running, max_prompt_rows])
    capacity = Capacity(max_running, 0, 0, 0, max_prompt_rows, MAX_PREFILLS)
    shapes = graph_shapes(capacity, rng.choice([None, 1, 8, 1000]))
    assert len(set(shapes)) == len(shapes)
    assert all(shape.outputs <= min(shape.rows, max_running) for shape in shapes)
    for _ in range(40):
        plan = random_plan(rng, capacity)
        needed = exact_shape(plan)
        shape = next((each for each in shapes if each.holds(needed)), None)
        assert shape is not None, needed
        assert bool(shape.prefills) == bool(plan.prefills)
        assert shape.rows > 1 or not plan.prefills  # the one-row kernels only decode


def test_a_decode_step_is_padded_to_less_than_twice_its_rows():
    shapes = graph_shapes(Capacity(256, 0, 0, 0, 1024, MAX_PREFILLS))
    for rows in range(1, 257):
        assert next(each for each in shapes if each.holds(Shape(rows, rows))).rows < 2 * rows


def test_batches_above_the_graph_limit_share_the_largest_graph():
    shapes = graph_shapes(Capacity(100, 0, 0, 0, 64, MAX_PREFILLS), max_graph_batch=8)
    assert [shape.rows for shape in shapes if not shape.prefills] == [1, 2, 4, 8, 100]


def test_segments_tile_a_prefill_and_end_at_its_snapshots():
    rng = np.random.default_rng(0)
    for _ in range(300):
        prefill = random_prefill(rng, int(rng.integers(1, 300)))
        starts, ends = zip(*prefill_segments(prefill), strict=True)
        assert (prefill.start, *ends) == (*starts, prefill.end)
        stops = {prefill.end, *(rows for rows, _ in prefill.snapshots)}
        assert stops <= set(ends)
        for start, end in zip(starts, ends, strict=True):
            assert end - start == SEGMENT_ROWS or (0 < end - start < SEGMENT_ROWS and end in stops)
