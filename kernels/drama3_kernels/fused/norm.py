"""Completes the residual stream's sum and normalises it, one program a row."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from drama3_kernels.fused.primitives import inverse_rms, sum_parts
from drama3_kernels.launch import block, hand_over, launch
from drama3_kernels.operands import Norm, Stream

WARPS = 16


def stream_arguments(stream: Stream) -> dict[str, Any]:
    """What a kernel needs to call `stream_sum`."""
    rows, width = stream.shape
    return {
        "residual": stream.residual,
        "pending": stream.pending,
        "part_size": rows * width,
        "PARTS": 0 if stream.pending is None else len(stream.pending),
        "WIDTH": width,
        "BLOCK": block(width),
        "num_warps": WARPS,
    }


@triton.jit
def stream_sum(residual, pending, part_size, offsets, mask, PARTS: tl.constexpr):
    total = tl.zeros(offsets.shape, tl.float32)
    if residual is not None:
        total = tl.load(residual + offsets, mask, 0.0)
    if PARTS > 0:
        total += sum_parts(pending, part_size, offsets, mask, PARTS)
    return total


@triton.jit(do_not_specialize_on_alignment=["labels"])
def _norm(
    out, kept, gain, second_gain, eps, second_eps, sources, table, labels, label_stride,
    residual, pending, part_size, PARTS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    inside = column < WIDTH
    source = row if sources is None else tl.maximum(tl.load(sources + row), 0)
    gains = tl.load(gain + column, inside, 0.0)
    if second_gain is not None:
        second_gains = tl.load(second_gain + column, inside, 0.0)
    hand_over(False)
    if table is not None:
        label = tl.load(labels + row * label_stride)
    total = stream_sum(residual, pending, part_size, source * WIDTH + column, inside, PARTS)
    x = total * inverse_rms(total, WIDTH, eps) * gains
    if table is not None:
        total = tl.load(table + label * WIDTH + column, inside)
    if second_gain is not None:
        x *= inverse_rms(x, WIDTH, second_eps) * second_gains
    tl.store(out + row * WIDTH + column, x, inside)
    if kept is not None:
        tl.store(kept + row * WIDTH + column, total, inside)


def norm_all(
    stream: Stream,
    norms: tuple[Norm, ...],
    dtype: torch.dtype,
    table: Tensor | None = None,
    labels: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The next residual (the sum, or else `table[labels]`), and the sum after one or two norms."""
    (gain, eps), (second_gain, second_eps) = norms[0], (*norms, (None, 0.0))[1]
    kept, out = gain.new_empty(stream.shape), gain.new_empty(stream.shape, dtype=dtype)
    stride = 0 if labels is None else labels.stride(0)
    launch(
        _norm, (len(out),), out, kept, gain, second_gain, eps, second_eps, None, table, labels,
        stride, **stream_arguments(stream),
    )  # fmt: skip
    return kept, out


def norm_some(stream: Stream, norm: Norm, dtype: torch.dtype, rows: Tensor) -> Tensor:
    out = norm.gain.new_empty(len(rows), stream.shape[1], dtype=dtype)
    launch(
        _norm, (len(out),), out, None, norm.gain, None, norm.eps, 0.0, rows, None, None, 0,
        **stream_arguments(stream),
    )  # fmt: skip
    return out
