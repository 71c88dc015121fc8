"""The experts' block-FP8 products (W8A8) for a step of several rows.

Weights lie on the matrix unit's M axis and an expert's rows on N, which is what compiles to
`wgmma` on Hopper and `tcgen05` on Blackwell. Each 128-deep partial sum gets its float32 scales.
A *job* is up to ROWS of one expert's rows, and runs in the narrowest tile that holds them.

`experts_down` waits for one expert at a time, not for all of `experts_up`, so weights stream
without a pause between the two. That cannot deadlock: a dependent launch starts only once every
program of the kernel before it has started.
"""

import triton
import triton.language as tl

from drama3_kernels.fused.eviction import read_once
from drama3_kernels.fused.primitives import FP8_BLOCK, dot, prefetch, quantize, silu
from drama3_kernels.launch import hand_over, release, wait_once

_NARROWEST = tl.constexpr(8)
_WIDTHS = tl.constexpr(3)  # of tiles, each half the one before
_PREFETCHED = tl.constexpr(64)  # experts: about as many as run at once


@triton.jit
def _takes(count, ROWS: tl.constexpr, HALVINGS: tl.constexpr):
    """Whether so many rows go in the tile that is ROWS halved HALVINGS times."""
    LAST: tl.constexpr = ROWS >> HALVINGS == _NARROWEST or HALVINGS == _WIDTHS - 1
    return (count <= ROWS >> HALVINGS) & (count > (0 if LAST else ROWS >> HALVINGS + 1))


@triton.jit
def _max_both(a, b, other_a, other_b):
    return tl.maximum(a, other_a), tl.maximum(b, other_b)


@triton.jit
def _find_job(counts, job, EXPERTS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr):
    """The job's expert, its count of rows, and the first and the number that are the job's."""
    expert = tl.arange(0, BLOCK)
    count = tl.load(counts + expert, expert < EXPERTS, 0)
    jobs = (count + ROWS - 1) // ROWS
    first = (job + jobs - tl.cumsum(jobs, 0)) * ROWS
    mine = (first >= 0) & (first < count)
    both = tl.where(mine, count * BLOCK + expert, 0)
    both, first = tl.reduce((both, tl.where(mine, first, 0)), 0, _max_both)
    return both % BLOCK, both // BLOCK, first, tl.minimum(both // BLOCK - first, ROWS)


