"""Gated DeltaNet: one launch for decode rows, four for prefill rows."""

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from drama3_kernels.batch import SEGMENT_ROWS, Batch
from drama3_kernels.fused import tiles
from drama3_kernels.fused.deltanet_decode import deltanet_decode
from drama3_kernels.fused.deltanet_prefill import (
    convolve_segments,
    gate_prefill,
    scan_segments,
    solve_segments,
)
from drama3_kernels.launch import block, blocks, launch, require_power_of_two
from drama3_kernels.operands import DeltaNetState, DeltaNetWeights

_GATED_HEADS = 32


def deltanet(u: Tensor, weights: DeltaNetWeights, state: DeltaNetState, batch: Batch) -> Tensor:
    heads, dim, outputs = weights.value_heads, weights.value_dim, len(batch.decode_slots)
    require_power_of_two(linear_value_head_dim=dim)
    if weights.key_dim != dim or len(weights.conv) != 4:
        raise ValueError("the GPU kernels need equal DeltaNet head sizes and a convolution of 4")
    out, sizes = u.new_empty(len(u), heads * dim), (weights.key_heads, heads, dim)
    # The scan often leaves most of the card free, so it goes first and decode rows beside it.
    if batch.has_prefills:
        _prefill(out, u, weights, state, batch)

    tile = tiles.pick("deltanet", dim, dim, outputs)
    if state.memory.dtype == torch.float32:  # it takes twice the room
        tile = tile._replace(outputs=16, warps=8, stages=1)
    memories = TensorDescriptor.from_tensor(state.memory.view(-1, dim), [dim, dim])
    launch(
        deltanet_decode, (heads, outputs), out, u, memories, *state, batch.decode_slots,
        batch.positions, weights.conv, weights.decay_rate, weights.dt_bias, *weights.norm,
        int(batch.has_prefills), *sizes, tile.outputs, len(u) == 1, tile.depth > 0,
        one_row=len(u) == 1, **tile.options,
    )  # fmt: skip

    if batch.has_prefills:
        each = min(_GATED_HEADS, block(heads))
        launch(
            gate_prefill, (blocks(heads, each), len(u)), out, u, batch.slots, batch.decode_slots,
            outputs, *weights.norm, *sizes, each,
        )  # fmt: skip
    return out


def _prefill(
    out: Tensor, u: Tensor, weights: DeltaNetWeights, state: DeltaNetState, batch: Batch
) -> None:
    """All but the gated norm."""
    heads, dim, channels = weights.value_heads, weights.value_dim, weights.conv.shape[1]
    segments, sizes = len(batch.segments), (weights.key_heads, heads, dim)
    mixed = u.new_empty(len(u), channels)
    tile = tiles.pick("convolve", channels, dim, len(u))
    launch(
        convolve_segments, (channels // dim, SEGMENT_ROWS // tile.rows, segments), mixed, u,
        state.history, batch.segments, batch.prefills, batch.positions, weights.conv, *sizes,
        tile.rows, 2 * tile.warps, **tile.options,
    )  # fmt: skip
    squares = u.new_empty(segments, heads, 2, SEGMENT_ROWS, SEGMENT_ROWS)
    scratch = squares, u.new_empty(segments, heads, 2, SEGMENT_ROWS, dtype=torch.float32), mixed, u
    launch(
        solve_segments, (heads, segments), *scratch, batch.segments, weights.decay_rate,
        weights.dt_bias, *sizes,
    )  # fmt: skip
    tile = tiles.pick("scan", dim, dim, len(u))
    launch(
        scan_segments, (dim // tile.outputs, heads, len(batch.prefills)), out, *scratch, *state,
        batch.segments, batch.prefills, batch.slots, batch.positions, *sizes, tile.outputs,
        **tile.options,
    )  # fmt: skip
