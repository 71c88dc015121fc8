"""The experts for a step of one row. Each program routes for itself. Inputs stay unquantised."""

import triton
import triton.language as tl

from drama3_kernels.fused.fp8_moe.routing import expert_keys, logit_of
from drama3_kernels.fused.primitives import FP8_BLOCK, silu, spread_like
from drama3_kernels.fused.row_products import row_sums, run_products
from drama3_kernels.launch import release, wait

_WARP = tl.constexpr(32)
_RUN = tl.constexpr(16)  # weights that a thread loads at once


@triton.jit
def _keys(front, SHARED: tl.constexpr, EXPERTS: tl.constexpr, BLOCK: tl.constexpr):
    """In parts of a warp's width. Every warp then holds them all, and ranks without a barrier."""
    keys = ()
    for first in tl.static_range(0, BLOCK, _WARP):
        expert = first + tl.arange(0, _WARP)
        logits = tl.load(front + 2 * SHARED + expert, expert < EXPERTS, 0.0)
        keys += (expert_keys(logits, expert, EXPERTS, BLOCK),)  # type: ignore[assignment]
    return keys


@triton.jit
def _best(keys, ceiling):
    """The greatest key up to `ceiling`. The gaps of greater ones wrap round."""
    gaps = (ceiling - keys[0]).to(tl.uint32, bitcast=True)
    for part in tl.static_range(1, len(keys)):
        gaps = tl.minimum(gaps, (ceiling - keys[part]).to(tl.uint32, bitcast=True))
    return ceiling - tl.min(gaps).to(tl.int32, bitcast=True)


