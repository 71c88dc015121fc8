"""`W x` for a step of one row. Each program holds its weights before its input exists."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from drama3_kernels.fused import tiles
from drama3_kernels.fused.primitives import silu, spread_like
from drama3_kernels.fused.row_products import row_sums, run_products, widen
from drama3_kernels.launch import block, blocks, launch, release, wait
from drama3_kernels.operands import Norm

_RUN = tl.constexpr(8)  # weights that a thread loads at once


@triton.jit(do_not_specialize_on_alignment=["label"])
def _matvec(
    x, weight, out, gain, second_gain, addends, label, eps, second_eps, outputs,
    INPUTS: tl.constexpr, GATED: tl.constexpr, OUTPUTS: tl.constexpr, BLOCK: tl.constexpr,
    THREADS: tl.constexpr,
):  # fmt: skip
    release()
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    column = tl.arange(0, BLOCK)[None, :]
    inside = column < INPUTS
    at = tl.minimum(output, outputs - 1)[:, None] * INPUTS + column
    weights = tl.load(weight + at, inside, 0.0, eviction_policy="evict_first")
    if gain is not None:
        gains = tl.load(gain + column, inside, 0.0)
    if second_gain is not None:
        second_gains = tl.load(second_gain + column, inside, 0.0)
    wait()
    values = widen(spread_like(tl.load(x + column, inside, 0.0), weight + column))
    if addends is not None:
        first = 0 if label is None else tl.load(label) * outputs
        addend = tl.load(addends + first + output, output < outputs)
    # A norm's scale is one number, so it can follow the product.
    scale = 1.0
    if gain is not None:
        scale = tl.rsqrt(tl.sum(values * values) / INPUTS + eps)
        values *= gains
    if second_gain is not None:
        scale *= tl.rsqrt(tl.sum(values * values) * scale * scale / INPUTS + second_eps)
        values *= second_gains
    runs = tl.reshape(values, (1, BLOCK // _RUN, _RUN))
    result = row_sums(run_products(widen(weights), runs), THREADS) * scale
    if addends is not None:
        result += addend
    if GATED:
        gate, up = tl.split(tl.reshape(result, (OUTPUTS // 2, 2)))
        result = silu(gate) * up
        output = tl.program_id(0) * (OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2)
        outputs = outputs // 2
    tl.store(out + output, result, output < outputs)


def matvec(
    x: Tensor,
    weight: Tensor,
    dtype: torch.dtype,
    norms: tuple[Norm, ...] = (),
    addends: Tensor | None = None,
    label: Tensor | None = None,
    gated: bool = False,
) -> Tensor:
    """[1, N]: `W` times x after up to two norms, plus row `label` (or 0) of `addends`."""
    outputs, inputs = weight.shape
    tile = tiles.pick("row_dense", outputs, inputs, 1)
    out = x.new_empty(1, outputs // 2 if gated else outputs, dtype=dtype)
    (gain, eps), (second_gain, second_eps) = (*norms, (None, 0.0), (None, 0.0))[:2]
    launch(
        _matvec, (blocks(outputs, tile.outputs),), x, weight, out, gain, second_gain, addends,
        label, eps, second_eps, outputs, inputs, gated, tile.outputs, block(inputs),
        tile.threads, one_row=True, **tile.options,
    )  # fmt: skip
    return out
