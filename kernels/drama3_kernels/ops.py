"""The operations that the model is written in. `fused` and `reference` both provide them."""

from typing import Protocol

from torch import Tensor

from drama3_kernels.batch import Batch
from drama3_kernels.operands import (
    AttentionWeights,
    DeltaNetState,
    DeltaNetWeights,
    Embeddings,
    MoeWeights,
    Norm,
    Stream,
    Vocabulary,
)


class Ops(Protocol):
    """Each function of `reference` says what its operation computes."""

    def embed(self, batch: Batch, tables: Embeddings) -> Stream: ...

    def project(
        self, stream: Stream, norm: Norm, weight: Tensor, gated: bool = False
    ) -> tuple[Tensor, Tensor]: ...

    def attention(
        self, qkv: Tensor, weights: AttentionWeights, cache: Tensor, batch: Batch
    ) -> Tensor: ...

    def deltanet(
        self, u: Tensor, weights: DeltaNetWeights, state: DeltaNetState, batch: Batch
    ) -> Tensor: ...

    def accumulate(self, residual: Tensor | None, x: Tensor, weight: Tensor) -> Stream: ...

    def moe(self, stream: Stream, norm: Norm, weights: MoeWeights, batch: Batch) -> Stream: ...

    def logits(self, stream: Stream, norm: Norm, weight: Tensor, batch: Batch) -> Tensor: ...

    def sample(
        self, logits: Tensor, batch: Batch, codebook: int, vocabulary: Vocabulary
    ) -> None: ...

    def tower_input(
        self,
        stream: Stream,
        final: Norm,
        hidden: Norm,
        label_norm: Norm,
        label_table: Tensor,
        batch: Batch,
        tables: Embeddings,
    ) -> Tensor: ...

    def tower_step(
        self,
        stream: Stream,
        final: Norm,
        hidden: Norm,
        weight: Tensor,
        table: Tensor,
        labels: Tensor,
    ) -> Stream: ...
