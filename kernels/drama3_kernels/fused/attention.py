"""Gated attention over the paged cache: two launches for decode rows, two for prefill rows."""

import torch
from torch import Tensor

from drama3_kernels.batch import SEGMENT_ROWS, Batch
from drama3_kernels.fused import tiles
from drama3_kernels.fused.attention_decode import attend_past, merge_and_store
from drama3_kernels.fused.attention_prefill import attend_prefill, prepare_prefill
from drama3_kernels.launch import block, launch, require_power_of_two
from drama3_kernels.operands import AttentionWeights

_MIN_DOT_ROWS = 8


def attention(qkv: Tensor, weights: AttentionWeights, cache: Tensor, batch: Batch) -> Tensor:
    heads, kv_heads, dim = weights.heads, weights.kv_heads, weights.head_dim
    require_power_of_two(head_dim=dim)
    rows, outputs, group = len(qkv), len(batch.decode_slots), block(heads // kv_heads)
    out = qkv.new_empty(rows, heads * dim)
    table = batch.slot_table, batch.slot_table.stride(0)
    rotation = weights.q_norm.gain, weights.k_norm.gain, weights.q_norm.eps, weights.rope
    sizes = heads, kv_heads, dim, weights.rope.shape[2]

    if batch.has_prefills:  # first, so that decode rows can go beside them
        tile = tiles.pick("prefill_attention", heads, dim, rows)
        queries, tile_rows = torch.empty_like(out), min(SEGMENT_ROWS, max(1, tile.outputs // group))
        launch(
            prepare_prefill, (kv_heads, rows), qkv, cache, queries, batch.slots, batch.decode_slots,
            batch.positions, batch.pages, outputs, *rotation, *sizes, group, num_warps=2,
        )  # fmt: skip
        launch(
            attend_prefill, (kv_heads, SEGMENT_ROWS // tile_rows, len(batch.segments)), out, qkv,
            cache, queries, batch.segments, batch.slots, batch.positions, *table, *sizes[:3], group,
            tile_rows, tile.rows, **tile.options,
        )  # fmt: skip

    tile = tiles.pick("decode_attention", heads, dim, outputs)
    sums = qkv.new_empty(outputs, heads, tile.splits, dim, dtype=torch.float32)
    log_masses = sums.new_empty(outputs, heads, tile.splits)
    decoding = qkv, cache, sums, log_masses, batch.decode_slots, batch.positions
    launch(
        attend_past, (kv_heads, tile.splits, outputs), *decoding, *table, *rotation,
        int(batch.has_prefills), *sizes, max(group, _MIN_DOT_ROWS), tile.rows, tile.splits,
        one_row=rows == 1, **tile.options,
    )  # fmt: skip
    launch(
        merge_and_store, (heads, outputs), out, *decoding, batch.pages, *rotation, *sizes,
        tile.rows, tile.splits, one_row=rows == 1, num_warps=2,
    )  # fmt: skip
    return out
