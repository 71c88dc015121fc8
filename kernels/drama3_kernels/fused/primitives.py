"""Device functions that several kernels share."""

import triton
import triton.language as tl

from drama3_kernels.launch import INTERPRETED

FP8_BLOCK = tl.constexpr(128)


@triton.jit
def prefetch(pointers, size):
    """Starts moving `size` bytes (a multiple of 16) from each pointer into the L2 cache."""
    if not INTERPRETED:
        # Threads past the number of pointers hold copies of them, and stay out of it.
        count = tl.full(pointers.shape, pointers.shape[0], tl.int32)
        tl.inline_asm_elementwise(
            "{ .reg .pred p; mov.u32 $0, %tid.x; setp.lt.u32 p, $0, $3; "
            "setp.gt.and.s32 p, $2, 0, p; "
            "@p cp.async.bulk.prefetch.L2.global [$1], $2; }",
            "=&r,l,r,r",
            [pointers.to(tl.int64), tl.zeros(pointers.shape, tl.int32) + size, count],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def spread_like(x, pointers):
    """x, dealt out to threads the way a load from `pointers` would be. Nothing is loaded.

    Triton gives connected loads of one shape the same layout. Without this, a float32 vector gets
    a narrower one than the weights it multiplies, and the weights go through shared memory.
    """
    never = tl.program_id(2) < 0
    return tl.where(never, tl.load(pointers, never, 0.0).to(x.dtype), x)


@triton.jit
def computed_once(x):
    """A float32 x that Triton converts to other layouts instead of computing it again in each."""
    if not INTERPRETED:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, False, 1)
    return x


@triton.jit
def dot(a, b, acc=None):
    if INTERPRETED and a.dtype == tl.bfloat16:  # the interpreter has no bfloat16 arithmetic
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, acc, input_precision="tf32x3")


@triton.jit
def quantize(x, AXIS: tl.constexpr):
    """FP8 values and float32 scales, one for each run of x along AXIS."""
    scale = tl.maximum(tl.max(tl.abs(x), AXIS), 1e-10) * (1.0 / 448.0)
    x = x * tl.expand_dims(1.0 / scale, AXIS)
    if INTERPRETED:  # its cast loses the carry when it rounds up
        x = ((x.to(tl.int32, bitcast=True) + 0x80000) & -0x100000).to(tl.float32, bitcast=True)
    return x.to(tl.float8e4nv), scale


@triton.jit
def sigmoid(x):
    """Triton's own takes three times the instructions, to keep results under 1e-38."""
    if INTERPRETED:
        return tl.sigmoid(x)
    else:
        return tl.inline_asm_elementwise(
            "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;",
            "=f,f", [x * -1.4426950408889634], tl.float32, True, 1,
        )  # fmt: skip


@triton.jit
def silu(x):
    return x * sigmoid(x)


@triton.jit
def inverse_rms(x, size, eps):
    """Over the last axis, which is kept. Entries past `size` must be zero."""
    return tl.rsqrt(tl.sum(x * x, len(x.shape) - 1, keep_dims=True) / size + eps)


@triton.jit
def sum_parts(parts, stride, offsets, mask, PARTS: tl.constexpr):
    total = tl.load(parts + offsets, mask, 0.0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        total += tl.load(parts + part * stride + offsets, mask, 0.0).to(tl.float32)
    return total