@triton.jit
def _in_runs(x, dtype: tl.constexpr):
    """x [1, n] as runs of values within ±8, and the scale of each run."""
    runs = tl.reshape(x, (1, x.shape[1] // _RUN, _RUN))
    scales = tl.maximum(tl.max(tl.abs(runs), 2), 1e-20) * 0.125
    return (runs * (1.0 / scales)[:, :, None]).to(dtype), scales


@triton.jit
def _product(weights, runs, scales):
    """Each run of FP8 weights times a run of inputs. Eight products add up in the inputs' type.

    Float16 takes a third of float32's instructions, and 8 * 8 * 448 is within its range.
    """
    return run_products(weights.to(runs.dtype), runs) * scales


@triton.jit
def row_up(
    residual, gain, eps, front, weight, weight_scales, out,
    WIDTH: tl.constexpr, INNER: tl.constexpr, SHARED: tl.constexpr, EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr, OUTPUTS: tl.constexpr, BLOCK: tl.constexpr, FINE: tl.constexpr,
    STEP_STRIDE: tl.constexpr, ROW_STRIDE: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    """Program (n, rank) makes OUTPUTS values of `silu(gate) * up` for the expert of that rank."""
    STEPS: tl.constexpr = WIDTH // FP8_BLOCK
    first, rank = tl.program_id(0) * OUTPUTS, tl.program_id(1)
    output, column = first + tl.arange(0, OUTPUTS), tl.arange(0, BLOCK)[None, :]
    inside = column < WIDTH
    gains = tl.load(gain + column, inside, 0.0)
    wait()
    release()
    keys = _keys(front, SHARED, EXPERTS, EXPERT_BLOCK)
    x = spread_like(tl.load(residual + column, inside, 0.0), weight + column)
    best = _best(keys, 2**31 - 1)
    for _ in range(rank):
        best = _best(keys, best - 1)
    expert = (~best & (EXPERT_BLOCK - 1)).to(tl.int64)
    weights = weight + (expert * 2 * INNER + first // FP8_BLOCK * FP8_BLOCK) * WIDTH
    weights += output[:, None] % FP8_BLOCK * ROW_STRIDE + column // FP8_BLOCK * STEP_STRIDE
    weights += column % FP8_BLOCK
    up_weights = tl.load(weights, inside, 0.0, eviction_policy="evict_first")
    gate_weights = tl.load(weights + INNER * WIDTH, inside, 0.0, eviction_policy="evict_first")
    step = tl.arange(0, BLOCK // _RUN)[None, :] // (FP8_BLOCK // _RUN)
    weight_scales += (expert * 2 * INNER + first) // FP8_BLOCK * STEPS + step
    up_scales = tl.load(weight_scales, step < STEPS, 0.0)
    gate_scales = tl.load(weight_scales + INNER // FP8_BLOCK * STEPS, step < STEPS, 0.0)
    runs, scales = _in_runs(x * gains, FINE)
    scales *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    up = _product(up_weights, runs, scales * up_scales)
    gate = _product(gate_weights, runs, scales * gate_scales)
    both = tl.reshape(tl.permute(tl.join(up, gate), (2, 0, 1)), (2 * OUTPUTS, BLOCK // _RUN))
    up, gate = tl.split(tl.trans(tl.reshape(row_sums(both, THREADS), (2, OUTPUTS))))
    tl.store(out + rank * INNER + output, silu(gate) * up)


@triton.jit
def row_down(
    residual, x, front, weight, weight_scales, shared_weight, out,
    WIDTH: tl.constexpr, INNER: tl.constexpr, SHARED: tl.constexpr, EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr, TOP_K: tl.constexpr, RANKS: tl.constexpr, OUTPUTS: tl.constexpr,
    INNER_BLOCK: tl.constexpr, SHARED_BLOCK: tl.constexpr, FINE: tl.constexpr,
    THREADS: tl.constexpr,
):  # fmt: skip
    """Adds every chosen expert and the shared one to OUTPUTS values of the residual."""
    STEPS: tl.constexpr = INNER // FP8_BLOCK
    release()
    first = tl.program_id(0) * OUTPUTS
    output, lane = first + tl.arange(0, OUTPUTS), tl.arange(0, SHARED_BLOCK)[None, :]
    shared = tl.load(shared_weight + output[:, None] * SHARED + lane, lane < SHARED, 0.0)
    # `front` and the residual are older than `row_up`, which releases only after its own wait.
    keys = _keys(front, SHARED, EXPERTS, EXPERT_BLOCK)
    # The chosen experts' inputs lie side by side, as one long row.
    column = tl.arange(0, RANKS * INNER_BLOCK)[None, :]
    step = tl.arange(0, RANKS * INNER_BLOCK // _RUN)[None, :]
    rank, step_rank = column // INNER_BLOCK, step // (INNER_BLOCK // _RUN)
    column, step = column % INNER_BLOCK, step % (INNER_BLOCK // _RUN) // (FP8_BLOCK // _RUN)
    top = _best(keys, 2**31 - 1)
    best, key, step_key, mass = top, 0 * rank + top, 0 * step + top, 1.0
    for index in tl.static_range(1, TOP_K):
        best = _best(keys, best - 1)
        key = tl.where(rank == index, best, key)
        step_key = tl.where(step_rank == index, best, step_key)
        mass += tl.exp(logit_of(best) - logit_of(top))
    inside = (rank < TOP_K) & (column < INNER)
    at = ((~key & (EXPERT_BLOCK - 1)).to(tl.int64) * WIDTH + output[:, None]) * INNER + column
    weights = tl.load(weight + at, inside, 0.0, eviction_policy="evict_first")
    scale_at = ((~step_key & (EXPERT_BLOCK - 1)) * WIDTH + first) // FP8_BLOCK * STEPS + step
    shares = tl.load(weight_scales + scale_at, step < STEPS, 0.0)
    shares *= tl.exp(logit_of(step_key) - logit_of(top)) / mass

    inner = silu(spread_like(tl.load(front + lane, lane < SHARED, 0.0), shared_weight + lane))
    inner *= tl.load(front + SHARED + lane, lane < SHARED, 0.0)
    share = tl.sigmoid(tl.load(front + 2 * SHARED + EXPERTS))
    total = tl.load(residual + output) + share * tl.sum(shared.to(tl.float32) * inner, 1)
    wait()
    column += rank * INNER
    runs, scales = _in_runs(spread_like(tl.load(x + column, inside, 0.0), weight + column), FINE)
    tl.store(out + output, total + row_sums(_product(weights, runs, scales * shares), THREADS))
