"""Windowed attention over a ring of keys and values, with rope."""

import triton
import triton.language as tl
from torch import Tensor

from drama3_kernels.codec.frames import MAX_PACKET
from drama3_kernels.codec.history import INDEX, LENGTH, SLOT, START
from drama3_kernels.launch import block, launch, release, wait

_SHORT_CALL = 16  # frames
_PACKETS_AT_ONCE = 16  # a program for each frame would mostly exit, and yet take the card's time


@triton.jit
def _rotate(heads, lanes, inside, cos, sin, HALF: tl.constexpr):
    own = tl.load(heads + lanes, mask=inside, other=0.0)
    across = tl.where(lanes < HALF, lanes + HALF, lanes - HALF)
    partner = tl.load(heads + across, mask=inside, other=0.0)
    return (own.to(tl.float32) * cos + partner.to(tl.float32) * sin).to(own.dtype)


@triton.jit(do_not_specialize=["frames"])
def codec_attention(
    qkv, rotation, table, cache, out, frames,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, WINDOW: tl.constexpr, FIELDS: tl.constexpr,
    BLOCK_F: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_W: tl.constexpr,
):  # fmt: skip
    """One program takes one head of a whole packet, so it alone reads and writes that ring."""
    entries = tl.arange(0, BLOCK_F)
    lengths = tl.load(table + entries * FIELDS + LENGTH, mask=entries < frames, other=0)
    indices = tl.load(table + entries * FIELDS + INDEX, mask=entries < frames, other=0)
    opens = ((lengths > 0) & (indices == 0)).to(tl.int32)
    opened = tl.cumsum(opens)
    first, count = tl.program_id(1), tl.sum(opens)
    # The loop seldom repeats, and what is hoisted out of it takes registers.
    for packet in tl.range(first, count, tl.num_programs(1), num_stages=1, disable_licm=True):
        frame = tl.sum((opened <= packet).to(tl.int32))
        _attend_packet(
            qkv, rotation, table + frame * FIELDS, cache, out, frame,
            HEADS, HEAD_DIM, WINDOW, BLOCK_T, BLOCK_D, BLOCK_W,
        )  # fmt: skip


@triton.jit
def _attend_packet(
    qkv, rotation, fields, cache, out, frame,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, WINDOW: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_W: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = HEAD_DIM // 2
    WIDTH: tl.constexpr = HEADS * HEAD_DIM
    head = tl.program_id(0)
    length, start, slot = tl.load(fields + LENGTH), tl.load(fields + START), tl.load(fields + SLOT)
    times, places = tl.arange(0, BLOCK_T), tl.arange(0, BLOCK_W)
    lanes = tl.arange(0, BLOCK_D)[None, :]
    frames = (frame + times)[:, None]
    live = (times < length)[:, None] & (lanes < HEAD_DIM)
    filled = places < tl.minimum(start, WINDOW)
    keys_ring = cache + (slot.to(tl.int64) * 2 * HEADS + head) * (WINDOW * HEAD_DIM)
    values_ring = keys_ring + WINDOW * WIDTH

    wait()
    at, inside = places[:, None] * HEAD_DIM + lanes, filled[:, None] & (lanes < HEAD_DIM)
    old_keys = tl.load(keys_ring + at, mask=inside, other=0.0)
    old_values = tl.load(values_ring + at, mask=inside, other=0.0)
    turns = rotation + frames * HEAD_DIM + tl.where(lanes < HALF, lanes, lanes - HALF)
    cos = tl.load(turns, mask=live, other=0.0)
    sin = tl.load(turns + HALF, mask=live, other=0.0) * tl.where(lanes < HALF, -1.0, 1.0)
    own = qkv + frames * (3 * WIDTH) + head * HEAD_DIM
    queries = _rotate(own, lanes, live, cos, sin, HALF)
    keys = _rotate(own + WIDTH, lanes, live, cos, sin, HALF)
    values = tl.load(own + 2 * WIDTH + lanes, mask=live, other=0.0)
    release()

    SCALE: tl.constexpr = HEAD_DIM**-0.5
    age = times[:, None] + 1 + ((start - 1 - places) % WINDOW)[None, :]
    seen = filled[None, :] & (age < WINDOW)
    old = tl.where(seen, tl.dot(queries, old_keys.T) * SCALE, -float("inf"))
    gap = times[:, None] - times[None, :]
    new = tl.where((gap >= 0) & (gap < WINDOW), tl.dot(queries, keys.T) * SCALE, -float("inf"))
    peak = tl.maximum(tl.max(old, 1), tl.max(new, 1))[:, None]
    old, new = tl.exp(old - peak), tl.exp(new - peak)
    mixed = tl.dot(new.to(values.dtype), values, tl.dot(old.to(values.dtype), old_values))
    mixed /= (tl.sum(old, 1) + tl.sum(new, 1))[:, None]
    tl.store(out + frames * WIDTH + head * HEAD_DIM + lanes, mixed.to(values.dtype), mask=live)

    tl.debug_barrier()  # every thread has read the ring
    spots = ((start + times) % WINDOW)[:, None] * HEAD_DIM + lanes
    newest = live & (times >= length - WINDOW)[:, None]
    tl.store(keys_ring + spots, keys, mask=newest)
    tl.store(values_ring + spots, values, mask=newest)


def attend(qkv: Tensor, rotation: Tensor, table: Tensor, cache: Tensor) -> Tensor:
    _, _, heads, window, head_dim = cache.shape
    out = qkv.new_empty(len(qkv), heads * head_dim)
    frames = len(table)
    short = frames <= _SHORT_CALL
    launch(
        codec_attention, (heads, min(frames, _PACKETS_AT_ONCE)),
        qkv, rotation, table, cache, out, frames,
        HEADS=heads, HEAD_DIM=head_dim, WINDOW=window, FIELDS=table.shape[1],
        BLOCK_F=_SHORT_CALL if short else max(256, block(frames)),
        BLOCK_T=_SHORT_CALL if short else MAX_PACKET,
        BLOCK_D=_dot_size(head_dim), BLOCK_W=_dot_size(window), num_warps=4,
    )  # fmt: skip
    return out


def _dot_size(size: int) -> int:
    return max(16, triton.next_power_of_2(size))
