"""The int32 tables that describe one step. A graph replays with new values in the same tables."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

SEGMENT_ROWS = 64  # prompt rows are cut into segments of at most this many
WINDOW = 16  # tokens that repetition-aware sampling looks back on

# Columns of `Batch.slot_table`, which outlives the step.
SLOT_SEED = 0  # two words
SLOT_TEMPERATURE = 2  # float32 bits
SLOT_TOP_P = 3  # float32 bits
SLOT_TOP_K = 4  # at least 1
SLOT_REPETITION_AWARE = 5
SLOT_EPSILON = 6  # float32 bits; above 0 it selects reference sampling
SLOT_WINDOW = 16  # the token at position p is in column p % WINDOW
SLOT_ROW = 32  # the row sampled last, which the next decode step reads
SLOT_PAGES = 64  # the KV page of each position


class Span(NamedTuple):
    """Consecutive rows of one sequence, and the DeltaNet states that they read and write."""

    first: int
    rows: int
    source: int  # -1: empty
    targets: tuple[tuple[int, int], ...]  # (rows so far, state), ascending


@dataclass(frozen=True)
class Batch:
    """Decode rows come first, then each prefill, then padding, whose slot is 0."""

    slots: Tensor  # [T]
    positions: Tensor  # [T]
    pages: Tensor  # [T]
    rows: Tensor  # [T, 1 + C]; `embed` fills those of decode rows
    labels: Tensor  # [T, C], the next row's codes; `sample` fills those of sampling rows
    decode_slots: Tensor  # [S], 0 past the decode rows
    logit_rows: Tensor  # [S], -1 for padding
    segments: (
        Tensor  # [segments, 4]: first row, rows (0 for padding), prefill, snapshot state or -1
    )
    prefills: (
        Tensor  # [prefills, 4]: first segment, segments (0 for padding), first row, source state
    )
    sampled: Tensor  # [S, 1 + C], the step's result
    slot_table: Tensor  # [slots, SLOT_PAGES + context]

    @property
    def has_prefills(self) -> bool:
        return len(self.prefills) > 0

    @cached_property
    def spans(self) -> list[Span]:
        """The tables as host values, for the reference operations."""
        slots, segments = self.decode_slots.tolist(), self.segments.tolist()
        spans = [Span(row, 1, slot, ((1, slot),)) for row, slot in enumerate(slots) if slot]
        for start, count, first, source in self.prefills.tolist():
            ends = [(at + rows - first, to) for at, rows, _, to in segments[start : start + count]]
            if ends:
                rows, snapshots = ends[-1][0], [end for end in ends if end[1] >= 0]
                spans.append(
                    Span(first, rows, source, (*snapshots, (rows, int(self.slots[first]))))
                )
        return spans
