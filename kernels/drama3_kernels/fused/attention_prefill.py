"""Attention for prefill rows: store every row's key, then attend causally."""

import triton
import triton.language as tl

from drama3_kernels.fused.attention_parts import LOG2_E, load_past, load_rotated, rotation
from drama3_kernels.fused.columns import SLOT_PAGES
from drama3_kernels.fused.primitives import dot, sigmoid
from drama3_kernels.launch import hand_over, wait_once


@triton.jit(do_not_specialize=["outputs"])
def prepare_prefill(
    qkv, cache, queries, slots, decode_slots, positions, pages, outputs, q_gain, k_gain, eps, rope,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """One program for each KV head and row."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, row, channel = tl.program_id(0), tl.program_id(1), tl.arange(0, DIM)[None, :]
    is_prompt = tl.load(slots + row) > tl.load(decode_slots + row, row < outputs, 0)
    position, page = tl.load(positions + row), tl.load(pages + row).to(tl.int64)
    q_own, q_other = rotation(q_gain, rope, position, channel, HALF)
    k_own, k_other = rotation(k_gain, rope, position, channel, HALF)
    hand_over(False)
    if is_prompt:
        qkv += row * 2 * (HEADS + KV_HEADS) * DIM
        member = tl.arange(0, BLOCK)[:, None]
        head, key = (
            kv_head * GROUP + tl.minimum(member, GROUP - 1),
            qkv + (2 * HEADS + kv_head) * DIM,
        )
        v = tl.load(key + KV_HEADS * DIM + channel)
        q = load_rotated(qkv + head * DIM, channel, q_own, q_other, eps, DIM, HALF)
        k = load_rotated(key, channel, k_own, k_other, eps, DIM, HALF)
        tl.store(queries + (row * HEADS + head) * DIM + channel, q, member < GROUP)
        entry = cache + (page * KV_HEADS + kv_head) * 2 * DIM + channel
        tl.store(entry, k)
        tl.store(entry + DIM, v)


@triton.jit
def _attend(
    q, cache, pages, end, last_seen,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Softmax-weighted values of keys before `end`. Each query sees those up to `last_seen`."""
    top = tl.full((q.shape[0],), float("-inf"), tl.float32)
    mass, acc = tl.zeros((q.shape[0],), tl.float32), tl.zeros((q.shape[0], DIM), tl.float32)
    for first in range(0, end, KEYS):
        key = first + tl.arange(0, KEYS)
        keys, values = load_past(cache, pages, key, end, KV_HEADS, DIM)
        scores = dot(q, tl.trans(keys)) * (LOG2_E * DIM**-0.5)
        scores = tl.where(key[None, :] <= last_seen, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        acc = dot(weights.to(values.dtype), values, acc * shrink[:, None])
        top, mass = new_top, mass * shrink + tl.sum(weights, 1)
    return acc * (1.0 / mass)[:, None]


@triton.jit
def attend_prefill(
    out, qkv, cache, queries, segments, slots, positions, slot_table, slot_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """One program for each KV head and ROWS rows of a segment, with all the heads of its group."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, skipped = tl.program_id(0), tl.program_id(1) * ROWS
    segment = segments + 4 * (tl.num_programs(2) - 1 - tl.program_id(2))  # late rows take longest
    first, count = tl.load(segment) + skipped, tl.minimum(tl.load(segment + 1) - skipped, ROWS)
    if count > 0:
        pages = slot_table + tl.load(slots + first) * slot_stride + SLOT_PAGES
        start = tl.load(positions + first)
        lane, channel = tl.arange(0, ROWS * BLOCK)[:, None], tl.arange(0, DIM)[None, :]
        step = tl.minimum(lane // BLOCK, count - 1)
        row, head = first + step, kv_head * GROUP + tl.minimum(lane % BLOCK, GROUP - 1)
        at = (row * HEADS + head) * DIM + channel
        hand_over(False)
        values = _attend(
            tl.load(queries + at), cache + kv_head * 2 * DIM, pages, start + count,
            start + step, KV_HEADS, DIM, KEYS,
        )  # fmt: skip
        gate = tl.load(qkv + (row * 2 * (HEADS + KV_HEADS) + HEADS + head) * DIM + channel)
        real = (lane // BLOCK < count) & (lane % BLOCK < GROUP)
        tl.store(out + at, values * sigmoid(gate.to(tl.float32)), real)
    else:
        wait_once()
