"""Chooses each row's experts, and lists the rows of each expert."""

import triton
import triton.language as tl

from drama3_kernels.fused.norm import stream_sum
from drama3_kernels.fused.primitives import FP8_BLOCK, inverse_rms, quantize, silu, sum_parts
from drama3_kernels.launch import hand_over

SHARED_BLOCK = tl.constexpr(128)


@triton.jit
def _orderable(bits):
    """Maps float32 bits to integers in the same order, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def expert_keys(logits, expert, EXPERTS: tl.constexpr, BLOCK: tl.constexpr):
    """Distinct integers ordered like the logits: the expert's number replaces the lowest bits."""
    keys = (_orderable(logits.to(tl.int32, bitcast=True)) & -BLOCK) | (expert ^ (BLOCK - 1))
    return tl.where(expert < EXPERTS, keys, -(2**31))


@triton.jit
def logit_of(key):
    return _orderable(key).to(tl.float32, bitcast=True)


@triton.jit
def _top_experts(keys, TOP_K: tl.constexpr, RANKS: tl.constexpr):
    """[RANKS] of experts, best first, and of their shares. Ranks past TOP_K have no share."""
    BLOCK: tl.constexpr = keys.shape[0]
    rank = tl.arange(0, RANKS)
    first = tl.max(keys)
    best, chosen = first, tl.zeros((RANKS,), tl.int32) + first
    for index in tl.static_range(1, TOP_K):
        best = tl.max(tl.where(keys < best, keys, -(2**31)))
        chosen = tl.where(rank == index, best, chosen)
    mass = tl.where(rank < TOP_K, tl.exp(logit_of(chosen) - logit_of(first)), 0.0)
    return ~chosen & (BLOCK - 1), mass / tl.sum(mass)


@triton.jit
def norm_and_quantize(
    kept, out, out_fp8, scales, counts, gain, eps, COUNTS: tl.constexpr,
    residual, pending, part_size, PARTS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program a row. Also clears the counts that `route` and the experts add to."""
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    inside, at = column < WIDTH, row * WIDTH + column
    gains = tl.load(gain + column, inside, 0.0)
    hand_over(False)
    total = stream_sum(residual, pending, part_size, at, inside, PARTS)
    x = total * inverse_rms(total, WIDTH, eps) * gains
    tl.store(kept + at, total, inside)
    tl.store(out + at, x, inside)
    values, scale = quantize(tl.reshape(x, (BLOCK // FP8_BLOCK, FP8_BLOCK)), 1)
    tl.store(out_fp8 + at, tl.reshape(values, (BLOCK,)), inside)
    group = tl.arange(0, BLOCK // FP8_BLOCK)
    tl.store(scales + row * (WIDTH // FP8_BLOCK) + group, scale, group < WIDTH // FP8_BLOCK)
    if row == 0:
        tl.store(counts + tl.arange(0, COUNTS), 0)


@triton.jit(do_not_specialize=["rows"])
def route(
    front, slots, counts, members, shares, shared_inner, rows,
    FRONT: tl.constexpr, PARTS: tl.constexpr, SHARED: tl.constexpr, EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr, RANKS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Program (row, 0) routes the row; the others activate a block of its shared expert.

    `members[expert]` lists pairs `rank * rows + row`, `counts[expert]` of them. Their order changes
    no result.
    """
    row, job = tl.program_id(0), tl.program_id(1)
    live = tl.load(slots + row) > 0
    front += row * FRONT
    hand_over(True)  # so that `experts_up` has time to prefetch
    if job > 0:
        column = (job - 1) * SHARED_BLOCK + tl.arange(0, SHARED_BLOCK)
        inside = column < SHARED
        gate = sum_parts(front, rows * FRONT, column, inside, PARTS)
        up = sum_parts(front, rows * FRONT, SHARED + column, inside, PARTS)
        share = tl.sigmoid(sum_parts(front, rows * FRONT, 2 * SHARED + EXPERTS, True, PARTS))
        tl.store(shared_inner + row * SHARED + column, silu(gate) * up * share, inside)
    elif live:
        expert, rank = tl.arange(0, BLOCK), tl.arange(0, RANKS)
        logits = sum_parts(front, rows * FRONT, 2 * SHARED + expert, expert < EXPERTS, PARTS)
        chosen, weights = _top_experts(expert_keys(logits, expert, EXPERTS, BLOCK), TOP_K, RANKS)
        pair, real = rank * rows + row, rank < TOP_K
        place = tl.atomic_add(counts + chosen, 1, real, sem="relaxed")
        tl.store(members + chosen * rows + place, pair, real)
        tl.store(shares + pair, weights, real)