@triton.jit
def _up_product(
    inputs, inside, x_scales, weight_tiles, weight_scales, block,
    STEPS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """One block of weight rows. Up and gate take turns, or 64 rows would not fit the registers."""
    acc = tl.zeros(inputs.shape, tl.float32)
    weight_scales += block * STEPS
    # A loop that names its stages loads the scales ahead too, and not only the product's operands.
    for step in tl.range(STEPS, num_stages=STAGES):
        scale = tl.load(x_scales + step) * tl.load(weight_scales + step)
        tile = tl.reshape(weight_tiles.load([block, step, 0, 0]), (FP8_BLOCK, FP8_BLOCK))
        acc += tl.dot(tile, tl.load(inputs + step * FP8_BLOCK, inside, 0.0)) * scale[None, :]
    return acc


@triton.jit
def _up_tile(
    x, x_scales, weight_tiles, weight_scales, out, out_scales, members, count, rows, block,
    WIDTH: tl.constexpr, INNER: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    STEPS: tl.constexpr = WIDTH // FP8_BLOCK
    BLOCKS: tl.constexpr = INNER // FP8_BLOCK
    lane, member = tl.arange(0, FP8_BLOCK), tl.arange(0, ROWS)
    pair = tl.load(members + member, member < count, 0)
    row = pair % rows
    inputs = x + row[None, :] * WIDTH + lane[:, None]
    operands = inputs, member[None, :] < count, x_scales + row * STEPS, weight_tiles, weight_scales
    up = _up_product(*operands, block, STEPS, STAGES)
    gate = _up_product(*operands, block + BLOCKS, STEPS, STAGES)
    inner, inner_scale = quantize(silu(gate) * up, 0)
    tl.store(out + pair[None, :] * INNER + lane[:, None], inner, member[None, :] < count)
    tl.store(out_scales + pair * BLOCKS, inner_scale, member < count)


@triton.jit(do_not_specialize=["rows"])
def experts_up(
    x, x_scales, weight_tiles, weight, weight_scales, out, out_scales, counts, members, rows,
    WIDTH: tl.constexpr, INNER: tl.constexpr, EXPERTS: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Program (part, job) quantises one block of the job's `silu(gate) * up`.

    It then adds the job's rows to `counts[EXPERTS + expert]`.
    """
    part, job = tl.program_id(0), tl.program_id(1)
    if job < min(_PREFETCHED, EXPERTS):
        # Memory idles until the routing is known, so fetch the first blocks of the first experts.
        weight_row = 2 * job * INNER + part * FP8_BLOCK + tl.arange(0, 1)
        prefetch(weight + weight_row * WIDTH, min(2 * FP8_BLOCK, WIDTH) * FP8_BLOCK)
    hand_over(False)
    expert, _, first, count = _find_job(counts, job, EXPERTS, BLOCK, ROWS)
    if count > 0:
        block = expert * 2 * (INNER // FP8_BLOCK) + part
        for halvings in tl.static_range(_WIDTHS):
            if ROWS >> halvings >= _NARROWEST:  # noqa: SIM102 (a static test)
                if _takes(count, ROWS, halvings):
                    _up_tile(
                        x, x_scales, weight_tiles, weight_scales, out + part * FP8_BLOCK,
                        out_scales + part, members + expert * rows + first, count, rows,
                        block, WIDTH, INNER, ROWS >> halvings, STAGES,
                    )  # fmt: skip
        tl.debug_barrier()
        tl.atomic_add(counts + EXPERTS + expert, count, sem="release")


@triton.jit
def _down_tiles(
    x, x_scales, weight_tiles, weight_scales, out, members, shares, count, done, due, top,
    WIDTH: tl.constexpr, INNER: tl.constexpr, SPAN: tl.constexpr, OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """SPAN outputs from weight row `top` on. The inputs are ready once `done` reaches `due`."""
    STEPS: tl.constexpr = INNER // FP8_BLOCK
    member = tl.arange(0, ROWS)
    pair = tl.load(members + member, member < count, 0)
    share = tl.load(shares + pair)
    while tl.atomic_add(done, 0, sem="acquire") < due:
        pass
    inputs = x + pair[None, :] * INNER + tl.arange(0, FP8_BLOCK)[:, None]
    out += pair[None, :] * WIDTH + tl.arange(0, OUTPUTS)[:, None]
    acc = tl.zeros((OUTPUTS, ROWS), tl.float32)
    # One loop, so that loads run ahead across tiles.
    for index in tl.range(SPAN // OUTPUTS * STEPS, num_stages=STAGES):
        output, step = index // STEPS * OUTPUTS, index - index // STEPS * STEPS
        scale = tl.load(weight_scales + (top + output) // FP8_BLOCK * STEPS + step)
        scales = tl.load(x_scales + pair * STEPS + step) * scale
        tile = weight_tiles.load([top + output, step * FP8_BLOCK])
        values = tl.load(inputs + step * FP8_BLOCK, member[None, :] < count, 0.0)
        acc += tl.dot(tile, values) * scales[None, :]
        if step == STEPS - 1:
            tl.store(out + output, acc * share[None, :], member[None, :] < count)
            acc = tl.zeros((OUTPUTS, ROWS), tl.float32)


@triton.jit
def _shared_tile(
    x, weight, out, rows, index, WIDTH: tl.constexpr, SHARED: tl.constexpr, ROWS: tl.constexpr
):  # fmt: skip
    DEPTH: tl.constexpr = 64
    PARTS: tl.constexpr = WIDTH // FP8_BLOCK
    row = index // PARTS * ROWS + tl.arange(0, ROWS)[None, :]
    output = index % PARTS * FP8_BLOCK + tl.arange(0, FP8_BLOCK)[:, None]
    weights = weight + output * SHARED + tl.arange(0, DEPTH)[None, :]
    inputs = x + row * SHARED + tl.arange(0, DEPTH)[:, None]
    acc = tl.zeros((FP8_BLOCK, ROWS), tl.float32)
    for column in range(0, SHARED, DEPTH):
        acc = dot(tl.load(weights + column), tl.load(inputs + column, row < rows, 0.0), acc)
    tl.store(out + row * WIDTH + output, acc, row < rows)


@triton.jit(do_not_specialize=["rows"])
def experts_down(
    x, x_scales, weight_tiles, weight_scales, shared_x, shared_weight, out, counts, members, shares,
    rows, WIDTH: tl.constexpr, INNER: tl.constexpr, SHARED: tl.constexpr, EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr, TOP_K: tl.constexpr, SPAN: tl.constexpr, OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Fills `out` [TOP_K + 1, rows, WIDTH]: the shared expert, then each job by SPAN outputs."""
    SPANS: tl.constexpr = WIDTH // SPAN
    read_once()  # in `experts_up` too, it slows the step
    release()
    index = tl.program_id(0) - tl.cdiv(rows, ROWS) * (WIDTH // FP8_BLOCK)
    # The routing is older than `experts_up`, which releases only after its own wait.
    if index < 0:
        place = out + TOP_K * rows * WIDTH
        _shared_tile(shared_x, shared_weight, place, rows, tl.program_id(0), WIDTH, SHARED, ROWS)
    else:
        expert, total, first, count = _find_job(counts, index // SPANS, EXPERTS, BLOCK, ROWS)
        output, due = index % SPANS * SPAN, total * (INNER // FP8_BLOCK)
        for halvings in tl.static_range(_WIDTHS):
            if ROWS >> halvings >= _NARROWEST:  # noqa: SIM102 (a static test)
                if _takes(count, ROWS, halvings):
                    _down_tiles(
                        x, x_scales, weight_tiles, weight_scales, out + output,
                        members + expert * rows + first, shares, count, counts + EXPERTS + expert,
                        due, expert * WIDTH + output, WIDTH, INNER, SPAN, OUTPUTS, ROWS >> halvings,
                        STAGES,
                    )  # fmt: skip
    wait_once()
