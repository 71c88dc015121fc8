"""Brings clips from their own rates to the codec's, with a polyphase filter for each rate."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from drama3_kernels.launch import blocks, hand_over, launch

_OUTPUTS, _TAPS_AT_ONCE = 64, 32


@triton.jit
def codec_resample(
    source, filters, plan, out,
    SIZE: tl.constexpr, TAPS: tl.constexpr, FIELDS: tl.constexpr, OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    frame, step = tl.program_id(1), tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    hand_over(False)
    plan += frame * FIELDS
    real = step < tl.load(plan)
    total = tl.zeros((OUTPUTS, BLOCK), tl.float32)
    if tl.program_id(0) * OUTPUTS < tl.load(plan):
        time, period_in, period_out = tl.load(plan + 2) + step, tl.load(plan + 3), tl.load(plan + 4)
        lane = tl.arange(0, BLOCK)[None, :]
        inputs = source + (tl.load(plan + 1) + time * period_in // period_out)[:, None] + lane
        weights = filters + ((tl.load(plan + 5) + time % period_out) * TAPS)[:, None] + lane
        for tap in range(0, TAPS, BLOCK):
            total += tl.load(inputs + tap, real[:, None], 0.0) * tl.load(weights + tap)
    y = tl.sum(total, 1)
    y = tl.where(tl.load(plan + 3) == tl.load(plan + 4), y, tl.clamp(y, -1.0, 1.0))
    tl.store(out + frame * SIZE + step, y.to(out.dtype.element_ty), step < SIZE)


def resample(
    source: Tensor, filters: Tensor, plan: Tensor, size: int, dtype: torch.dtype
) -> Tensor:
    """[frames, size]; what changes its rate is limited to -1..1. `filters` is [phases, taps].

    `plan` has a row for each frame: its samples, past which it is zero; where in `source` the taps
    of its first period's first output start; its place in that period; the period in source samples
    and in outputs; and the rate's first row of `filters`.
    """
    out = source.new_empty(len(plan), size, dtype=dtype)
    launch(
        codec_resample, (blocks(size, _OUTPUTS), len(plan)), source, filters, plan, out, size,
        filters.shape[1], plan.shape[1], _OUTPUTS, _TAPS_AT_ONCE,
    )  # fmt: skip
    return out
