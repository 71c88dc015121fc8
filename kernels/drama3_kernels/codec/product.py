"""Device functions for one tile of a causal convolution, as an implicit matrix product."""

import triton
import triton.language as tl

from drama3_kernels.codec.history import INDEX, LENGTH, locate
from drama3_kernels.codec.sine import fast_sin
from drama3_kernels.launch import release, wait


@triton.jit
def _load_weights(
    weight, first_column, depth, inside, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, CHANNELS: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """[BLOCK_K, BLOCK_N] of a weight [OUTPUTS, DEPTH], zero outside it."""
    if TMA:
        block = weight.load([first_column, depth])
    else:
        columns = first_column + tl.arange(0, BLOCK_N)
        at = weight + columns[:, None] * DEPTH + tl.arange(0, BLOCK_K)[None, :] + depth
        if OUTPUTS % BLOCK_N == 0 and CHANNELS % BLOCK_K == 0:
            block = tl.load(at)
        else:
            block = tl.load(at, mask=(columns < OUTPUTS)[:, None] & inside[None, :], other=0.0)
    return block.T


@triton.jit
def product(
    x, x_tiles, weight, more_weight, history, table,
    first_time, first_column, height, steps, dilation,
    CHANNELS: tl.constexpr, OUTPUTS: tl.constexpr, TAPS: tl.constexpr, FIELDS: tl.constexpr,
    NORM_EPS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, MORE_N: tl.constexpr,
    BLOCK_K: tl.constexpr, ONE_FRAME: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """A tile of W x, and the MORE_N columns after it: Triton's tiles are powers of two.

    A tile whose inputs all lie in one packet reads them through the descriptor `x_tiles`, if there
    is one. Any other gathers each step from the signal or from its stream's history.
    """
    PARTS: tl.constexpr = (CHANNELS + BLOCK_K - 1) // BLOCK_K
    DEPTH: tl.constexpr = TAPS * CHANNELS
    times = first_time + tl.arange(0, BLOCK_M)
    if not ONE_FRAME:
        times = tl.minimum(times, height - 1)
    reach = (TAPS - 1) * dilation
    if TAPS == 1:
        fresh = x + times * CHANNELS
    else:
        frame = first_time // steps if ONE_FRAME else times // steps
        fields, offsets = table + frame * FIELDS, times - frame * steps
        step, fresh, old = locate(x, history, fields, times, offsets, steps, reach, CHANNELS)
    lanes = tl.arange(0, BLOCK_K)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    more = tl.zeros((BLOCK_M, MORE_N if MORE_N else 1), tl.float32)
    gram = tl.zeros((BLOCK_M, BLOCK_M), tl.float32)
    direct = False
    if x_tiles is not None:
        if TAPS == 1:
            direct = True
        else:
            head = table + first_time // steps * FIELDS
            first_step = tl.load(head + INDEX) * steps + first_time % steps
            packet_steps = tl.load(head + LENGTH) * steps
            direct = (first_step >= reach) & (first_step + BLOCK_M <= packet_steps)
    wait()
    if direct:
        if x_tiles is not None:
            for part in range(TAPS * PARTS):
                tap = part // PARTS
                channel = (part - tap * PARTS) * BLOCK_K
                inputs = x_tiles.load([first_time - (TAPS - 1 - tap) * dilation, channel])
                total = tl.dot(inputs, weight.load([first_column, part * BLOCK_K]).T, total)
                if MORE_N:
                    rest = more_weight.load([first_column + BLOCK_N, part * BLOCK_K])
                    more = tl.dot(inputs, rest.T, more)
    else:
        for part in range(TAPS * PARTS):
            tap = part // PARTS
            channel = (part - tap * PARTS) * BLOCK_K
            if TAPS == 1:
                source = fresh + channel
            else:
                back = (TAPS - 1 - tap) * dilation
                source = tl.where(back <= step, fresh, old) + (channel - back * CHANNELS)
                if CHANNELS % 8 == 0:  # Triton 3.8 loses the alignment, and loads value by value
                    source = tl.multiple_of(source, 16)
            at = source[:, None] + lanes[None, :]
            if CHANNELS % BLOCK_K == 0:
                inside = lanes < BLOCK_K
                inputs = tl.load(at)
            else:
                inside = channel + lanes < CHANNELS
                inputs = tl.load(at, mask=inside[None, :], other=0.0)
            depth = tap * CHANNELS + channel
            block = _load_weights(
                weight, first_column, depth, inside, BLOCK_N, BLOCK_K, OUTPUTS, DEPTH, CHANNELS, TMA
            )
            total = tl.dot(inputs, block, total)
            if MORE_N:
                more = tl.dot(inputs, more_weight.load([first_column + BLOCK_N, depth]).T, more)
            if NORM_EPS is not None:
                # Only products may read `inputs`. With any other reader, Triton (3.6 and 3.8)
                # gives it one buffer too few and refills it while wgmma is still reading.
                gram = tl.dot(inputs, inputs.T, gram)
    release()
    if NORM_EPS is not None:
        diagonal = tl.arange(0, BLOCK_M)[:, None] == tl.arange(0, BLOCK_M)[None, :]
        factors = tl.rsqrt(tl.sum(tl.where(diagonal, gram, 0.0), 1) / CHANNELS + NORM_EPS)[:, None]
        total, more = total * factors, more * factors
    return total, more


@triton.jit
def per_column(vector, first_column, BLOCK_N: tl.constexpr, OUTPUTS: tl.constexpr):
    columns = first_column + tl.arange(0, BLOCK_N)
    return tl.load(vector + columns, mask=columns < OUTPUTS, other=0.0)


@triton.jit
def snake_terms(snake, first_column, BLOCK_N: tl.constexpr, OUTPUTS: tl.constexpr):
    alpha = per_column(snake, first_column, BLOCK_N, OUTPUTS)
    return alpha, per_column(snake + OUTPUTS, first_column, BLOCK_N, OUTPUTS)


@triton.jit
def apply_snake(y, terms):
    alpha, inverse = terms
    sine = fast_sin(y * alpha[None, :])
    return y + sine * sine * inverse[None, :]


@triton.jit
def places(
    first_time, first_column, height,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """A tile's offsets in a signal [height, WIDTH], and which of them are inside it."""
    times = (first_time + tl.arange(0, BLOCK_M))[:, None]
    columns = (first_column + tl.arange(0, BLOCK_N))[None, :]
    return times * WIDTH + columns, (times < height) & (columns < WIDTH)
