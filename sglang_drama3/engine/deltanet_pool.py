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
    snapshots: int = 0,
) -> DeltaNetState:
    """The last `snapshots` of the states have no room for deferred updates."""
    new = partial(torch.empty, states, core.value_heads, device=device)
    live = partial(torch.empty, states - snapshots, core.value_heads, device=device)
    return DeltaNetState(
        memory=new(core.value_dim, core.key_dim, dtype=state_dtype),
        history=new(len(core.conv) - 1, 2 * core.key_dim + core.value_dim, dtype=dtype),
        updates=live(DEFERRED, core.key_dim + core.value_dim, dtype=state_dtype),
        weights=live(2 * DEFERRED, dtype=torch.float32),
    )
