"""Device functions for one row's products, which instructions hold up as much as memory does.

A thread holds a *run* of neighbouring weights from each of a few weight rows.
"""

import triton
import triton.language as tl

from drama3_kernels.launch import INTERPRETED


@triton.constexpr_function
def _log2(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def widen(x):
    """To float32. Triton's own cast takes three instructions for two bfloat16 values."""
    if x.dtype == tl.bfloat16 and not INTERPRETED:
        code: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        return tl.inline_asm_elementwise(code, "=&r,=&r,r", [x], tl.float32, True, 2)
    else:
        return x.to(tl.float32)


@triton.jit
def _halves(x):
    halves = tl.reshape(x, (x.shape[0], x.shape[1], 2, x.shape[2] // 2))
    return tl.split(tl.permute(halves, (0, 1, 3, 2)))


@triton.jit
def _pairs(runs):
    """As tensors of two neighbours, which each thread already holds."""
    parts = (runs,)
    for _ in tl.static_range(_log2(runs.shape[2] // 2)):
        halves = ()
        for index in tl.static_range(len(parts)):
            halves += _halves(parts[index])
        parts = halves
    return parts


@triton.jit
def _multiply_add(a, b, c):
    if a.dtype == tl.float16 and not INTERPRETED:  # LLVM would pair the halves badly
        return tl.inline_asm_elementwise(
            "fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.float16, True, 2
        )
    else:
        return tl.fma(a, b, c)


@triton.jit
def run_products(weights, runs):
    """Float32 [rows, n]: weights [rows, n * run] times runs [1, n, run] of the same type.

    Even and odd products each add up in that type.
    """
    weights = tl.reshape(weights, (weights.shape[0], runs.shape[1], runs.shape[2]))
    left, right = _pairs(weights), _pairs(runs)
    sums = tl.zeros_like(left[0])
    for index in tl.static_range(len(left)):
        sums = _multiply_add(left[index], right[index], sums)
    return tl.sum(sums.to(tl.float32), 2)


@triton.jit
def row_sums(x, THREADS: tl.constexpr):
    """`tl.sum(x, 1)` with about one shuffle for each row that a thread holds, instead of five.

    At each level two threads swap half of their rows, and add up the half that each keeps.
    """
    ROWS: tl.constexpr = x.shape[0]
    SPAN: tl.constexpr = min(x.shape[1], THREADS)
    LEVELS: tl.constexpr = _log2(max(1, min(ROWS * SPAN // THREADS, SPAN)))
    x = tl.sum(tl.reshape(x, (ROWS, x.shape[1] // SPAN, SPAN)), 1)
    for level in tl.static_range(LEVELS - 1, -1, -1):
        top, bottom = tl.split(tl.permute(tl.reshape(x, (2, x.shape[0] // 2, SPAN)), (1, 2, 0)))
        keeps_bottom = (tl.arange(0, SPAN)[None, :] >> level) % 2 == 1
        sent = tl.where(keeps_bottom, top, bottom)
        sent = tl.reshape(sent, (top.shape[0], SPAN >> level + 1, 2, 1 << level))
        x = tl.where(keeps_bottom, bottom, top) + tl.reshape(tl.flip(sent, 2), top.shape)
    sums = tl.sum(tl.reshape(x, (ROWS >> LEVELS, SPAN >> LEVELS, 1 << LEVELS)), 1)
    return tl.reshape(tl.trans(sums), (ROWS,))
