"""The encoder's search for codes, through every codebook in one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from drama3_kernels.codec.history import LENGTH
from drama3_kernels.codec.layers import Quantizer
from drama3_kernels.launch import block, launch, release, wait

_CODES_AT_A_TIME = 1024


@triton.jit
def codec_quantize(
    latent, projections, biases, directions, vectors, bounds, table, out,
    BOOKS: tl.constexpr, CODES: tl.constexpr, WIDTH: tl.constexpr, NARROW: tl.constexpr,
    FIELDS: tl.constexpr, BLOCK_W: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    frame = tl.program_id(0)
    if tl.load(table + frame * FIELDS + LENGTH) == 0:
        return
    lanes, axes = tl.arange(0, BLOCK_W)[None, :], tl.arange(0, BLOCK_N)[:, None]
    wait()
    release()
    rest = tl.load(latent + frame * WIDTH + lanes, mask=lanes < WIDTH, other=0.0)
    for book in range(BOOKS):
        first, end = tl.load(bounds + book), tl.load(bounds + book + 1)
        own = book * NARROW + axes
        inside = (axes < NARROW) & (lanes < WIDTH)
        weight = tl.load(projections + own * WIDTH + lanes, mask=inside, other=0.0)
        query = tl.load(biases + own, mask=axes < NARROW, other=0.0)
        query += tl.sum(weight * rest, 1, keep_dims=True)
        # A score that is not a number never wins, so the choice stays inside the codebook.
        best = tl.full((BLOCK_C,), -float("inf"), tl.float32)
        choices = tl.zeros((BLOCK_C,), tl.int32) + first
        start = first
        while start < end:
            entries = start + tl.arange(0, BLOCK_C)
            listed = (axes < NARROW) & (entries < end)[None, :]
            units = tl.load(directions + axes * CODES + entries[None, :], mask=listed, other=0.0)
            scores = tl.sum(units * query, 0)
            better = (scores > best) & (entries < end)
            best, choices = tl.where(better, scores, best), tl.where(better, entries, choices)
            start += BLOCK_C
        entry = tl.min(tl.where(best == tl.max(best), choices, end - 1))
        tl.store(out + frame * BOOKS + book, entry - first)
        rest -= tl.load(vectors + entry * WIDTH + lanes, mask=lanes < WIDTH, other=0.0)


def quantize(layer: Quantizer, latent: Tensor, table: Tensor) -> Tensor:
    books, narrow, width = layer.projections.shape
    out = latent.new_empty(len(latent), books, dtype=torch.int32)
    launch(
        codec_quantize, (len(latent),),
        latent, layer.projections, layer.biases, layer.directions, layer.vectors, layer.bounds,
        table, out,
        BOOKS=books, CODES=len(layer.vectors), WIDTH=width, NARROW=narrow, FIELDS=table.shape[1],
        BLOCK_W=block(width), BLOCK_N=block(narrow), BLOCK_C=_CODES_AT_A_TIME, num_warps=8,
    )  # fmt: skip
    return out
