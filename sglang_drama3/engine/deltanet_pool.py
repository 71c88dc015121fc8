"""One DeltaNet layer's state pool: state 0 for padding, one for each slot, then the snapshots."""

from functools import partial

import torch

from drama3_kernels.operands import DEFERRED, DeltaNetState, DeltaNetWeights


def deltanet_pool(
    core: DeltaNetWeights,
    states: int,
    dtype: torch.dtype,
    state_dtype: torch.dtype,
    device: torch.device,
) -> DeltaNetState:
    new = partial(torch.empty, states, core.value_heads, device=device)
    return DeltaNetState(
        memory=new(core.value_dim, core.key_dim, dtype=state_dtype),
        history=new(len(core.conv) - 1, 2 * core.key_dim + core.value_dim, dtype=dtype),
        updates=new(DEFERRED, core.key_dim + core.value_dim, dtype=state_dtype),
        weights=new(2 * DEFERRED, dtype=torch.float32),
    )
