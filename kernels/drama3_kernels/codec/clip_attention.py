"""The encoder's attention: long packets, whose keys and values go through their rings."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from drama3_kernels.codec import frames
from drama3_kernels.codec.history import INDEX, LENGTH, SLOT, START
from drama3_kernels.codec.layers import Attention
from drama3_kernels.codec.sine import rope_terms
from drama3_kernels.launch import block, blocks, launch, release, wait

_QUERIES = 64


@triton.jit
def _store_rotated(source, target, cos, sin, inside, HALF: tl.constexpr):
    low, high = tl.load(source, mask=inside), tl.load(source + HALF, mask=inside)
    tl.store(target, (low * cos - high * sin).to(low.dtype), mask=inside)
    tl.store(target + HALF, (high * cos + low * sin).to(low.dtype), mask=inside)


@triton.jit(do_not_specialize=["steps"])
def codec_rotate(
    qkv, frequencies, table, cache, queries, steps,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, CAPACITY: tl.constexpr, FIELDS: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_P: tl.constexpr,
):  # fmt: skip
    """Applies rope to one step, and puts its keys and values in their rings."""
    HALF: tl.constexpr = HEAD_DIM // 2
    WIDTH: tl.constexpr = HEADS * HEAD_DIM
    time = tl.program_id(0)
    fields = table + time // steps * FIELDS
    if tl.load(fields + LENGTH) == 0:
        return
    position = (tl.load(fields + START) + tl.load(fields + INDEX)) * steps + time % steps
    heads, pairs = tl.arange(0, BLOCK_H)[:, None], tl.arange(0, BLOCK_P)[None, :]
    inside = (heads < HEADS) & (pairs < HALF)
    cos, sin = rope_terms(position, tl.load(frequencies + pairs, mask=pairs < HALF, other=0.0))
    rings = tl.load(fields + SLOT) * 2 * HEADS + heads
    keys = cache + (rings * CAPACITY + position % CAPACITY) * HEAD_DIM + pairs
    lanes = heads * HEAD_DIM + pairs
    own = qkv + time * (3 * WIDTH) + lanes
    wait()
    release()
    low = tl.load(own + 2 * WIDTH, mask=inside)
    high = tl.load(own + 2 * WIDTH + HALF, mask=inside)
    _store_rotated(own, queries + time * WIDTH + lanes, cos, sin, inside, HALF)
    _store_rotated(own + WIDTH, keys, cos, sin, inside, HALF)
    tl.store(keys + CAPACITY * WIDTH, low, mask=inside)
    tl.store(keys + CAPACITY * WIDTH + HALF, high, mask=inside)


@triton.jit(do_not_specialize=["height", "steps"])
def codec_clip_attention(
    queries, table, cache, out, height, steps,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, WINDOW: tl.constexpr, CAPACITY: tl.constexpr,
    FIELDS: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """One head of a run of steps, a packet at a time.

    Blocks of keys start at fixed positions of a clip, and one that a query cannot see leaves its
    sums as they are. So a result does not depend on where its packet lies in the call.
    """
    WIDTH: tl.constexpr = HEADS * HEAD_DIM
    SCALE: tl.constexpr = HEAD_DIM**-0.5 * 1.4426950408889634
    head, time = tl.program_id(0), tl.program_id(1) * BLOCK_Q
    if tl.load(table + time // steps * FIELDS + LENGTH) == 0:
        return
    times, lanes = time + tl.arange(0, BLOCK_Q), tl.arange(0, BLOCK_D)[None, :]
    at = times[:, None] * WIDTH + head * HEAD_DIM + lanes
    stop = tl.minimum(time + BLOCK_Q, height)
    wait()
    release()
    while time < stop:
        fields = table + time // steps * FIELDS
        length, start = tl.load(fields + LENGTH) * steps, tl.load(fields + START) * steps
        origin = (time // steps - tl.load(fields + INDEX)) * steps
        end = tl.where(length == 0, stop, tl.minimum(origin + length, stop))
        live = ((times >= time) & (times < end))[:, None] & (lanes < HEAD_DIM) & (length > 0)
        asking = tl.load(queries + at, mask=live, other=0.0)
        positions = times - origin + start
        ring = cache + (tl.load(fields + SLOT) * 2 * HEADS + head) * (CAPACITY * HEAD_DIM)
        oldest = tl.maximum(time - origin + start - WINDOW + 1, 0) // BLOCK_K
        newest = tl.where(length == 0, 0, tl.cdiv(end - origin + start, BLOCK_K))
        peak = tl.full((BLOCK_Q,), -1e30, tl.float32)
        total = tl.zeros((BLOCK_Q,), tl.float32)
        mixed = tl.zeros((BLOCK_Q, BLOCK_D), tl.float32)
        for part in range(oldest, newest):
            places = part * BLOCK_K + tl.arange(0, BLOCK_K)
            spots = (part * BLOCK_K % CAPACITY + tl.arange(0, BLOCK_K))[:, None] * HEAD_DIM + lanes
            # Past the packet's end a ring holds another clip's values, which may not be finite.
            written = (places < start + length)[:, None] & (lanes < HEAD_DIM)
            keys = tl.load(ring + spots, mask=written, other=0.0)
            values = tl.load(ring + CAPACITY * WIDTH + spots, mask=written, other=0.0)
            age = positions[:, None] - places[None, :]
            scores = tl.dot(asking, keys.T) * SCALE
            scores = tl.where((age >= 0) & (age < WINDOW), scores, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
            total = total * fade + tl.sum(weights, 1)
            mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None])
            peak = higher
        tl.store(out + at, (mixed / total[:, None]).to(out.dtype.element_ty), mask=live)
        time = end


def attend_clips(layer: Attention, qkv: Tensor, table: Tensor, cache: Tensor) -> Tensor:
    _, _, heads, capacity, head_dim = cache.shape
    height, steps = len(qkv), len(qkv) // len(table)
    queries, out = (qkv.new_empty(height, heads * head_dim) for _ in range(2))
    sizes: dict[str, Any] = {
        "HEADS": heads,
        "HEAD_DIM": head_dim,
        "CAPACITY": capacity,
        "FIELDS": table.shape[1],
    }
    launch(
        codec_rotate, (height,), qkv, layer.frequencies, table, cache, queries, steps, **sizes,
        BLOCK_H=block(heads), BLOCK_P=block(head_dim // 2), num_warps=2,
    )  # fmt: skip
    launch(
        codec_clip_attention, (heads, blocks(height, _QUERIES)),
        queries, table, cache, out, height, steps, **sizes, WINDOW=layer.window,
        BLOCK_Q=_QUERIES, BLOCK_K=frames.KEY_BLOCK, BLOCK_D=max(16, block(head_dim)),
        num_warps=4, num_stages=3,
    )  # fmt: skip
    return out
