"""The sine that Snake and rope use."""

import triton
import triton.language as tl

from drama3_kernels.launch import INTERPRETED


@triton.jit
def fast_sin(angle):
    """The hardware's sine: good to 1e-6 within a turn, and to a few 1e-7 of a larger angle."""
    if INTERPRETED:
        return tl.sin(angle)
    else:
        code: tl.constexpr = "sin.approx.ftz.f32 $0, $1;"
        return tl.inline_asm_elementwise(code, "=f,f", [angle], tl.float32, True, 1)


@triton.jit
def _round_to_bf16(x):
    """To nearest even, in integers: the interpreter's own cast rounds unlike the GPU's."""
    bits = x.to(tl.int32, bitcast=True)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def _sin(angle, quarters: tl.constexpr):
    """Of `angle` plus so many quarter turns. Float64 keeps the reduction exact for any take."""
    turns = angle.to(tl.float64) * tl.full((), 0.15915494309189535, tl.float64) + quarters / 4
    return fast_sin((turns - tl.floor(turns + 0.5)).to(tl.float32) * 6.283185307179586)


@triton.jit
def rope_terms(position, frequencies):
    """The cosines and sines of a position, rounded to bf16 as the codec was trained."""
    angles = position.to(tl.float32) * frequencies
    return _round_to_bf16(_sin(angles, 1)), _round_to_bf16(_sin(angles, 0))
