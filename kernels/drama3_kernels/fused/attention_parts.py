"""Device functions that decode and prefill attention share."""

import triton
import triton.language as tl

from drama3_kernels.fused.primitives import inverse_rms

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def rotation(gain, rope, position, channel, HALF: tl.constexpr):
    """The factors of a channel and of its rope partner, with the norm's gains folded in."""
    partner = tl.where(channel < HALF, channel + HALF, channel - HALF)
    turns, angle = channel < 2 * HALF, rope + position * 2 * HALF + channel % HALF
    cos, sin = tl.load(angle, turns, 1.0), tl.load(angle + HALF, turns, 0.0)
    sin = tl.where(channel < HALF, -sin, sin)
    return cos * tl.load(gain + channel), sin * tl.load(gain + partner, turns, 0.0)


@triton.jit
def load_rotated(heads, channel, own, other, eps, DIM: tl.constexpr, HALF: tl.constexpr):
    """The heads that start at the given pointers, normalised and turned by `rotation`'s factors."""
    partner = tl.where(channel < HALF, channel + HALF, channel - HALF)
    x = tl.load(heads + channel).to(tl.float32)
    partners = tl.load(heads + partner, channel < 2 * HALF, 0.0).to(tl.float32)
    return (x * own + partners * other) * inverse_rms(x, DIM, eps)


@triton.jit
def load_past(cache, pages, key, end, KV_HEADS: tl.constexpr, DIM: tl.constexpr):
    """The keys and values at positions `key`, zero from `end` on. `cache` points at one KV head."""
    page = tl.load(pages + key, key < end, 0).to(tl.int64)
    at = cache + page[:, None] * (KV_HEADS * 2 * DIM) + tl.arange(0, DIM)[None, :]
    return tl.load(at, key[:, None] < end, 0.0), tl.load(at + DIM, key[:, None] < end, 0.0)
