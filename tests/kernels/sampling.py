"""Calls a sampler on logits of the test's choosing."""

import numpy as np
import torch

from drama3_kernels.batch import SLOT_PAGES, WINDOW
from drama3_kernels.operands import Vocabulary
from sglang_drama3.engine.plan import Prefill, StepPlan
from sglang_drama3.engine.shapes import Shape
from sglang_drama3.engine.tables import table_layout, write_slot

CODEBOOKS = 10


def vocabulary_of(codes):
    """Token ids equal the token head's columns: 0 is end-of-speech."""
    return Vocabulary(eos=0, semantic_start=1, codes=codes)


def sampling_batch(samplings, windows=None, position=WINDOW - 1, padding=0, device="cpu"):
    """One decode row for each `Sampling`. A window lists its row's latest tokens, oldest first."""
    count = len(samplings)
    table = np.zeros((1 + count, SLOT_PAGES + -(-(position + 1) // 16) * 16), np.int32)
    pages = np.zeros(position + 1, np.int32)
    for slot, sampling in enumerate(samplings, 1):
        rows = np.full((position + 1, 1), -1, np.int32)
        if windows is not None and len(window := windows[slot - 1]):
            rows[-len(window) :, 0] = window
        prefill = Prefill(slot, rows, 0, len(rows), pages, sampling)
        write_slot(table[slot, : SLOT_PAGES + len(rows)], prefill)
    layout = table_layout(Shape(count + padding, count + padding), CODEBOOKS)
    words, slots = np.empty(layout.words, np.int32), np.arange(1, count + 1, dtype=np.int32)
    layout.fill(words, StepPlan(slots, np.full(count, position), 0 * slots), None, 0)
    return layout.batch(torch.from_numpy(words).to(device), torch.from_numpy(table).to(device))
