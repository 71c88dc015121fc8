"""The experts' block-FP8 products (W8A8) for a step of several rows.

Weights lie on the matrix unit's M axis and an expert's rows on N, which is what compiles to
`wgmma` on Hopper and `tcgen05` on Blackwell. Each 128-deep partial sum gets its float32 scales.
An expert's rows go ROWS at a time, and its last few in the narrowest tile that holds them.

`experts_down` waits for one expert at a time, not for all of `experts_up`, so weights stream
without a pause between the two. That cannot deadlock: a dependent launch starts only once every
program of the kernel before it has started.
"""

import triton
import triton.language as tl

from drama3_kernels.fused.primitives import FP8_BLOCK, dot, quantize, silu
from drama3_kernels.launch import hand_over, release, wait

_NARROWEST = tl.constexpr(16)
_WIDTHS = tl.constexpr(3)  # of tiles, each half the one before


@triton.constexpr_function
def _left_to_narrower(rows):
    """How many rows a tile of this width leaves to the narrower ones."""
    return rows // 2 if rows > _NARROWEST.value else 0


@triton.jit
def _up_tile(
    x, x_scales, weight_tiles, weight_scales, out, out_scales, members, first, count, rows, top,
    WIDTH: tl.constexpr, INNER: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    STEPS: tl.constexpr = WIDTH // FP8_BLOCK
    BLOCKS: tl.constexpr = INNER // FP8_BLOCK
    lane, member = tl.arange(0, FP8_BLOCK), first + tl.arange(0, ROWS)
    pair = tl.load(members + member, member < count, 0)
    row = pair % rows
    inputs = x + row[None, :] * WIDTH + lane[:, None]
    up, gate = tl.zeros((FP8_BLOCK, ROWS), tl.float32), tl.zeros((FP8_BLOCK, ROWS), tl.float32)
    for step in range(STEPS):
        scale, column = tl.load(x_scales + row * STEPS + step), step * FP8_BLOCK
        up_scale = tl.load(weight_scales + step)
        gate_scale = tl.load(weight_scales + BLOCKS * STEPS + step)
        up_tile = weight_tiles.load([top, column])
        gate_tile = weight_tiles.load([top + INNER, column])
        values = tl.load(inputs + column, member[None, :] < count, 0.0)
        up += tl.dot(up_tile, values) * (scale * up_scale)[None, :]
        gate += tl.dot(gate_tile, values) * (scale * gate_scale)[None, :]
    inner, inner_scale = quantize(silu(gate) * up, 0)
    tl.store(out + pair[None, :] * INNER + lane[:, None], inner, member[None, :] < count)
    tl.store(out_scales + pair * BLOCKS, inner_scale, member < count)


@triton.jit(do_not_specialize=["rows"])
def experts_up(
    x, x_scales, weight_tiles, weight_scales, out, out_scales, counts, active, members, rows,
    WIDTH: tl.constexpr, INNER: tl.constexpr, EXPERTS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Program (block, n) quantises one block of `silu(gate) * up` of the nth active expert.

    It then adds 1 to `counts[EXPERTS + 1 + expert]`.
    """
    part = tl.program_id(0)
    hand_over(False)
    expert = tl.load(active + tl.program_id(1))
    if tl.program_id(1) < tl.load(counts + EXPERTS):
        count, first = tl.load(counts + expert), 0
        block = expert * 2 * (INNER // FP8_BLOCK) + part
        weight_scales += block * (WIDTH // FP8_BLOCK)
        for halvings in tl.static_range(_WIDTHS):
            if ROWS >> halvings >= _NARROWEST:
                while count - first > _left_to_narrower(ROWS >> halvings):
                    _up_tile(
                        x, x_scales, weight_tiles, weight_scales, out + part * FP8_BLOCK,
                        out_scales + part, members + expert * rows, first, count, rows,
                        block * FP8_BLOCK, WIDTH, INNER, ROWS >> halvings,
                    )  # fmt: skip
                    first += ROWS >> halvings
        tl.debug_barrier()
        tl.atomic_add(counts + EXPERTS + 1 + expert, 1, sem="release")


@triton.jit
def _down_tile(
    x, x_scales, weight_tiles, weight_scales, out, members, shares, first, count, top,
    WIDTH: tl.constexpr, INNER: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    STEPS: tl.constexpr = INNER // FP8_BLOCK
    member = first + tl.arange(0, ROWS)
    pair = tl.load(members + member, member < count, 0)
    share = tl.load(shares + pair)
    inputs = x + pair[None, :] * INNER + tl.arange(0, FP8_BLOCK)[:, None]
    acc = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for step in range(STEPS):
        scale = tl.load(x_scales + pair * STEPS + step) * tl.load(weight_scales + step)
        tile = weight_tiles.load([top, step * FP8_BLOCK])
        values = tl.load(inputs + step * FP8_BLOCK, member[None, :] < count, 0.0)
        acc += tl.dot(tile, values) * scale[None, :]
    at = pair[None, :] * WIDTH + tl.arange(0, OUTPUTS)[:, None]
    tl.store(out + at, acc * share[None, :], member[None, :] < count)


@triton.jit
def _shared_tile(
    x, weight, out, rows,
    WIDTH: tl.constexpr, SHARED: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    DEPTH: tl.constexpr = 64
    row, output = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[None, :], tl.arange(0, OUTPUTS)
    weights = weight + output[:, None] * SHARED + tl.arange(0, DEPTH)[None, :]
    inputs = x + row * SHARED + tl.arange(0, DEPTH)[:, None]
    acc = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for column in range(0, SHARED, DEPTH):
        acc = dot(tl.load(weights + column), tl.load(inputs + column, row < rows, 0.0), acc)
    tl.store(out + row * WIDTH + output[:, None], acc, row < rows)


@triton.jit(do_not_specialize=["rows"])
def experts_down(
    x, x_scales, weight_tiles, weight_scales, shared_x, shared_weight, out, counts, active,
    members, shares, rows, WIDTH: tl.constexpr, INNER: tl.constexpr, SHARED: tl.constexpr,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Fills `out` [TOP_K + 1, rows, WIDTH]. Axis 1 starts with the shared expert's programs."""
    STEPS: tl.constexpr = INNER // FP8_BLOCK
    output, job = tl.program_id(0) * OUTPUTS, tl.program_id(1) - tl.cdiv(rows, ROWS)
    release()
    # The routing is older than `experts_up`, which releases only after its own wait.
    if job < 0:
        place, weight = out + TOP_K * rows * WIDTH + output, shared_weight + output * SHARED
        _shared_tile(shared_x, weight, place, rows, WIDTH, SHARED, OUTPUTS, ROWS)
    else:
        expert = tl.load(active + job)
        if job < tl.load(counts + EXPERTS):
            count, first, top = tl.load(counts + expert), 0, expert * WIDTH + output
            while tl.atomic_add(counts + EXPERTS + 1 + expert, 0, sem="acquire") < STEPS:
                pass
            for halvings in tl.static_range(_WIDTHS):
                if ROWS >> halvings >= _NARROWEST:
                    while count - first > _left_to_narrower(ROWS >> halvings):
                        _down_tile(
                            x, x_scales, weight_tiles, weight_scales + top // FP8_BLOCK * STEPS,
                            out + output, members + expert * rows, shares, first, count, top,
                            WIDTH, INNER, OUTPUTS, ROWS >> halvings,
                        )  # fmt: skip
                        first += ROWS >> halvings
    if (tl.program_id(0) == 0) & (tl.program_id(1) == tl.num_programs(1) - 1):
        wait()
