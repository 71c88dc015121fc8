"""The mixture of experts: five launches for several rows, three for one."""

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from drama3_kernels.batch import Batch
from drama3_kernels.fused import tiles
from drama3_kernels.fused.dense import lone_row
from drama3_kernels.fused.fp8_moe.blackwell import flashinfer_experts
from drama3_kernels.fused.fp8_moe.experts import experts_down, experts_up
from drama3_kernels.fused.fp8_moe.one_row import row_down, row_up
from drama3_kernels.fused.fp8_moe.routing import SHARED_BLOCK, norm_and_quantize, route
from drama3_kernels.fused.matmul import matmul
from drama3_kernels.fused.matvec import matvec
from drama3_kernels.fused.norm import stream_arguments
from drama3_kernels.fused.tile_candidates import up_stages
from drama3_kernels.launch import block, blocks, launch
from drama3_kernels.operands import FP8_BLOCK, MoeWeights, Norm, Stream, in_blocks


def moe(stream: Stream, norm: Norm, weights: MoeWeights, batch: Batch) -> Stream:
    if (row := lone_row(stream)) is not None:
        return _one_row(row, norm, weights)
    (experts, width, inner), shared = weights.down.shape, weights.shared_down.shape[1]
    if shared % 64:
        raise ValueError(f"the GPU kernels need a shared expert width of 64 n, not {shared}")
    rows, top_k, dense = stream.shape[0], weights.top_k, weights.front.dtype
    pairs = top_k * rows

    def most_jobs(tile: tiles.Tile) -> int:
        active = min(experts, pairs)
        return active if rows <= tile.rows else active + (pairs - active) // tile.rows

    def new(dtype: torch.dtype, *shape: int) -> Tensor:
        return norm.gain.new_empty(shape, dtype=dtype)

    residual, x = new(torch.float32, rows, width), new(dense, rows, width)
    x_fp8, x_scales = (
        new(weights.up.dtype, rows, width),
        new(torch.float32, rows, width // FP8_BLOCK),
    )
    counts = new(torch.int32, block(2 * experts))
    launch(
        norm_and_quantize, (rows,), residual, x, x_fp8, x_scales, counts, norm.gain, norm.eps,
        len(counts), **stream_arguments(stream),
    )  # fmt: skip

    front = matmul(x, weights.front, "split")
    if tiles.pick("moe", experts, width, rows) == tiles.LIBRARY:
        return Stream(residual, flashinfer_experts(x_fp8, x_scales, front, weights, batch.slots))
    lists = counts, new(torch.int32, experts, rows)
    shares, shared_inner = new(torch.float32, pairs), new(dense, rows, shared)
    launch(
        route, (rows, 1 + blocks(shared, SHARED_BLOCK.value)), front, batch.slots, *lists, shares,
        shared_inner, rows, front.shape[2], len(front), shared, experts, top_k, block(top_k),
        block(experts), num_warps=1,
    )  # fmt: skip

    tile = tiles.pick("experts_up", inner, width, rows)
    middle = new(weights.up.dtype, pairs, inner), new(torch.float32, pairs, inner // FP8_BLOCK)
    up = in_blocks(weights.up).flatten(0, 1)
    launch(
        experts_up, (inner // FP8_BLOCK, most_jobs(tile)), x_fp8, x_scales,
        TensorDescriptor.from_tensor(up, [1, 1, FP8_BLOCK, FP8_BLOCK]), weights.up,
        weights.up_scale, *middle, *lists, rows, width, inner, experts, block(experts), tile.rows,
        up_stages(tile), **tile.options,
    )  # fmt: skip

    tile = tiles.pick("experts_down", width, inner, rows)
    out, span = new(dense, top_k + 1, rows, width), tile.outputs * tile.splits
    programs = blocks(rows, tile.rows) * width // FP8_BLOCK + most_jobs(tile) * width // span
    down = TensorDescriptor.from_tensor(weights.down.flatten(0, 1), [tile.outputs, FP8_BLOCK])
    launch(
        experts_down, (programs,), *middle, down, weights.down_scale, shared_inner,
        weights.shared_down, out, *lists, shares, rows, width, inner, shared, experts,
        block(experts), top_k, span, tile.outputs, tile.rows, tile.stages, **tile.options,
    )  # fmt: skip
    return Stream(residual, out)


def _one_row(residual: Tensor, norm: Norm, weights: MoeWeights) -> Stream:
    (experts, width, inner), shared = weights.down.shape, weights.shared_down.shape[1]
    sizes, top_k = (width, inner, shared, experts, block(experts)), weights.top_k
    front = matvec(residual, weights.front, torch.float32, (norm,))
    middle, out = residual.new_empty(top_k, inner), torch.empty_like(residual)
    fine = tl.float32 if weights.front.dtype == torch.float32 else tl.float16

    tile = tiles.pick("row_up", inner, width, 1)
    launch(
        row_up, (inner // tile.outputs, top_k), residual, norm.gain, norm.eps, front,
        weights.up, weights.up_scale, middle, *sizes, tile.outputs,
        block(width), fine, *in_blocks(weights.up).stride()[2:4], tile.threads, one_row=True,
        **tile.options,
    )  # fmt: skip
    tile = tiles.pick("row_down", width, top_k * inner, 1)
    launch(
        row_down, (width // tile.outputs,), residual, middle, front, weights.down,
        weights.down_scale, weights.shared_down, out, *sizes, top_k, block(top_k), tile.outputs,
        block(inner), block(shared), fine, tile.threads, one_row=True, **tile.options,
    )  # fmt: skip
    return Stream(out)
