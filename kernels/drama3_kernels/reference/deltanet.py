"""Gated DeltaNet, one row at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from drama3_kernels.batch import Batch
from drama3_kernels.operands import DeltaNetState, DeltaNetWeights
from drama3_kernels.reference.dense import normalize

L2_EPS = 1e-6


def _by_value_head(channels: Tensor, weights: DeltaNetWeights) -> Tensor:
    """[n, q k v] to [value heads, n, that head's q k v]."""
    keys, repeats = weights.key_heads * weights.key_dim, weights.value_heads // weights.key_heads
    q, k = channels[:, : 2 * keys].unflatten(1, (2, weights.key_heads, -1)).unbind(1)
    v = channels[:, 2 * keys :].unflatten(1, (weights.value_heads, -1))
    return torch.cat([torch.cat([q, k], 2).repeat_interleave(repeats, 1), v], 2).transpose(0, 1)


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_EPS)


def deltanet(u: Tensor, weights: DeltaNetWeights, state: DeltaNetState, batch: Batch) -> Tensor:
    """Convolution, recurrence and gated norm, from the input projection to [T, heads * dim]."""
    heads, key_dim, value_dim = weights.value_heads, weights.key_dim, weights.value_dim
    taps, channels = weights.conv.shape
    raw, z, a, b = u.float().split([channels, heads * value_dim, heads, heads], 1)
    raw, conv = _by_value_head(raw, weights), _by_value_head(weights.conv, weights)
    decay = torch.exp(-weights.decay_rate * F.softplus(a + weights.dt_bias))[..., None, None]
    beta = b.sigmoid()[..., None, None]

    out = z.new_zeros(len(u), heads, value_dim)
    for first, count, source, targets in batch.spans:
        memory, history = (
            pool[source].float() if source >= 0 else z.new_zeros(pool.shape[1:])
            for pool in (state.memory, state.history)
        )
        position = int(batch.positions[first])
        inputs = torch.cat([history.roll(-position, 1), raw[:, first : first + count]], 1)
        mixed = F.silu((inputs.unfold(1, taps, 1) * conv.mT[:, None]).sum(-1)).transpose(0, 1)
        q, k, v = mixed.split([key_dim, key_dim, value_dim], 2)
        q, k, v = _unit(q)[..., None] * key_dim**-0.5, _unit(k)[..., None], v[..., None]
        for step, row in enumerate(range(first, first + count)):
            memory = memory * decay[row]
            memory = memory + beta[row] * (v[step] - memory @ k[step]) * k[step].mT
            out[row] = (memory @ q[step])[..., 0]
            for target in (index for rows, index in targets if rows == step + 1):
                state.memory[target] = memory
                kept = inputs[:, step + 1 : step + taps]
                state.history[target] = kept.roll(position + step + 1, 1)
    return normalize(out, weights.norm).flatten(1) * F.silu(z)
