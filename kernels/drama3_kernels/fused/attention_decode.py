"""Attention for decode rows: earlier keys in splits, then a merge that adds the row's own key."""

import triton
import triton.language as tl

from drama3_kernels.fused.attention_parts import LOG2_E, load_past, load_rotated, rotation
from drama3_kernels.fused.columns import SLOT_PAGES
from drama3_kernels.fused.primitives import dot
from drama3_kernels.launch import hand_over_unless, release, wait, wait_once


@triton.jit
def _split_size(position, KEYS: tl.constexpr, SPLITS: tl.constexpr):
    return tl.cdiv(position, SPLITS * KEYS) * KEYS


@triton.jit
def _attend_tile(q, keys, values, seen, top, masses, acc):
    """Keys lie on the matrix unit's M axis, so that the few heads of a group need no padding."""
    scores = tl.where(seen[:, None], dot(keys, q) * (LOG2_E * q.shape[0] ** -0.5), float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, 0, keep_dims=True))
    weights, shrink = tl.exp2(scores - new_top), tl.exp2(top - new_top)
    acc = dot(tl.trans(values), weights.to(values.dtype), acc * shrink)
    return new_top, masses * shrink + weights, acc


@triton.jit(do_not_specialize=["beside"])
def attend_past(
    qkv, cache, sums, log_masses, decode_slots, positions, slot_table, slot_stride, q_gain, k_gain,
    eps, rope, beside, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
    HALF: tl.constexpr, BLOCK: tl.constexpr, KEYS: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """One program for each KV head, split and row. It holds its first keys before q exists."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, split, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    slot, position = tl.load(decode_slots + row), tl.load(positions + row)
    size = _split_size(position, KEYS, SPLITS)
    start = split * size
    end = tl.minimum(start + size, position)
    if (slot > 0) & (start < end):
        pages = slot_table + slot * slot_stride + SLOT_PAGES
        cache += kv_head * 2 * DIM
        key = start + tl.arange(0, KEYS)
        keys, values = load_past(cache, pages, key, end, KV_HEADS, DIM)
        member, channel = tl.arange(0, BLOCK), tl.arange(0, DIM)[None, :]
        own, other = rotation(q_gain, rope, position, channel, HALF)
        head = kv_head * GROUP + tl.minimum(member, GROUP - 1)
        hand_over_unless(beside)
        heads = qkv + (row * 2 * (HEADS + KV_HEADS) + head[:, None]) * DIM
        q = tl.trans(load_rotated(heads, channel, own, other, eps, DIM, HALF).to(keys.dtype))
        top, masses, acc = _attend_tile(
            q, keys, values, key < end, tl.full((1, BLOCK), float("-inf"), tl.float32),
            tl.zeros((KEYS, BLOCK), tl.float32), tl.zeros((DIM, BLOCK), tl.float32),
        )  # fmt: skip
        for first in range(start + KEYS, end, KEYS):
            later = first + tl.arange(0, KEYS)
            more = load_past(cache, pages, later, end, KV_HEADS, DIM)
            top, masses, acc = _attend_tile(q, more[0], more[1], later < end, top, masses, acc)
        mass, at = tl.sum(masses, 0), (row * HEADS + head) * SPLITS + split
        mean = tl.trans(acc * (1.0 / mass)[None, :])
        tl.store(sums + at[:, None] * DIM + channel, mean, member[:, None] < GROUP)
        tl.store(log_masses + at, tl.reshape(top, (BLOCK,)) + tl.log2(mass), member < GROUP)
    wait_once()


@triton.jit
def merge_and_store(
    out, qkv, cache, sums, log_masses, decode_slots, positions, pages, q_gain, k_gain, eps, rope,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr,
    KEYS: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """One program for each head and row."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    release()
    head, row, channel = tl.program_id(0), tl.program_id(1), tl.arange(0, DIM)[None, :]
    slot, position = tl.load(decode_slots + row), tl.load(positions + row)
    if slot > 0:
        # `qkv` is older than `attend_past`, which releases only after its own wait.
        qkv += row * 2 * (HEADS + KV_HEADS) * DIM
        own, other = rotation(q_gain, rope, position, channel, HALF)
        q = load_rotated(qkv + head * DIM, channel, own, other, eps, DIM, HALF)
        own, other = rotation(k_gain, rope, position, channel, HALF)
        key = qkv + (2 * HEADS + head // GROUP) * DIM
        k = load_rotated(key, channel, own, other, eps, DIM, HALF)
        v = tl.load(key + KV_HEADS * DIM + channel)
        gate = tl.sigmoid(tl.load(qkv + (HEADS + head) * DIM + channel).to(tl.float32))
        score = tl.sum(q * k) * (LOG2_E * DIM**-0.5)
        entry = cache + (tl.load(pages + row).to(tl.int64) * KV_HEADS + head // GROUP) * 2 * DIM
        split = tl.arange(0, SPLITS)[:, None]
        used = split * _split_size(position, KEYS, SPLITS) < position
        at = (row * HEADS + head) * SPLITS + split
        wait()
        log_mass = tl.load(log_masses + at, used, float("-inf"))
        values = tl.load(sums + at * DIM + channel, used, 0.0)
        top = tl.maximum(tl.max(log_mass), score)
        weights, own_weight = tl.exp2(log_mass - top), tl.exp2(score - top)
        total = tl.sum(values * weights, 0, keep_dims=True) + v.to(tl.float32) * own_weight
        total *= gate / (tl.sum(weights) + own_weight)
        tl.store(out + (row * HEADS + head) * DIM + channel, total)
        if head % GROUP == 0:
            tl.store(entry + channel, k)
            tl.store(entry + DIM + channel, v)
    else:
        wait_once()
