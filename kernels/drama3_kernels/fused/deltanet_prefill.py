"""DeltaNet for prefill rows, in the chunked form of the gated delta rule.

Let G be the running sum of log decays in a segment, S the state before it, and
`L[i, j] = β_i exp(G_i - G_j) k_i·k_j` for j < i. The rows' changes to the state are then
`(I + L)⁻¹ β (v - exp(G) k Sᵀ)`. Only `scan_segments` needs S, so only it runs in sequence.
"""

import triton
import triton.language as tl

from drama3_kernels.fused.columns import SEGMENT_ROWS
from drama3_kernels.fused.deltanet_parts import (
    DEFERRED,
    KEPT,
    L2_EPS,
    history_row,
    log_decay,
    part_start,
)
from drama3_kernels.fused.primitives import dot, inverse_rms, silu
from drama3_kernels.launch import hand_over, wait_once


@triton.jit
def _load_inputs(u, past, position, offset, wanted, source, ROW: tl.constexpr, DIM: tl.constexpr):
    """Rows `offset` of a prefill that starts at `u` and `position`. Negative ones are history."""
    starts = tl.where(offset >= 0, u + offset * ROW, past + history_row(position + offset, DIM))
    if ROW % 8 == 0 and DIM % 8 == 0:  # Triton 3.8 loses a pointer's alignment in `where`
        starts = tl.multiple_of(starts, 16)
    exists = wanted & ((offset >= 0) | (source >= 0))
    return tl.load(starts[:, None] + tl.arange(0, DIM)[None, :], exists[:, None], 0.0)


