"""The experts for a step of one row. Each program routes for itself. Inputs stay unquantised."""

import triton
import triton.language as tl

from drama3_kernels.fused.fp8_moe.routing import expert_keys, logit_of
from drama3_kernels.fused.primitives import FP8_BLOCK, silu, spread_like
from drama3_kernels.launch import release, wait


@triton.jit
def _keys(front, SHARED: tl.constexpr, EXPERTS: tl.constexpr, BLOCK: tl.constexpr):
    expert = tl.arange(0, BLOCK)
    return expert_keys(tl.load(front + 2 * SHARED + expert, expert < EXPERTS, 0.0), EXPERTS)


@triton.jit
def _scaled(x, scales):
    """x with each block of its last axis multiplied by one of `scales` [n, blocks]."""
    split = tl.reshape(x, (scales.shape[0], scales.shape[1], FP8_BLOCK))
    return tl.reshape(split * scales[:, :, None], x.shape)


@triton.jit
def row_up(
    residual, gain, eps, front, weight, weight_scales, out,
    WIDTH: tl.constexpr, INNER: tl.constexpr, SHARED: tl.constexpr, EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr, OUTPUTS: tl.constexpr, BLOCK: tl.constexpr,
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
    best = tl.max(keys)
    for _ in range(rank):
        best = tl.max(tl.where(keys < best, keys, -(2**31)))
    expert = ~best & (EXPERT_BLOCK - 1)
    weights = weight + expert.to(tl.int64) * 2 * INNER * WIDTH + output[:, None] * WIDTH + column
    up_weights = tl.load(weights, inside, 0.0, eviction_policy="evict_first")
    gate_weights = tl.load(weights + INNER * WIDTH, inside, 0.0, eviction_policy="evict_first")
    step = tl.arange(0, BLOCK // FP8_BLOCK)[None, :]
    scales = weight_scales + (expert * 2 * INNER + first) // FP8_BLOCK * STEPS + step
    up_scales = tl.load(scales, step < STEPS, 0.0)
    gate_scales = tl.load(scales + INNER // FP8_BLOCK * STEPS, step < STEPS, 0.0)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gains
    gate = tl.sum(gate_weights.to(tl.float32) * _scaled(x, gate_scales), 1)
    up = tl.sum(up_weights.to(tl.float32) * _scaled(x, up_scales), 1)
    tl.store(out + rank * INNER + output, silu(gate) * up)


@triton.jit
def row_down(
    residual, x, front, weight, weight_scales, shared_weight, out,
    WIDTH: tl.constexpr, INNER: tl.constexpr, SHARED: tl.constexpr, EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr, TOP_K: tl.constexpr, RANKS: tl.constexpr, OUTPUTS: tl.constexpr,
    INNER_BLOCK: tl.constexpr, SHARED_BLOCK: tl.constexpr,
):  # fmt: skip
    """Adds every chosen expert and the shared one to OUTPUTS values of the residual."""
    STEPS: tl.constexpr = INNER // FP8_BLOCK
    release()
    first = tl.program_id(0) * OUTPUTS
    output = first + tl.arange(0, OUTPUTS)
    # `front` and the residual are older than `row_up`, which releases only after its own wait.
    keys = _keys(front, SHARED, EXPERTS, EXPERT_BLOCK)
    # The chosen experts' inputs lie side by side, as one long row.
    column = tl.arange(0, RANKS * INNER_BLOCK)[None, :]
    step = tl.arange(0, RANKS * INNER_BLOCK // FP8_BLOCK)[None, :]
    rank, step_rank = column // INNER_BLOCK, step // (INNER_BLOCK // FP8_BLOCK)
    column, step = column % INNER_BLOCK, step % (INNER_BLOCK // FP8_BLOCK)
    expert, step_expert, logits = 0 * rank, 0 * step, tl.full(step.shape, -float("inf"), tl.float32)
    best = 2**31 - 1
    for index in tl.static_range(TOP_K):
        best = tl.max(tl.where(keys < best, keys, -(2**31)))
        expert = tl.where(rank == index, ~best & (EXPERT_BLOCK - 1), expert)
        step_expert = tl.where(step_rank == index, ~best & (EXPERT_BLOCK - 1), step_expert)
        logits = tl.where(step_rank == index, logit_of(best), logits)
    inside = (rank < TOP_K) & (column < INNER)
    at = (expert.to(tl.int64) * WIDTH + output[:, None]) * INNER + column
    weights = tl.load(weight + at, inside, 0.0, eviction_policy="evict_first")
    scale_at = (step_expert * WIDTH + first) // FP8_BLOCK * STEPS + step
    mass = tl.exp(logits - tl.max(logits))
    shares = mass * (INNER_BLOCK // FP8_BLOCK / tl.sum(mass))
    scales = tl.load(weight_scales + scale_at, step < STEPS, 0.0) * shares

    lane = tl.arange(0, SHARED_BLOCK)[None, :]
    shared = tl.load(shared_weight + output[:, None] * SHARED + lane, lane < SHARED, 0.0)
    inner = silu(spread_like(tl.load(front + lane, lane < SHARED, 0.0), shared_weight + lane))
    inner *= tl.load(front + SHARED + lane, lane < SHARED, 0.0)
    share = tl.sigmoid(tl.load(front + 2 * SHARED + EXPERTS))
    total = tl.load(residual + output) + share * tl.sum(shared.to(tl.float32) * inner, 1)
    wait()
    column += rank * INNER
    values = spread_like(tl.load(x + column, inside, 0.0), weight + column)
    total += tl.sum(weights.to(tl.float32) * _scaled(values, scales), 1)
    tl.store(out + output, total)
