"""From rows to the inputs of the backbone and the tower, one program a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from drama3_kernels.batch import Batch
from drama3_kernels.fused.columns import SLOT_PAGES, SLOT_ROW
from drama3_kernels.fused.norm import WARPS, stream_arguments, stream_sum
from drama3_kernels.fused.primitives import inverse_rms
from drama3_kernels.launch import block, hand_over, launch
from drama3_kernels.operands import Embeddings, Norm, Stream


@triton.jit
def _sum_codes(
    row, code_table, column, mask,
    FIRST: tl.constexpr, END: tl.constexpr, CODES: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    total = tl.zeros(column.shape, tl.float32)
    for book in tl.static_range(FIRST, END):
        at = (book * CODES + tl.load(row + 1 + book)) * WIDTH + column
        total += tl.load(code_table + at, mask, 0.0).to(tl.float32)
    return total


@triton.jit(do_not_specialize=["outputs"])
def _embed(
    out, token_table, code_table, rows, decode_slots, positions, pages, slot_table, slot_stride,
    outputs, START: tl.constexpr, CODES: tl.constexpr, BOOKS: tl.constexpr, HEARD: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    index, column = tl.program_id(0), tl.arange(0, BLOCK)
    inside = column < WIDTH
    hand_over(False)
    slot = tl.load(decode_slots + index, index < outputs, 0)
    row = rows + index * (1 + BOOKS)
    if slot > 0:
        header, entry = slot_table + slot * slot_stride, tl.arange(0, SLOT_PAGES - SLOT_ROW)
        tl.store(row + entry, tl.load(header + SLOT_ROW + entry), entry <= BOOKS)
        tl.store(header + SLOT_PAGES + tl.load(positions + index), tl.load(pages + index))
        row = header + SLOT_ROW
    token = tl.load(row)
    audio = (token >= START) & (token < START + CODES)
    x = tl.load(token_table + token.to(tl.int64) * WIDTH + column, inside).to(tl.float32)
    x += _sum_codes(row, code_table, column, inside & audio, 1, HEARD, CODES, WIDTH)
    tl.store(out + index * WIDTH + column, x * tl.where(audio, HEARD**-0.5, 1.0), inside)


@triton.jit(do_not_specialize=["outputs"])
def _tower_input(
    out, final_gain, hidden_gain, label_gain, final_eps, hidden_eps, label_eps, label_table,
    code_table, rows, labels, decode_slots, slot_table, slot_stride, outputs, START: tl.constexpr,
    CODES: tl.constexpr, BOOKS: tl.constexpr, HEARD: tl.constexpr, EARLY: tl.constexpr,
    residual, pending, part_size, PARTS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    index, column = tl.program_id(0), tl.arange(0, BLOCK)
    inside = column < WIDTH
    final_gains = tl.load(final_gain + column, inside, 0.0)
    hidden_gains = tl.load(hidden_gain + column, inside, 0.0)
    label_gains = tl.load(label_gain + column, inside, 0.0)
    hand_over(EARLY)
    row, slot = rows + index * (1 + BOOKS), tl.load(decode_slots + index, index < outputs, 0)
    token = tl.load(row)
    audio = (token >= START) & (token < START + CODES)
    if slot > 0:
        row = slot_table + slot * slot_stride + SLOT_ROW
    label = tl.load(label_table + tl.load(labels + index * BOOKS) * WIDTH + column, inside, 0.0)
    label += _sum_codes(row, code_table, column, inside & audio, HEARD, BOOKS, CODES, WIDTH)
    x = stream_sum(residual, pending, part_size, index * WIDTH + column, inside, PARTS)
    x *= inverse_rms(x, WIDTH, final_eps) * final_gains
    x *= inverse_rms(x, WIDTH, hidden_eps) * hidden_gains
    out += index * 2 * WIDTH + column
    tl.store(out, label * inverse_rms(label, WIDTH, label_eps) * label_gains, inside)
    tl.store(out + WIDTH, x, inside)


def _sizes(tables: Embeddings) -> tuple[int, int, int, int]:
    band = tables.vocabulary
    return band.semantic_start, band.codes, len(tables.codes), 1 + tables.backbone_codebooks


def embed(batch: Batch, tables: Embeddings) -> Stream:
    width = tables.tokens.shape[1]
    out = tables.tokens.new_empty(len(batch.rows), width, dtype=torch.float32)
    launch(
        _embed, (len(out),), out, tables.tokens, tables.codes, batch.rows, batch.decode_slots,
        batch.positions, batch.pages, batch.slot_table, batch.slot_table.stride(0),
        len(batch.decode_slots), *_sizes(tables), width, block(width), one_row=len(out) == 1,
        num_warps=WARPS,
    )  # fmt: skip
    return Stream(out)


def tower_input(
    stream: Stream,
    final: Norm,
    hidden: Norm,
    label_norm: Norm,
    label_table: Tensor,
    batch: Batch,
    tables: Embeddings,
) -> Tensor:
    rows, width = stream.shape
    out = tables.tokens.new_empty(rows, 2 * width)
    launch(
        _tower_input, (rows,), out, final.gain, hidden.gain, label_norm.gain, final.eps,
        hidden.eps, label_norm.eps, label_table, tables.codes, batch.rows, batch.labels,
        batch.decode_slots, batch.slot_table, batch.slot_table.stride(0), len(batch.decode_slots),
        *_sizes(tables), rows == 1, one_row=rows == 1, **stream_arguments(stream),
    )  # fmt: skip
    return out
