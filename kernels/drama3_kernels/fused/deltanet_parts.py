"""Device functions that decode and prompt DeltaNet share."""

import triton
import triton.language as tl

from drama3_kernels import operands

DEFERRED = tl.constexpr(operands.DEFERRED)
L2_EPS = tl.constexpr(1e-6)
KEPT = tl.constexpr(3)  # earlier inputs that the convolution reads


@triton.jit
def part_start(part, head, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr):
    """Where a value head's q, k, v or z (part 0 to 3) starts in a row of the projection."""
    key_head = head // (HEADS // KEY_HEADS)
    keys, values = part * KEY_HEADS + key_head, 2 * KEY_HEADS + (part - 2) * HEADS + head
    return tl.where(part < 2, keys, values) * DIM


@triton.jit
def history_row(position, DIM: tl.constexpr):
    """Where the input at `position`, which is at least -KEPT, starts in a head's history."""
    return (position + KEPT) % KEPT * 3 * DIM


@triton.jit
def log_decay(a, rate, bias):
    x = a.to(tl.float32) + bias
    return -rate * tl.where(x > 20.0, x, tl.log(1.0 + tl.exp(x)))
