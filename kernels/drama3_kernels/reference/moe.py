"""The mixture of experts, with dequantised weights and unquantised inputs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from drama3_kernels.batch import Batch
from drama3_kernels.operands import FP8_BLOCK, MoeWeights, Norm, Stream
from drama3_kernels.reference.dense import linear, normalize, total


def dequantize(weight: Tensor, scale: Tensor) -> Tensor:
    """One expert's matrix, from its rows or its blocks."""
    if weight.ndim == 4:
        weight = weight.view(torch.int8).transpose(1, 2).flatten(2).flatten(0, 1)
    # An e4m3 byte moved into a float16's bits is the value over 256. A CPU casts FP8 far slower.
    halves = ((weight.view(torch.int8).to(torch.int16) << 7) & ~0x4000).view(torch.float16)
    blocks = halves.float().view(len(scale), FP8_BLOCK, -1, FP8_BLOCK)
    return blocks.mul_(256 * scale[:, None, :, None]).view(weight.shape)


def router_logits(x: Tensor, weights: MoeWeights) -> Tensor:
    first = 2 * weights.shared_down.shape[1]
    return linear(x, weights.front[first : first + len(weights.up)])


def moe(stream: Stream, norm: Norm, weights: MoeWeights, batch: Batch) -> Stream:
    """`sum + MoE(N(sum))`. Padding rows visit no routed expert."""
    residual = total(stream)
    x, shared = normalize(residual, norm), 2 * weights.shared_down.shape[1]
    share = linear(x, weights.front[shared + len(weights.up)][None]).sigmoid()
    gate, up = linear(x, weights.front[:shared]).chunk(2, 1)
    out = share * linear(F.silu(gate) * up, weights.shared_down)

    best, chosen = router_logits(x, weights).topk(weights.top_k)
    shares, chosen = best.softmax(1), chosen.where(batch.slots[:, None] > 0, -1)
    for expert in chosen[chosen >= 0].unique().tolist():
        rows, ranks = (chosen == expert).nonzero(as_tuple=True)
        both = dequantize(weights.up[expert], weights.up_scale[expert])
        up, gate = F.linear(x[rows], both).chunk(2, 1)
        down = dequantize(weights.down[expert], weights.down_scale[expert])
        out[rows] += F.linear(F.silu(gate) * up, down) * shares[rows, ranks, None]
    return Stream(residual + out)
