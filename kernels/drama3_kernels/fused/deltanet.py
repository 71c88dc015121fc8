"""Gated DeltaNet: one launch for decode rows, three for prefill rows."""

import torch
from torch import Tensor

from drama3_kernels.batch import SEGMENT_ROWS, Batch
from drama3_kernels.fused import tiles
from drama3_kernels.fused.deltanet_decode import deltanet_decode
from drama3_kernels.fused.deltanet_prefill import convolve_segments, scan_segments, solve_segments
from drama3_kernels.launch import launch, require_power_of_two
from drama3_kernels.operands import DEFERRED, DeltaNetState, DeltaNetWeights

_CONVOLVED_ROWS = 32


def deltanet(u: Tensor, weights: DeltaNetWeights, state: DeltaNetState, batch: Batch) -> Tensor:
    heads, dim, outputs = weights.value_heads, weights.value_dim, len(batch.decode_slots)
    require_power_of_two(linear_value_head_dim=dim)
    if weights.key_dim != dim or len(weights.conv) != 4:
        raise ValueError("the GPU kernels need equal DeltaNet head sizes and a convolution of 4")
    out = u.new_empty(len(u), heads * dim)
    gates, sizes = (
        (weights.conv, weights.decay_rate, weights.dt_bias),
        (weights.key_heads, heads, dim),
    )

    tile = tiles.pick("recurrence", dim, dim, outputs)
    if state.memory.dtype == torch.float32:  # it takes twice the registers
        tile = tile._replace(outputs=tile.outputs // 2, warps=min(8, 2 * tile.warps))
    rows = max(16, dim // DEFERRED, tile.outputs)
    launch(
        deltanet_decode, (heads, outputs), out, u, *state, batch.decode_slots, batch.positions,
        *gates, *weights.norm, *sizes, rows, len(u) == 1, tile.depth, **tile.options,
    )  # fmt: skip

    if batch.has_prefills:
        segments, channels = len(batch.segments), weights.conv.shape[1]
        mixed = u.new_empty(len(u), channels)
        launch(
            convolve_segments, (channels // dim, SEGMENT_ROWS // _CONVOLVED_ROWS, segments), mixed,
            u, state.history, batch.segments, batch.prefills, weights.conv, *sizes, _CONVOLVED_ROWS,
        )  # fmt: skip
        squares = u.new_empty(segments, heads, 2, SEGMENT_ROWS, SEGMENT_ROWS)
        scratch = (
            squares,
            u.new_empty(segments, heads, 2, SEGMENT_ROWS, dtype=torch.float32),
            mixed,
            u,
        )
        launch(solve_segments, (heads, segments), *scratch, batch.segments, *gates[1:], *sizes)
        launch(
            scan_segments, (heads, len(batch.prefills)), out, *scratch, *state, batch.segments,
            batch.prefills, batch.slots, *weights.norm, *sizes, num_warps=8, num_stages=2,
        )  # fmt: skip
    return out
