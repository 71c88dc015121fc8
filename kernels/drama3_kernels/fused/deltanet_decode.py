"""One DeltaNet step: convolution, recurrence and gated norm, one program a head and row.

A step changes the memory by one outer product. It is set aside, and only every DEFERRED steps is
the memory rewritten. That saves 40% of the traffic.
"""

import triton
import triton.language as tl

from drama3_kernels.fused.deltanet_parts import (
    DEFERRED,
    KEPT,
    L2_EPS,
    history_row,
    log_decay,
    part_start,
)
from drama3_kernels.fused.primitives import computed_once, dot, sigmoid, silu
from drama3_kernels.launch import hand_over_unless, release, wait_once


@triton.jit
def _add_each(a, b, c, x, y, z):
    return a + x, b + y, c + z


@triton.jit
def _begin_convolution(past, position, taps, CHANNELS: tl.constexpr, DIM: tl.constexpr):
    """What earlier inputs contribute, and the tap of the new one."""
    total = tl.load(past + history_row(position - KEPT, DIM)).to(tl.float32) * tl.load(taps)
    for tap in tl.static_range(1, KEPT):
        earlier = tl.load(past + history_row(position - KEPT + tap, DIM))
        total += earlier.to(tl.float32) * tl.load(taps + tap * CHANNELS)
    return total, tl.load(taps + KEPT * CHANNELS)


@triton.jit
def _end_convolution(begun, new):
    return computed_once(silu(begun[0] + new.to(tl.float32) * begun[1]))


@triton.jit
def _load_new(
    u, q_at, k_at, v_at, head, HEADS: tl.constexpr, DIM: tl.constexpr, GATES: tl.constexpr
):
    """A head's q, k, v, z, a and b."""
    q, k, v = tl.load(u + q_at), tl.load(u + k_at), tl.load(u + v_at)
    a, b = tl.load(u + GATES + head), tl.load(u + GATES + HEADS + head)
    return q, k, v, tl.load(u + v_at + HEADS * DIM), a, b


@triton.jit
def _add_deferred(memory, updates, keys, shares, own, DIM: tl.constexpr, BLOCK: tl.constexpr):
    """Rewrites the memory, BLOCK rows at a time."""
    entry, lane = tl.arange(0, DEFERRED)[None, :], tl.arange(0, DIM)[None, :]
    for first in range(0, DIM, BLOCK):
        row = first + tl.arange(0, BLOCK)[:, None]
        cells = tl.load(memory + row * DIM + lane).to(tl.float32)
        changes = tl.load(updates + entry * 2 * DIM + DIM + row)
        weighted = (changes.to(tl.float32) * shares[None, :]).to(keys.dtype)
        tl.store(memory + row * DIM + lane, dot(weighted, keys, cells * own))


@triton.jit(do_not_specialize=["beside"])
def deltanet_decode(
    out, u, memory_tiles, memory, history, updates, weights, decode_slots, positions, conv,
    decay_rate, dt_bias, gain, eps, beside, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    DIM: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr, AHEAD: tl.constexpr,
):  # fmt: skip
    """With AHEAD it reads and rewrites the memory, which no other kernel uses, before it waits."""
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    GATES: tl.constexpr = CHANNELS + HEADS * DIM
    dtype: tl.constexpr = memory.dtype.element_ty
    if EARLY:
        release()
    head, row, lane = tl.program_id(0), tl.program_id(1), tl.arange(0, DIM)
    slot, position = tl.load(decode_slots + row), tl.load(positions + row)
    turn = position % DEFERRED
    if slot > 0:
        state = slot.to(tl.int64) * HEADS + head
        memory += state * DIM * DIM
        updates += state * DEFERRED * 2 * DIM
        weights += state * 2 * DEFERRED
        u += row * (GATES + 2 * HEADS)
        past = history + state * KEPT * 3 * DIM + lane
        q_at = part_start(0, head, KEY_HEADS, HEADS, DIM) + lane
        k_at = part_start(1, head, KEY_HEADS, HEADS, DIM) + lane
        v_at = part_start(2, head, KEY_HEADS, HEADS, DIM) + lane
        if not AHEAD:
            hand_over_unless(beside)
            new = _load_new(u, q_at, k_at, v_at, head, HEADS, DIM, GATES)
        entry = tl.arange(0, DEFERRED)
        used = entry < tl.where(turn == 0, DEFERRED, turn)
        deferred = updates + entry[:, None] * 2 * DIM + lane[None, :]
        keys = tl.load(deferred, used[:, None], 0.0)
        changes = tl.load(deferred + DIM, used[:, None], 0.0)
        shares, own = tl.load(weights + entry, used, 0.0), tl.load(weights + DEFERRED)
        q_begun = _begin_convolution(past, position, conv + q_at, CHANNELS, DIM)
        k_begun = _begin_convolution(past + DIM, position, conv + k_at, CHANNELS, DIM)
        v_begun = _begin_convolution(past + 2 * DIM, position, conv + v_at, CHANNELS, DIM)
        gains = tl.load(gain + lane)
        rate, bias = tl.load(decay_rate + head), tl.load(dt_bias + head)
        cells = memory_tiles.load([(slot * HEADS + head) * DIM, 0])
        if turn == 0:
            _add_deferred(memory, updates, keys, shares, own, DIM, BLOCK)
        if AHEAD:
            hand_over_unless(beside)
            new = _load_new(u, q_at, k_at, v_at, head, HEADS, DIM, GATES)

        new_q, new_k, new_v, z, a, b = new
        q, k = _end_convolution(q_begun, new_q), _end_convolution(k_begun, new_k)
        v = _end_convolution(v_begun, new_v)
        # Even columns of `held` get what the state holds for q, and odd ones for k.
        even = tl.arange(0, 8)[:, None] % 2 == 0
        probes = tl.trans(tl.where(even, q[None, :], k[None, :]).to(dtype))
        overlaps = (dot(keys, probes) * shares[:, None]).to(dtype)
        held = dot(tl.trans(changes), overlaps, dot(cells, probes) * own)
        for_q, for_k = tl.split(tl.max(tl.reshape(held, (DIM, 4, 2)), 1))
        qq, kk, qk = tl.reduce((q * q, k * k, q * k), 0, _add_each)
        q_scale, k_scale = tl.rsqrt(qq + L2_EPS), tl.rsqrt(kk + L2_EPS)
        decay, beta = tl.exp(log_decay(a, rate, bias)), sigmoid(b.to(tl.float32))
        change = beta * (v - for_k * (decay * k_scale))
        y = (for_q * decay + change * (qk * k_scale)) * (q_scale * DIM**-0.5)
        y *= tl.rsqrt(tl.sum(y * y) / DIM + eps) * gains * silu(z.to(tl.float32))
        tl.store(out + (row * HEADS + head) * DIM + lane, y)

        tl.debug_barrier()  # threads may hold copies of a lane, and all have read it by now
        past += history_row(position, DIM)
        tl.store(past, new_q)
        tl.store(past + DIM, new_k)
        tl.store(past + 2 * DIM, new_v)
        tl.store(updates + turn * 2 * DIM + lane, k * k_scale)
        tl.store(updates + turn * 2 * DIM + DIM + lane, change)
        shares = tl.where(entry == turn, 1.0, tl.where(turn == 0, 0.0, shares * decay))
        tl.store(weights + entry, shares)
        tl.store(weights + DEFERRED, tl.where(turn == 0, 1.0, own) * decay)
    wait_once()
