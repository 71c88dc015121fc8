"""The constants of `batch`, in the form that kernels may read."""

import triton.language as tl

from drama3_kernels import batch

SEGMENT_ROWS = tl.constexpr(batch.SEGMENT_ROWS)
WINDOW = tl.constexpr(batch.WINDOW)
SLOT_SEED = tl.constexpr(batch.SLOT_SEED)
SLOT_TEMPERATURE = tl.constexpr(batch.SLOT_TEMPERATURE)
SLOT_TOP_P = tl.constexpr(batch.SLOT_TOP_P)
SLOT_TOP_K = tl.constexpr(batch.SLOT_TOP_K)
SLOT_REPETITION_AWARE = tl.constexpr(batch.SLOT_REPETITION_AWARE)
SLOT_EPSILON = tl.constexpr(batch.SLOT_EPSILON)
SLOT_WINDOW = tl.constexpr(batch.SLOT_WINDOW)
SLOT_ROW = tl.constexpr(batch.SLOT_ROW)
SLOT_PAGES = tl.constexpr(batch.SLOT_PAGES)
