"""The table sizes that steps are padded to. Each has one CUDA graph."""

from typing import NamedTuple

from drama3_kernels.batch import SEGMENT_ROWS
from sglang_drama3.engine.plan import Capacity, Prefill, StepPlan

_DECODE_ROWS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128)
_PROMPT_STEP_OUTPUTS = (16, 64, 128)
_SPANS_A_PREFILL = 3  # two snapshots cut a prefill in three


class Shape(NamedTuple):
    rows: int
    outputs: int
    prefills: int = 0
    segments: int = 0

    def holds(self, other: "Shape") -> bool:
        return all(mine >= theirs for mine, theirs in zip(self, other, strict=True))


def prefill_segments(prefill: Prefill) -> list[tuple[int, int]]:
    """(start, end) of each segment. A segment ends wherever a snapshot is taken."""
    segments, start = [], prefill.start
    for end in sorted({prefill.end, *(rows for rows, _ in prefill.snapshots)}):
        segments += [(at, min(at + SEGMENT_ROWS, end)) for at in range(start, end, SEGMENT_ROWS)]
        start = end
    return segments


def exact_shape(plan: StepPlan) -> Shape:
    decodes, prefills = len(plan.decode_slots), plan.prefills
    if not prefills:
        return Shape(decodes, decodes)
    return Shape(
        # The one-row kernels only decode.
        rows=max(2, decodes + sum(prefill.end - prefill.start for prefill in prefills)),
        outputs=max(1, decodes + sum(prefill.is_last for prefill in prefills)),
        prefills=len(prefills),
        segments=sum(len(prefill_segments(prefill)) for prefill in prefills),
    )


def graph_shapes(capacity: Capacity, max_graph_batch: int | None = None) -> list[Shape]:
    """In order of cost within each kind, so that the first that holds a step is the best."""
    most = capacity.max_running
    limit = min(most - 1, max_graph_batch or most)
    sizes = [n for n in (*_DECODE_ROWS, *range(192, most, 64)) if n <= limit]
    shapes = [Shape(rows, rows) for rows in (*sizes, most)]

    largest = -(-(capacity.max_prompt_rows + most) // SEGMENT_ROWS) * SEGMENT_ROWS
    for rows in (32, *range(64, min(512, largest), 64), *range(512, largest, 128)):
        prefills = min(capacity.max_prefills, rows // 32)
        outputs = {min(n, rows, most) for n in (*_PROMPT_STEP_OUTPUTS, most)}
        shapes += [
            Shape(rows, n, prefills, rows // SEGMENT_ROWS + prefills + 2) for n in sorted(outputs)
        ]
    segments = largest // SEGMENT_ROWS + _SPANS_A_PREFILL * capacity.max_prefills
    return [*shapes, Shape(largest, most, capacity.max_prefills, segments)]
