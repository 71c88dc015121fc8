"""Top-k and top-p sampling without a sort, one program a sampling row."""

import triton
import triton.language as tl
from torch import Tensor

from drama3_kernels.batch import Batch
from drama3_kernels.fused.columns import (
    SLOT_EPSILON,
    SLOT_REPETITION_AWARE,
    SLOT_ROW,
    SLOT_SEED,
    SLOT_TEMPERATURE,
    SLOT_TOP_K,
    SLOT_TOP_P,
    SLOT_WINDOW,
    WINDOW,
)
from drama3_kernels.fused.primitives import sum_parts
from drama3_kernels.launch import block, hand_over, launch
from drama3_kernels.operands import Vocabulary
from drama3_kernels.reference import sampling as rules

MIN_TEMPERATURE = tl.constexpr(rules.MIN_TEMPERATURE)
CODE_TOP_K = tl.constexpr(rules.CODE_TOP_K)
RESAMPLE = tl.constexpr(rules.RESAMPLE)
RESAMPLE_TEMPERATURE = tl.constexpr(rules.RESAMPLE_TEMPERATURE)
RESAMPLE_TOP_K = tl.constexpr(rules.RESAMPLE_TOP_K)
RESAMPLE_TOP_P = tl.constexpr(rules.RESAMPLE_TOP_P)
GOLDEN_RATIO = tl.constexpr(rules.GOLDEN_RATIO)
MIX_A = tl.constexpr(rules.MIX_A)
MIX_B = tl.constexpr(rules.MIX_B)


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * MIX_A
    x = (x ^ (x >> 15)) * MIX_B
    return x ^ (x >> 16)


@triton.jit
def _gumbel(header, position, stream, column):
    low = tl.load(header + SLOT_SEED).to(tl.uint32, bitcast=True)
    high = tl.load(header + SLOT_SEED + 1).to(tl.uint32, bitcast=True)
    first = _mix(_mix(low + GOLDEN_RATIO) ^ (position * 256 + stream).to(tl.uint32))
    second = _mix(_mix(first) + high)
    bits = _mix(_mix(column.to(tl.uint32) * GOLDEN_RATIO + first) ^ second)
    return -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23))


@triton.jit
def _better(key, column, scaled, other_key, other_column, other_scaled):
    mine = (key > other_key) | ((key == other_key) & (column < other_column))
    return (
        tl.where(mine, key, other_key),
        tl.where(mine, column, other_column),
        tl.where(mine, scaled, other_scaled),
    )


@triton.jit
def _add_both(a, b, other_a, other_b):
    return a + other_a, b + other_b


@triton.jit
def _pick(shifted, noise, column, temperature, top_k, top_p, keep_edge, epsilon):
    """The surviving column with the greatest noisy score, from logits whose maximum is 0.

    Survivors are a prefix of the ranking. So when the best remaining column fails the tests, so
    does everything ranked below it. Few rounds are needed: each about halves the remaining mass.
    """
    scaled = shifted / tl.maximum(temperature, MIN_TEMPERATURE)
    mass, keys = tl.exp(scaled), scaled + noise
    total = tl.sum(mass)
    allowed = tl.where(top_p < 1.0, top_p * total, float("inf"))
    chosen, failed = 0, True
    while failed:
        _, chosen, score = tl.reduce((keys, column, scaled), 0, _better)
        above = (scaled > score) | ((scaled == score) & (column < chosen))
        rank, before = tl.reduce((above.to(tl.int32), tl.where(above, mass, 0.0)), 0, _add_both)
        own = tl.exp(score)
        before += tl.where(keep_edge, 0.0, own)
        failed = (rank > 0) & ((rank >= top_k) | (before > allowed) | (own < epsilon * total))
        keys = tl.where(above, keys, float("-inf"))
    return chosen


@triton.jit(do_not_specialize=["codebook"])
def _sample(
    logits, part_size, row_size, logit_rows, slots, positions, labels, sampled, slot_table,
    slot_stride, codebook, TOKEN: tl.constexpr, EOS: tl.constexpr, START: tl.constexpr,
    CODES: tl.constexpr, BOOKS: tl.constexpr, PARTS: tl.constexpr, COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    index, column = tl.program_id(0), tl.arange(0, BLOCK)
    row = tl.load(logit_rows + index)
    header = slot_table + tl.load(slots + row, row >= 0, 0) * slot_stride
    position = tl.load(positions + row, row >= 0, 0)
    temperature = tl.load(header + SLOT_TEMPERATURE).to(tl.float32, bitcast=True)
    top_p = tl.load(header + SLOT_TOP_P).to(tl.float32, bitcast=True)
    epsilon = tl.load(header + SLOT_EPSILON).to(tl.float32, bitcast=True)
    top_k, plain = tl.load(header + SLOT_TOP_K), epsilon == 0.0
    noise = _gumbel(header, position, codebook, column)
    hand_over(EARLY)
    if row >= 0:
        ended = tl.load(labels + row * BOOKS) == CODES
        raw = sum_parts(logits, part_size, index * row_size + column, column < COLUMNS, PARTS)
        # Whatever the logits hold, the search ends and its result indexes a table.
        raw = tl.where(tl.abs(raw) < 1e30, raw, -1e30)
        raw = tl.where(column < COLUMNS, raw, float("-inf"))
        shifted = raw - tl.max(raw)
        if TOKEN:
            window = tl.load(header + SLOT_WINDOW + tl.arange(0, WINDOW))
            watchful = tl.load(header + SLOT_REPETITION_AWARE) != 0
            code = _pick(shifted, noise, column, temperature, top_k, top_p, plain, epsilon) - 1
            seen = window == tl.where(code < 0, tl.where(plain, -2, EOS), START + code)
            if watchful & (tl.max(seen.to(tl.int32)) > 0):
                # Without noise, the likeliest column wins.
                again = tl.where(plain, _gumbel(header, position, RESAMPLE, column), 0.0)
                code = -1 + _pick(
                    shifted, again, column, RESAMPLE_TEMPERATURE, RESAMPLE_TOP_K, RESAMPLE_TOP_P,
                    True, 0.0,
                )  # fmt: skip
            ended = code < 0
            token = tl.where(ended, EOS, START + code)
            tl.store(sampled + index * (1 + BOOKS), token)
            tl.store(header + SLOT_ROW, token)
            tl.store(header + SLOT_WINDOW + (position + 1) % WINDOW, token)
        else:
            capped = tl.where(plain, tl.minimum(top_k, CODE_TOP_K), top_k)
            code = _pick(shifted, noise, column, temperature, capped, top_p, False, 0.0)
        tl.store(labels + row * BOOKS + codebook, tl.where(ended, CODES, code))
        code = tl.where(ended, 0, code)
        tl.store(sampled + index * (1 + BOOKS) + 1 + codebook, code)
        tl.store(header + SLOT_ROW + 1 + codebook, code)


def sample(logits: Tensor, batch: Batch, codebook: int, vocabulary: Vocabulary) -> None:
    parts, outputs, width = logits.shape
    columns = 1 + vocabulary.codes if codebook == 0 else width
    launch(
        _sample, (outputs,), logits, outputs * width, width, batch.logit_rows, batch.slots,
        batch.positions, batch.labels, batch.sampled, batch.slot_table, batch.slot_table.stride(0),
        codebook, codebook == 0, vocabulary.eos, vocabulary.semantic_start, vocabulary.codes,
        batch.labels.shape[1], parts, columns, block(columns), len(batch.rows) == 1,
        one_row=len(batch.rows) == 1, num_warps=16 if columns > 2048 else 4,
    )  # fmt: skip