@triton.jit
def convolve_segments(
    mixed, u, history, segments, prefills, positions, conv, KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, RUNS: tl.constexpr,
):  # fmt: skip
    """One program for each head of q, k or v, and ROWS rows of a segment. q and k get length 1.

    The rows are cut into RUNS. A thread follows one of them, and so loads each input once.
    """
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    ROW: tl.constexpr = CHANNELS + HEADS * DIM + 2 * HEADS
    RUN: tl.constexpr = ROWS // RUNS
    index, skipped = tl.program_id(0), tl.program_id(1) * ROWS
    segment = segments + 4 * tl.program_id(2)
    first, count, prefill = tl.load(segment), tl.load(segment + 1), tl.load(segment + 2)
    if skipped < count:
        start, source = tl.load(prefills + 4 * prefill + 2), tl.load(prefills + 4 * prefill + 3)
        position = tl.load(positions + first) - (first - start)
        step = skipped + tl.arange(0, RUNS) * RUN
        part = tl.minimum(index // KEY_HEADS, 2)
        head = tl.where(part < 2, index % KEY_HEADS * (HEADS // KEY_HEADS), index - 2 * KEY_HEADS)
        past = history + ((source.to(tl.int64) * HEADS + head) * KEPT * 3 + part) * DIM
        row = first + step[:, None]
        channel = tl.broadcast_to(index * DIM + tl.arange(0, DIM)[None, :], (RUNS, DIM))
        taps, inputs = (), ()  # type: tuple[tl.tensor, ...], tuple[tl.tensor, ...]
        for tap in tl.static_range(KEPT + 1):
            taps += (tl.load(conv + tap * CHANNELS + channel),)
        hand_over(False)
        for at in tl.static_range(KEPT):
            offset, own = first - start + step + at - KEPT, u + start * ROW + index * DIM
            inputs += (_load_inputs(own, past, position, offset, step < count, source, ROW, DIM),)
        for at in tl.static_range(RUN):
            inputs += (tl.load(u + (row + at) * ROW + channel, step[:, None] + at < count, 0.0),)
        for at in tl.static_range(RUN):
            total = inputs[at].to(tl.float32) * taps[0]
            for tap in tl.static_range(1, KEPT + 1):
                total += inputs[at + tap].to(tl.float32) * taps[tap]
            total = silu(total)
            total *= tl.where(part < 2, tl.rsqrt(tl.sum(total * total, 1) + L2_EPS), 1.0)[:, None]
            tl.store(mixed + (row + at) * CHANNELS + channel, total, step[:, None] + at < count)
    else:
        wait_once()


@triton.jit
def _inverse(lower, dtype: tl.constexpr):
    """`(I + lower)⁻¹`, by doubling its diagonal blocks; stable where a power series is not."""
    i, j = tl.arange(0, SEGMENT_ROWS)[:, None], tl.arange(0, SEGMENT_ROWS)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    for level in tl.static_range(1, 6):
        corner, known = tl.where((i ^ j) >> level == 1, lower, 0.0).to(dtype), inverse.to(dtype)
        inverse -= dot(dot(known, corner).to(dtype), known)
    return inverse


@triton.jit
def solve_segments(
    squares, decays, mixed, u, segments, decay_rate, dt_bias,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """One program a head and segment. `squares` gets `(I + L)⁻¹ β`, then each q's decayed scores.

    `decays` gets the decay from the segment's start to each row, then from each row to its end.
    """
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    GATES: tl.constexpr = CHANNELS + HEADS * DIM
    dtype: tl.constexpr = squares.dtype.element_ty
    # The inverse's entries are at most about 1, so float16 holds them, and more finely.
    fine: tl.constexpr = tl.float16 if dtype == tl.bfloat16 else dtype
    head, segment = tl.program_id(0), segments + 4 * tl.program_id(1)
    count = tl.load(segment + 1)
    if count > 0:
        step, item = tl.arange(0, SEGMENT_ROWS), tl.program_id(1) * HEADS + head
        row, real = tl.load(segment) + step, step < count
        # `u` is older than `convolve_segments`, which releases only after its own wait.
        gates = u + row * (GATES + 2 * HEADS) + GATES + head
        a, b = tl.load(gates, real, 0.0), tl.load(gates + HEADS, real, 0.0)
        logs = tl.where(
            real, log_decay(a, tl.load(decay_rate + head), tl.load(dt_bias + head)), 0.0
        )
        beta, running = tl.where(real, tl.sigmoid(b.to(tl.float32)), 0.0), tl.cumsum(logs, 0)
        i, j = step[:, None], step[None, :]
        between = tl.exp(tl.where(i >= j, running[:, None] - running[None, :], float("-inf")))
        rows = mixed + row[:, None] * CHANNELS + tl.arange(0, DIM)[None, :]
        hand_over(False)
        q = tl.load(rows + part_start(0, head, KEY_HEADS, HEADS, DIM), real[:, None], 0.0)
        k = tl.load(rows + part_start(1, head, KEY_HEADS, HEADS, DIM), real[:, None], 0.0)
        tl.store(decays + item * 2 * SEGMENT_ROWS + step, tl.exp(running))
        tl.store(decays + (item * 2 + 1) * SEGMENT_ROWS + step, tl.exp(tl.sum(logs) - running))
        square = squares + (item * 2 * SEGMENT_ROWS + i) * SEGMENT_ROWS + j
        tl.store(square + SEGMENT_ROWS * SEGMENT_ROWS, dot(q, tl.trans(k)) * between)
        lower = tl.where(i > j, dot(k, tl.trans(k)) * between * beta[:, None], 0.0)
        tl.store(square, _inverse(lower, fine) * beta[None, :])
    else:
        wait_once()


@triton.jit
def _store_history(
    history, u, position, rows, source, target, head,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """Stores the history after `rows` rows of the prefill that starts at `u` and `position`."""
    ROW: tl.constexpr = (2 * KEY_HEADS + 2 * HEADS) * DIM + 2 * HEADS
    lane, target = tl.arange(0, DIM), target.to(tl.int64) * HEADS + head
    tap, part = tl.arange(0, 16) // 4, tl.arange(0, 16) % 4
    wanted = (tap < KEPT) & (part < 3)
    past = history + (source.to(tl.int64) * HEADS + head) * KEPT * 3 * DIM + part * DIM
    start = u + part_start(part, head, KEY_HEADS, HEADS, DIM)
    kept = _load_inputs(start, past, position, rows - KEPT + tap, wanted, source, ROW, DIM)
    tl.debug_barrier()  # a short prefill reads the history that it overwrites
    at = (target * KEPT * 3 + part) * DIM + history_row(position + rows - KEPT + tap, DIM)
    tl.store(history + at[:, None] + lane[None, :], kept, wanted[:, None])


@triton.jit
def scan_segments(
    out, squares, decays, mixed, u, memory, history, updates, weights, segments, prefills, slots,
    positions, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    VALUES: tl.constexpr,
):  # fmt: skip
    """One program for VALUES of a head's values and a prefill. `gate_prefill` finishes `out`.

    It works on transposes, which keeps S in registers.
    """
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    ROW: tl.constexpr = CHANNELS + HEADS * DIM + 2 * HEADS
    STATE: tl.constexpr = HEADS * DIM * DIM
    dtype: tl.constexpr = squares.dtype.element_ty
    first_value, head = tl.program_id(0) * VALUES, tl.program_id(1)
    prefill, value = prefills + 4 * tl.program_id(2), first_value + tl.arange(0, VALUES)
    segment = tl.load(prefill)
    end = segment + tl.load(prefill + 1)
    if segment < end:
        prefill_start, source = tl.load(prefill + 2), tl.load(prefill + 3)
        lane, step = tl.arange(0, DIM), tl.arange(0, SEGMENT_ROWS)
        cells = memory + (head * DIM + value[:, None]) * DIM + lane[None, :]
        state = tl.load(cells + source.to(tl.int64) * STATE, source >= 0, 0.0).to(tl.float32)
        slot, first = tl.load(slots + prefill_start), prefill_start
        if first_value == 0:  # `convolve_segments`, the only other reader of these, has ended
            inputs, position, rows = u + first * ROW, tl.load(positions + first), 0
            for each in tl.range(segment, end + 1, num_stages=1):
                rows += tl.load(segments + 4 * each + 1, each < end, 0)
                target = tl.load(segments + 4 * each + 3, each < end, slot)
                if target >= 0:
                    _store_history(
                        history, inputs, position, rows, source, target, head, KEY_HEADS, HEADS, DIM
                    )
            # Decoding starts with nothing deferred.
            own, entry = slot.to(tl.int64) * HEADS + head, tl.arange(0, 2 * DEFERRED)
            tl.store(updates + own * DEFERRED * 2 * DIM + tl.arange(0, DEFERRED * 2 * DIM), 0.0)
            tl.store(weights + own * 2 * DEFERRED + entry, tl.where(entry == DEFERRED, 1.0, 0.0))
        hand_over(False)
        while segment < end:
            # A run of segments up to a snapshot or the end: all but its last are full.
            last = segment
            while (tl.load(segments + 4 * last + 3) < 0) & (last + 1 < end):
                last += 1
            stop = tl.load(segments + 4 * last) + tl.load(segments + 4 * last + 1)
            for index in range(last + 1 - segment):
                item, row = (
                    (segment + index) * HEADS + head,
                    first + index * SEGMENT_ROWS + step[:, None],
                )
                heads, real = mixed + row * CHANNELS + lane[None, :], row < stop
                q = tl.load(heads + part_start(0, head, KEY_HEADS, HEADS, DIM), real, 0.0)
                k = tl.load(heads + part_start(1, head, KEY_HEADS, HEADS, DIM), real, 0.0)
                values = mixed + row * CHANNELS + value[None, :]
                v = tl.load(values + part_start(2, head, KEY_HEADS, HEADS, DIM), real, 0.0)
                square = (
                    squares
                    + (item * 2 * SEGMENT_ROWS + step[:, None]) * SEGMENT_ROWS
                    + step[None, :]
                )
                solve, seen = tl.load(square), tl.load(square + SEGMENT_ROWS * SEGMENT_ROWS)
                decay = decays + item * 2 * SEGMENT_ROWS
                since, until = tl.load(decay + step), tl.load(decay + SEGMENT_ROWS + step)
                whole, before = tl.load(decay + SEGMENT_ROWS - 1), state.to(dtype)
                error = tl.trans(v).to(tl.float32) - dot(before, tl.trans(k)) * since[None, :]
                y = dot(before, tl.trans(q)) * since[None, :]
                change = dot(error.to(dtype), tl.trans(solve))
                y = tl.trans(dot(change.to(dtype), tl.trans(seen), y)) * DIM**-0.5
                state = dot((change * until[None, :]).to(dtype), k, state * whole)
                tl.store(out + (row * HEADS + head) * DIM + value[None, :], y, real)
            segment, first, snapshot = last + 1, stop, tl.load(segments + 4 * last + 3)
            if snapshot >= 0:
                tl.store(cells + snapshot.to(tl.int64) * STATE, state)
        tl.store(cells + slot.to(tl.int64) * STATE, state)
    else:
        wait_once()


@triton.jit(do_not_specialize=["outputs"])
def gate_prefill(
    out, u, slots, decode_slots, outputs, gain, eps,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The gated norm, in place: one program for BLOCK heads of a row."""
    ROW: tl.constexpr = (2 * KEY_HEADS + 2 * HEADS) * DIM + 2 * HEADS
    head, row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.program_id(1)
    lane = tl.arange(0, DIM)[None, :]
    is_prefill = tl.load(slots + row) > tl.load(decode_slots + row, row < outputs, 0)
    real, at = is_prefill & (head < HEADS), out + (row * HEADS + head) * DIM + lane
    # `u` is older than the kernels that still run.
    z = tl.load(u + row * ROW + (2 * KEY_HEADS + HEADS + head) * DIM + lane, real, 0.0)
    gates = silu(z.to(tl.float32)) * tl.load(gain + lane)
    hand_over(False)
    y = tl.load(at, real, 0.0).to(tl.float32)
    tl.store(at, y * inverse_rms(y, DIM, eps) * gates, real)
