"""Codes to the transformer's input."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from drama3_kernels.codec.history import CODES, INDEX, START
from drama3_kernels.codec.layers import Codebooks
from drama3_kernels.codec.sine import rope_terms
from drama3_kernels.launch import launch, release, wait


@triton.jit
def codec_embed(
    vectors, bounds, frequencies, table, out, rotation,
    BOOKS: tl.constexpr, WIDTH: tl.constexpr, HALF: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_H: tl.constexpr,
):  # fmt: skip
    wait()
    release()
    frame = tl.program_id(0)
    fields = table + frame * (CODES + BOOKS)
    lanes = tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for book in tl.static_range(BOOKS):
        first, last = tl.load(bounds + book), tl.load(bounds + book + 1) - 1
        entry = first + tl.minimum(tl.maximum(tl.load(fields + CODES + book), 0), last - first)
        total += tl.load(vectors + entry * WIDTH + lanes, mask=lanes < WIDTH).to(tl.float32)
    tl.store(out + frame * WIDTH + lanes, total.to(out.dtype.element_ty), mask=lanes < WIDTH)

    pairs = tl.arange(0, BLOCK_H)
    position = tl.load(fields + START) + tl.load(fields + INDEX)
    cos, sin = rope_terms(position, tl.load(frequencies + pairs, mask=pairs < HALF, other=0.0))
    turns = rotation + frame * (2 * HALF) + pairs
    tl.store(turns, cos, mask=pairs < HALF)
    tl.store(turns + HALF, sin, mask=pairs < HALF)


def embed(books: Codebooks, table: Tensor) -> tuple[Tensor, Tensor]:
    width, half = books.vectors.shape[1], len(books.frequencies)
    out = books.vectors.new_empty(len(table), width)
    rotation = out.new_empty(len(table), 2, half, dtype=torch.float32)
    launch(
        codec_embed, (len(table),),
        books.vectors, books.bounds, books.frequencies, table, out, rotation,
        BOOKS=len(books.bounds) - 1, WIDTH=width, HALF=half,
        BLOCK=triton.next_power_of_2(width), BLOCK_H=triton.next_power_of_2(half), num_warps=4,
    )  # fmt: skip
    return out, rotation
