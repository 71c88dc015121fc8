"""One DeltaNet step: convolution, recurrence and gated norm, one program a head and row.

A step changes the memory by one outer product. It is set aside, and only every DEFERRED steps is
the memory rewritten, as it is being read. That saves 40% of the traffic.
"""

import triton
import triton.language as tl

from drama3_kernels.fused.deltanet_parts import DEFERRED, KEPT, L2_EPS, log_decay, part_start
from drama3_kernels.fused.primitives import computed_once, dot, prefetch, silu
from drama3_kernels.launch import release, wait


@triton.jit
def _add_each(a, b, c, x, y, z):
    return a + x, b + y, c + z


@triton.jit
def _begin_convolution(past, taps, CHANNELS: tl.constexpr, DIM: tl.constexpr):
    """What earlier inputs contribute, the tap of the new one, and the inputs that stay."""
    older, old = tl.load(past + 3 * DIM), tl.load(past + 6 * DIM)
    total = tl.load(past).to(tl.float32) * tl.load(taps)
    total += older.to(tl.float32) * tl.load(taps + CHANNELS)
    total += old.to(tl.float32) * tl.load(taps + 2 * CHANNELS)
    return total, tl.load(taps + 3 * CHANNELS), older, old


@triton.jit
def _end_convolution(begun, new):
    return computed_once(silu(begun[0] + new.to(tl.float32) * begun[1]))


@triton.jit
def _shift_history(past, begun, new, DIM: tl.constexpr):
    tl.store(past, begun[2])
    tl.store(past + 3 * DIM, begun[3])
    tl.store(past + 6 * DIM, new)


@triton.jit
def _load_block(memory, updates, used, first, DIM: tl.constexpr, BLOCK: tl.constexpr):
    """BLOCK rows of the memory, and the deferred changes to them, one to a column."""
    row, entry = first + tl.arange(0, BLOCK)[:, None], tl.arange(0, 2 * DEFERRED)[None, :]
    cells = tl.load(memory + row * DIM + tl.arange(0, DIM)[None, :])
    return cells, tl.load(updates + entry * 2 * DIM + DIM + row, used[None, :], 0.0)


