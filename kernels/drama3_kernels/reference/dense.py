"""Norms and dense products."""

import torch
import torch.nn.functional as F
from torch import Tensor

from drama3_kernels.batch import Batch
from drama3_kernels.operands import Norm, Stream


def total(stream: Stream) -> Tensor:
    if stream.pending is None:
        assert stream.residual is not None
        return stream.residual
    pending = stream.pending.float().sum(0)
    return pending if stream.residual is None else stream.residual + pending


def normalize(x: Tensor, norm: Norm) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.gain


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x.float(), weight.float())


def project(
    stream: Stream, norm: Norm, weight: Tensor, gated: bool = False
) -> tuple[Tensor, Tensor]:
    """Returns the stream's sum and `W N(sum)`. A gated weight alternates gate and up rows."""
    residual = total(stream)
    out = linear(normalize(residual, norm), weight)
    return residual, F.silu(out[:, 0::2]) * out[:, 1::2] if gated else out


def accumulate(residual: Tensor | None, x: Tensor, weight: Tensor) -> Stream:
    """`residual + W x`."""
    out = linear(x, weight)
    return Stream(out if residual is None else residual + out)


def logits(stream: Stream, norm: Norm, weight: Tensor, batch: Batch) -> Tensor:
    """`W N(sum)` of the sampling rows, as float32 [parts, S, N] to be summed over parts."""
    return linear(normalize(total(stream)[batch.logit_rows.clamp(min=0)], norm), weight)[None]


def tower_step(
    stream: Stream, final: Norm, hidden: Norm, weight: Tensor, table: Tensor, labels: Tensor
) -> Stream:
    """From one tower layer's output to the next one's input: `table[label] + W N(N(sum))`."""
    return accumulate(table[labels], normalize(normalize(total(stream), final), hidden), weight)
