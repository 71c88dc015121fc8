"""Writes a step plan into the int32 tables that the operations read."""

from functools import cache
from math import prod

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from drama3_kernels import batch as columns
from drama3_kernels.batch import Batch
from drama3_kernels.operands import Vocabulary
from sglang_drama3.engine.plan import Prefill, StepPlan
from sglang_drama3.engine.shapes import Shape, prefill_segments

Words = NDArray[np.int32]


class TableLayout:
    """Where each table of a shape lies in one buffer, so that a single copy uploads them all."""

    def __init__(self, shape: Shape, codebooks: int) -> None:
        rows, outputs, prefills, segments = shape
        sizes = {
            "slots": (rows,),
            "positions": (rows,),
            "pages": (rows,),
            "rows": (rows, 1 + codebooks),
            "labels": (rows, codebooks),
            "decode_slots": (outputs,),
            "logit_rows": (outputs,),
            "segments": (segments, 4),
            "prefills": (prefills, 4),
            "sampled": (outputs, 1 + codebooks),
        }
        self.words = 0
        self._places: dict[str, tuple[slice, tuple[int, ...]]] = {}
        for name, size in sizes.items():
            self._places[name] = slice(self.words, self.words + prod(size)), size
            self.words += -(-prod(size) // 4) * 4  # kernels are compiled for 16-byte alignment

    def batch(self, buffer: Tensor, slot_table: Tensor) -> Batch:
        tables = {name: buffer[at].view(size) for name, (at, size) in self._places.items()}
        return Batch(**tables, slot_table=slot_table)

    def fill(
        self, buffer: Words, plan: StepPlan, vocabulary: Vocabulary, first_snapshot: int
    ) -> int:
        """Returns how many rows the plan samples."""
        buffer[: self.words] = 0
        tables = {name: buffer[at].reshape(size) for name, (at, size) in self._places.items()}
        row = len(plan.decode_slots)
        tables["slots"][:row] = tables["decode_slots"][:row] = plan.decode_slots
        tables["positions"][:row] = plan.decode_positions
        tables["pages"][:row] = plan.decode_pages
        tables["logit_rows"][:] = -1
        tables["logit_rows"][:row] = np.arange(row)
        outputs, segment = row, 0
        for index, prefill in enumerate(plan.prefills):
            start, end = prefill.start, prefill.end
            at = slice(row, row + end - start)
            tables["slots"][at] = prefill.slot
            tables["positions"][at] = np.arange(start, end)
            tables["pages"][at] = prefill.pages[start:end]
            tables["rows"][at] = prefill.rows[start:end]
            following = prefill.rows[start + 1 : end + 1]
            tables["labels"][row : row + len(following)] = labels_of(following, vocabulary)
            if prefill.is_last:
                tables["logit_rows"][outputs] = at.stop - 1
                outputs += 1

            source = prefill.slot if start else -1
            if prefill.restore is not None:
                source = first_snapshot + prefill.restore
            stores = {rows: first_snapshot + snapshot for rows, snapshot in prefill.snapshots}
            segments = [
                (row + a - start, b - a, index, stores.get(b, -1))
                for a, b in prefill_segments(prefill)
            ]
            tables["prefills"][index] = segment, len(segments), row, source
            tables["segments"][segment : segment + len(segments)] = segments
            row, segment = at.stop, segment + len(segments)
        return outputs


@cache
def table_layout(shape: Shape, codebooks: int) -> TableLayout:
    return TableLayout(shape, codebooks)


def labels_of(rows: Words, vocabulary: Vocabulary) -> Words:
    code = rows[:, :1] - vocabulary.semantic_start
    return np.where((code >= 0) & (code < vocabulary.codes), rows[:, 1:], vocabulary.codes)


def write_slot(out: Words, prefill: Prefill) -> None:
    """Fills the start of the prefill's row of the slot table: its settings, window and pages."""
    sampling, end = prefill.sampling, prefill.end
    out[: columns.SLOT_PAGES] = 0
    seed = np.array([sampling.seed % 2**64], "<u8").view("<i4")
    out[columns.SLOT_SEED : columns.SLOT_SEED + 2] = seed
    out.view(np.float32)[columns.SLOT_TEMPERATURE] = sampling.temperature
    out.view(np.float32)[columns.SLOT_TOP_P] = sampling.top_p
    out.view(np.float32)[columns.SLOT_EPSILON] = sampling.epsilon_cutoff
    out[columns.SLOT_TOP_K] = sampling.top_k if 0 < sampling.top_k < 2**31 else 2**31 - 1
    out[columns.SLOT_REPETITION_AWARE] = sampling.repetition_aware
    recent = np.arange(max(0, end - columns.WINDOW), end)
    out[columns.SLOT_WINDOW + recent % columns.WINDOW] = prefill.rows[recent, 0]
    out[columns.SLOT_PAGES :] = prefill.pages[:end]
