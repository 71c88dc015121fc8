"""`W x` for a step of several rows: by our kernel or by cuBLAS, whichever tuning found faster."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from drama3_kernels.fused import tiles
from drama3_kernels.fused.eviction import read_once
from drama3_kernels.fused.primitives import dot, prefetch, silu
from drama3_kernels.launch import blocks, hand_over, is_compiling, launch

_PREFETCH_BYTES = 4 << 20  # of weights, fetched into L2 while the short kernel before runs
_GATED_BLOCK = 1024


@triton.jit(do_not_specialize=["rows", "ahead"])
def _matmul(
    x_tiles, weight_tiles, weight, out, rows, outputs, inputs, depth, ahead,
    GATED: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
    WHOLE: tl.constexpr,
):  # fmt: skip
    read_once()
    first_row, first_output = tl.program_id(0) * ROWS, tl.program_id(1) * OUTPUTS
    row, output = first_row + tl.arange(0, ROWS), first_output + tl.arange(0, OUTPUTS)
    start = tl.program_id(2) * depth
    if WHOLE:  # the program holds all its weights before its input exists
        tile = weight_tiles.load([first_output, start])
        hand_over(False)
        acc = dot(tile, tl.trans(x_tiles.load([first_row, start])))
    else:
        if ahead > 0 and tl.program_id(0) == 0:
            prefetch(weight + tl.minimum(output, outputs - 1) * inputs + start, ahead)
        hand_over(False)
        acc = tl.zeros((OUTPUTS, ROWS), tl.float32)
        for column in range(start, start + depth, DEPTH):
            tile = weight_tiles.load([first_output, column])
            acc = dot(tile, tl.trans(x_tiles.load([first_row, column])), acc)
    acc = tl.trans(acc)
    if GATED:
        gate, up = tl.split(tl.reshape(acc, (ROWS, OUTPUTS // 2, 2)))
        acc = silu(gate) * up
        output = first_output // 2 + tl.arange(0, OUTPUTS // 2)
        outputs = outputs // 2
    at = (tl.program_id(2) * rows + row[:, None]) * outputs + output[None, :]
    tl.store(out + at, acc, (row[:, None] < rows) & (output[None, :] < outputs))


@triton.jit
def _activate(both, out, size, BLOCK: tl.constexpr):
    pair = tl.program_id(0) * 2 * BLOCK + tl.arange(0, 2 * BLOCK)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    hand_over(False)
    gate, up = tl.split(tl.reshape(tl.load(both + pair, pair < 2 * size), (BLOCK, 2)))
    tl.store(out + at, silu(gate.to(tl.float32)) * up.to(tl.float32), at < size)


def matmul(x: Tensor, weight: Tensor, kind: str) -> Tensor:
    """[parts, T, N]. Kind `split` gives float32 partial sums; `plain` and `gated` one part."""
    (rows, inputs), outputs = x.shape, len(weight)
    tile = tiles.pick(kind, outputs, inputs, rows)
    width = outputs // 2 if kind == "gated" else outputs
    out = x.new_empty(tile.splits, rows, width, dtype=torch.float32 if kind == "split" else x.dtype)
    if tile == tiles.LIBRARY:
        _by_cublas(x, weight, out[0])
        return out
    depth = inputs // tile.splits
    share = _PREFETCH_BYTES // (outputs * tile.splits) // 256 * 256
    launch(
        _matmul, (blocks(rows, tile.rows), blocks(outputs, tile.outputs), tile.splits),
        TensorDescriptor.from_tensor(x, [tile.rows, tile.depth]),
        TensorDescriptor.from_tensor(weight, [tile.outputs, tile.depth]),
        weight, out, rows, outputs, inputs, depth, min(depth * weight.element_size(), share),
        kind == "gated", tile.outputs, tile.rows, tile.depth, tile.depth == depth, **tile.options,
    )  # fmt: skip
    return out


def _by_cublas(x: Tensor, weight: Tensor, out: Tensor) -> None:
    """cuBLAS keeps a workspace for each stream: graphs captured on one must not run at once."""
    product = out if out.shape[1] == len(weight) else x.new_empty(len(x), len(weight))
    if not is_compiling():
        widen = {} if product.dtype == x.dtype else {"out_dtype": product.dtype}
        torch.mm(x, weight.T, **widen, out=product)  # type: ignore[call-overload]
    if product is not out:
        grid = (blocks(out.numel(), _GATED_BLOCK),)
        launch(_activate, grid, product, out, out.numel(), _GATED_BLOCK)