@triton.jit
def _join_blocks(columns, DIM: tl.constexpr):
    """A vector from its blocks, which fill the first columns. The other columns are zero."""
    return tl.sum(tl.reshape(tl.trans(columns), (columns.numel // DIM, DIM)), 0)


@triton.jit
def deltanet_decode(
    out, u, memory, history, updates, weights, decode_slots, positions, conv, decay_rate, dt_bias,
    gain, eps, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    BLOCK: tl.constexpr, EARLY: tl.constexpr, AHEAD: tl.constexpr = 16,
):  # fmt: skip
    """Reads the memory BLOCK rows at a time, and asks for the first AHEAD rows at once."""
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    GATES: tl.constexpr = CHANNELS + HEADS * DIM
    dtype: tl.constexpr = memory.dtype.element_ty
    tl.static_assert(BLOCK * DEFERRED >= DIM)
    if EARLY:
        release()
    head, row = tl.program_id(0), tl.program_id(1)
    slot, turn = tl.load(decode_slots + row), tl.load(positions + row) % DEFERRED
    if slot > 0:
        state, lane = slot.to(tl.int64) * HEADS + head, tl.arange(0, DIM)
        memory += state * DIM * DIM
        updates += state * DEFERRED * 2 * DIM
        weights += state * 2 * DEFERRED
        past = history + state * KEPT * 3 * DIM + lane
        entry = tl.arange(0, 2 * DEFERRED)  # `tl.dot` is at least 16 deep
        used = entry < tl.where(turn == 0, DEFERRED, turn)
        if BLOCK == DIM:
            cells, changes = _load_block(memory, updates, used, 0, DIM, BLOCK)
        else:
            prefetch(memory + tl.arange(0, 1), AHEAD * DIM * dtype.primitive_bitwidth // 8)
            size = tl.where(turn == 0, DEFERRED, turn) * DIM * (dtype.primitive_bitwidth // 4)
            prefetch(updates + tl.arange(0, 1), size)
        keys = tl.load(updates + entry[:, None] * 2 * DIM + lane[None, :], used[:, None], 0.0)
        shares, own = tl.load(weights + entry, used, 0.0), tl.load(weights + DEFERRED)
        q_at = part_start(0, head, KEY_HEADS, HEADS, DIM) + lane
        k_at = part_start(1, head, KEY_HEADS, HEADS, DIM) + lane
        v_at = part_start(2, head, KEY_HEADS, HEADS, DIM) + lane
        q_begun = _begin_convolution(past, conv + q_at, CHANNELS, DIM)
        k_begun = _begin_convolution(past + DIM, conv + k_at, CHANNELS, DIM)
        v_begun = _begin_convolution(past + 2 * DIM, conv + v_at, CHANNELS, DIM)
        gains = tl.load(gain + lane)
        rate, bias = tl.load(decay_rate + head), tl.load(dt_bias + head)
        wait()
        if not EARLY:
            release()

        u += row * (GATES + 2 * HEADS)
        new_q, new_k, new_v = tl.load(u + q_at), tl.load(u + k_at), tl.load(u + v_at)
        z = tl.load(u + v_at + HEADS * DIM).to(tl.float32)
        a, b = tl.load(u + GATES + head), tl.load(u + GATES + HEADS + head)
        q, k = _end_convolution(q_begun, new_q), _end_convolution(k_begun, new_k)
        v = _end_convolution(v_begun, new_v)
        qq, kk, qk = tl.reduce((q * q, k * k, q * k), 0, _add_each)
        q_scale, k_scale = tl.rsqrt(qq + L2_EPS), tl.rsqrt(kk + L2_EPS)
        q, k = q * q_scale, k * k_scale
        tl.debug_barrier()  # threads may hold copies of a lane, and all have read it by now
        _shift_history(past, q_begun, new_q, DIM)
        _shift_history(past + DIM, k_begun, new_k, DIM)
        _shift_history(past + 2 * DIM, v_begun, new_v, DIM)
        decay, beta = tl.exp(log_decay(a, rate, bias)), tl.sigmoid(b.to(tl.float32))
        shares, own = shares * decay, own * decay

        # Columns 2 i and 2 i + 1 of `held` get what block i of the decayed state holds for q and k.
        probes = tl.where(entry[None, :] % 2 == 0, q[:, None], k[:, None]).to(dtype)
        overlaps = (dot(keys, probes) * shares[:, None]).to(dtype)
        held = tl.zeros((BLOCK, 2 * DEFERRED), tl.float32)
        for index in range(DIM // BLOCK):
            if BLOCK < DIM:
                cells, changes = _load_block(memory, updates, used, index * BLOCK, DIM, BLOCK)
            found = dot(changes, overlaps, dot(cells, probes) * own)
            held = tl.where(entry[None, :] // 2 == index, found, held)
            if turn == 0:
                weighted = (changes.to(tl.float32) * shares[None, :]).to(dtype)
                at = (index * BLOCK + tl.arange(0, BLOCK)[:, None]) * DIM + lane[None, :]
                tl.store(memory + at, dot(weighted, keys, cells.to(tl.float32) * own))
        for_q, for_k = tl.split(tl.reshape(held, (BLOCK, DEFERRED, 2)))
        change = beta * (v - _join_blocks(for_k, DIM))
        y = (_join_blocks(for_q, DIM) + change * (qk * q_scale * k_scale)) * DIM**-0.5
        y *= tl.rsqrt(tl.sum(y * y) / DIM + eps) * gains * silu(z)
        tl.store(out + (row * HEADS + head) * DIM + lane, y)

        tl.debug_barrier()
        tl.store(updates + turn * 2 * DIM + lane, k)
        tl.store(updates + turn * 2 * DIM + DIM + lane, change)
        shares = tl.where(entry == turn, 1.0, tl.where(turn == 0, 0.0, shares))
        own = tl.where(turn == 0, 1.0, own)
        tl.store(weights + entry, tl.where(entry == DEFERRED, own, shares))
    else:
        wait()
