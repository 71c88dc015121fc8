"""Moves a step plan to the device without waiting for it."""

import torch
from torch import Tensor

from drama3_kernels.batch import SLOT_PAGES, Batch
from drama3_kernels.operands import Embeddings
from sglang_drama3.engine.plan import StepPlan
from sglang_drama3.engine.pools import Pools
from sglang_drama3.engine.shapes import Shape, exact_shape
from sglang_drama3.engine.tables import table_layout, write_slot


class Uploader:
    """Owns one set of pinned host buffers, which must rest until its step has ended."""

    def __init__(self, pools: Pools, embeddings: Embeddings) -> None:
        self._table, self._first_snapshot = pools.slot_table, 1 + pools.capacity.max_running
        self._vocabulary, self._codebooks = embeddings.vocabulary, len(embeddings.codes)
        self._reserve(1 << 18)

    def upload(self, plan: StepPlan, shape: Shape, tables: Tensor) -> int:
        """Fills `tables` and the slot table. Returns how many rows the plan samples."""
        layout = table_layout(shape, self._codebooks)
        needed = layout.words + sum(SLOT_PAGES + prefill.end for prefill in plan.prefills)
        needed += sum(len(pages) for _, pages in plan.remaps)
        if needed > len(self._words):
            self._reserve(2 * needed)
        outputs = layout.fill(self._words, plan, self._vocabulary, self._first_snapshot)
        at = self._send(tables, 0, layout.words)
        for slot, pages in plan.remaps:
            self._words[at : at + len(pages)] = pages
            at = self._send(self._table[slot, SLOT_PAGES:], at, len(pages))
        for prefill in plan.prefills:
            write_slot(self._words[at : at + SLOT_PAGES + prefill.end], prefill)
            at = self._send(self._table[prefill.slot], at, SLOT_PAGES + prefill.end)
        return outputs

    def batch(self, plan: StepPlan, shape: Shape | None = None) -> Batch:
        """Uploads the plan into tables of its own, for a pass outside any graph."""
        shape = shape or exact_shape(plan)
        layout = table_layout(shape, self._codebooks)
        tables = self._table.new_empty(layout.words)
        self.upload(plan, shape, tables)
        if tables.is_cuda:
            torch.cuda.current_stream(tables.device).synchronize()
        return layout.batch(tables, self._table)

    def _reserve(self, words: int) -> None:
        self._host = torch.empty(words, dtype=torch.int32, pin_memory=self._table.is_cuda)
        self._words = self._host.numpy()

    def _send(self, target: Tensor, at: int, words: int) -> int:
        target[:words].copy_(self._host[at : at + words], non_blocking=True)
        return at + words
