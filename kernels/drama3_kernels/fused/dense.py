"""Norms and dense products. With one row a stream never has pending parts."""

import torch
from torch import Tensor

from drama3_kernels.batch import Batch
from drama3_kernels.fused.matmul import matmul
from drama3_kernels.fused.matvec import matvec
from drama3_kernels.fused.norm import norm_all, norm_some
from drama3_kernels.operands import Norm, Stream


def lone_row(stream: Stream) -> Tensor | None:
    return stream.residual if stream.shape[0] == 1 else None


def project(
    stream: Stream, norm: Norm, weight: Tensor, gated: bool = False
) -> tuple[Tensor, Tensor]:
    if (row := lone_row(stream)) is not None:
        return row, matvec(row, weight, weight.dtype, (norm,), gated=gated)
    residual, x = norm_all(stream, (norm,), weight.dtype)
    return residual, matmul(x, weight, "gated" if gated else "plain")[0]


def accumulate(residual: Tensor | None, x: Tensor, weight: Tensor) -> Stream:
    if len(x) == 1:
        return Stream(matvec(x, weight, torch.float32, addends=residual))
    return Stream(residual, matmul(x, weight, "split"))


def logits(stream: Stream, norm: Norm, weight: Tensor, batch: Batch) -> Tensor:
    if (row := lone_row(stream)) is not None:
        return matvec(row, weight, torch.float32, (norm,))[None]
    return matmul(norm_some(stream, norm, weight.dtype, batch.logit_rows), weight, "split")


def tower_step(
    stream: Stream, final: Norm, hidden: Norm, weight: Tensor, table: Tensor, labels: Tensor
) -> Stream:
    if (row := lone_row(stream)) is not None:
        return Stream(matvec(row, weight, torch.float32, (final, hidden), table, labels))
    return accumulate(*norm_all(stream, (final, hidden), weight.dtype, table, labels), weight)
