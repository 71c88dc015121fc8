"""What the operations take, in the layouts that the kernels read.

Shapes use T for the rows of a step, S for its outputs (the rows that sample), D for the model's
width and C for codebooks.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

FP8_BLOCK = 128
DEFERRED = 16  # decode steps between rewrites of a DeltaNet memory; the least depth of `tl.dot`


class Stream(NamedTuple):
    """The residual stream, as a sum that the next norm completes."""

    residual: Tensor | None  # [T, D] float32
    pending: Tensor | None = None  # [parts, T, D]

    @property
    def shape(self) -> tuple[int, int]:
        part = self.pending if self.residual is None else self.residual
        assert part is not None
        return part.shape[-2], part.shape[-1]


class Norm(NamedTuple):
    gain: Tensor  # float32; already 1 + w where the checkpoint's is zero-centred
    eps: float


@dataclass(frozen=True, slots=True)
class Vocabulary:
    eos: int
    semantic_start: int
    codes: int  # width of the semantic band; also the label that stands for a text row


@dataclass(frozen=True, slots=True)
class Embeddings:
    tokens: Tensor  # [vocabulary, D]
    codes: Tensor  # [C, codes, D]
    backbone_codebooks: int
    vocabulary: Vocabulary


@dataclass(frozen=True, slots=True)
class AttentionWeights:
    """For a projection laid out as all q, all gates, all k, all v.

    Rope pairs channel i with i + half; the loader reorders checkpoints that pair neighbours.
    """

    heads: int
    kv_heads: int
    head_dim: int
    q_norm: Norm
    k_norm: Norm
    rope: Tensor  # [positions, 2 (cos, sin), half] float32


@dataclass(frozen=True, slots=True)
class DeltaNetWeights:
    """For a projection laid out as q, k, v, z, a, b. All tensors are float32."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv: Tensor  # [taps, channels of q, k and v]
    decay_rate: Tensor  # [value heads], exp(A_log)
    dt_bias: Tensor
    norm: Norm


class DeltaNetState(NamedTuple):
    """One layer's pool: live slots first, then snapshots."""

    memory: Tensor  # [states, value heads, value dim, key dim]
    # Each value head keeps its own copy of q and k, so that no two programs share a write. The
    # input at position p lies in row p % (taps - 1).
    history: Tensor  # [states, value heads, taps - 1, 2 * key dim + value dim]
    # Outer products that fused decode steps have not yet added to `memory`; the reference defers
    # none. The row at position p leaves its key and its change in entry p % DEFERRED. The row
    # that takes entry 0 first adds them all. Snapshots defer nothing, and need no room here.
    updates: Tensor  # [slots, value heads, DEFERRED, key dim + value dim]
    weights: Tensor  # [slots, value heads, 2 * DEFERRED] float32: each entry's, then `memory`'s

    def settled(self) -> "DeltaNetState":
        """A copy that holds the same state with nothing deferred."""
        values, keys = self.memory.shape[2:]
        k, change = self.updates.float().split([keys, values], 3)
        memory = self.memory.to(torch.float32, copy=True)
        live = memory[: len(self.weights)]
        live *= self.weights[..., DEFERRED, None, None]
        live += (change * self.weights[..., :DEFERRED, None]).mT @ k
        weights = self.weights.new_zeros(self.weights.shape)
        weights[..., DEFERRED] = 1
        updates = self.updates.new_zeros(self.updates.shape)
        return DeltaNetState(memory.to(self.memory.dtype), self.history.clone(), updates, weights)


@dataclass(frozen=True, slots=True)
class MoeWeights:
    top_k: int
    # Rows: the shared expert's gate, its up, the router, then the shared expert's own gate logit.
    front: Tensor  # [2 * shared + experts + 1, padded to 16, D]
    shared_down: Tensor  # [D, shared]
    up: Tensor  # [experts, 2 * inner (up, gate), D] FP8, or the same as `in_blocks` gives it
    up_scale: Tensor  # [experts, 2 * inner / 128, D / 128] float32
    down: Tensor  # [experts, D, inner] FP8
    down_scale: Tensor


def in_blocks(weights: Tensor) -> Tensor:
    """A view of [experts, N, K] as [experts, N / 128, K / 128, 128, 128].

    Made contiguous, it keeps each block in one piece, which the card reads faster.
    """
    if weights.ndim == 5:
        return weights
    return weights.unflatten(1, (-1, FP8_BLOCK)).unflatten(3, (-1, FP8_BLOCK)).transpose(2, 3)
