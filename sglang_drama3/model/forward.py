"""One step of the model, written once for both sets of operations.

The *backbone* is the large mixture of experts. From a row it samples the next row's token, which
is also that row's first code. The *tower* is a stack of small dense layers above it, which sample
the other codes one after another, each layer hearing the code before.

The backbone hears only the first few codes of a row. The *neck* is the tower up to the last of
those, and the *tail* is the rest, which may therefore run beside the next step's backbone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from torch import Tensor

from drama3_kernels.batch import Batch
from drama3_kernels.operands import AttentionWeights, DeltaNetState, Stream
from drama3_kernels.ops import Ops
from sglang_drama3.model.weights import Mixer, Weights

# What a mixer keeps between steps: a KV cache or DeltaNet states.
Memory: TypeAlias = Tensor | DeltaNetState
# Called with logits and a codebook. It must fill that codebook's label of each sampling row.
Sampler: TypeAlias = Callable[[Tensor, int], None]


@dataclass(frozen=True, slots=True)
class Model:
    ops: Ops
    weights: Weights
    memories: Sequence[Memory]  # one for each of `weights.mixers`
    legal_codes: int  # columns of each code head that are computed

    def step(self, batch: Batch) -> None:
        """Reads the batch's rows and samples the next one of each sampling sequence."""
        self.forward(batch, self.sampler(batch))

    def sampler(self, batch: Batch) -> Sampler:
        vocabulary = self.weights.embeddings.vocabulary
        return lambda logits, book: self.ops.sample(logits, batch, book, vocabulary)

    def abridged(self) -> "Model":
        """A few of the layers, which between them launch every kernel that the whole model does."""
        backbone, tower = self.weights.backbone, self.weights.tower
        kinds = [type(layer.mixer.core) for layer in backbone]
        # Each kind of mixer, both after the embedding and after a mixture of experts.
        picks = sorted({0, *(kinds.index(kind, 1) for kind in kinds[1:])})
        weights = replace(
            self.weights, backbone=tuple(backbone[i] for i in picks), tower=(tower[0], tower[-1])
        )
        memories = [self.memories[i] for i in (*picks, len(backbone), -1)]
        return replace(self, weights=weights, memories=memories)

    def forward(self, batch: Batch, sample: Sampler) -> None:
        self.tail(self.neck(self.backbone(batch, sample), batch, sample), batch, sample)

    def backbone(self, batch: Batch, sample: Sampler) -> Stream:
        """Samples the token. It needs nothing of the previous step's `tail`."""
        ops, weights = self.ops, self.weights
        stream = ops.embed(batch, weights.embeddings)
        for layer, memory in zip(weights.backbone, self.memories, strict=False):
            stream = self._mix(stream, layer.mixer, memory, batch)
            stream = ops.moe(stream, layer.moe_norm, layer.moe, batch)
        sample(ops.logits(stream, weights.final_norm, weights.token_head, batch), 0)
        return stream

    def neck(self, stream: Stream, batch: Batch, sample: Sampler) -> Stream:
        """The tower's first layers, up to the last code that the backbone hears."""
        return self._tower(stream, batch, sample, range(self._neck_layers))

    def tail(self, stream: Stream, batch: Batch, sample: Sampler) -> None:
        """The rest of the tower."""
        self._tower(stream, batch, sample, range(self._neck_layers, len(self.weights.tower)))

    @property
    def _neck_layers(self) -> int:
        heard = self.weights.embeddings.backbone_codebooks
        return 1 + sum(layer.label_codebook < heard for layer in self.weights.tower[1:])

    def _tower(self, stream: Stream, batch: Batch, sample: Sampler, layers: range) -> Stream:
        ops, weights = self.ops, self.weights
        for index in layers:
            layer, memory = weights.tower[index], self.memories[len(weights.backbone) + index]
            hidden, table = layer.hidden_norm, layer.table
            if index == 0:
                both = ops.tower_input(
                    stream, weights.final_norm, hidden, layer.label_norm, table, batch,
                    weights.embeddings,
                )  # fmt: skip
                stream = ops.accumulate(None, both, layer.entry)
            else:
                final = weights.tower[index - 1].final_norm
                labels = batch.labels[:, layer.label_codebook]
                stream = ops.tower_step(stream, final, hidden, layer.entry, table, labels)
            stream = self._mix(stream, layer.mixer, memory, batch)
            residual, inner = ops.project(stream, layer.ffn_norm, layer.ffn_up, True)
            stream = ops.accumulate(residual, inner, layer.ffn_down)
            if layer.head is not None:
                logits = ops.logits(stream, layer.final_norm, layer.head[: self.legal_codes], batch)
                sample(logits, layer.label_codebook + 1)
        return stream

    def _mix(self, stream: Stream, mixer: Mixer, memory: Memory, batch: Batch) -> Stream:
        ops = self.ops
        residual, projected = ops.project(stream, mixer.norm, mixer.into)
        if isinstance(mixer.core, AttentionWeights):
            assert isinstance(memory, Tensor)
            mixed = ops.attention(projected, mixer.core, memory, batch)
        else:
            assert isinstance(memory, DeltaNetState)
            mixed = ops.deltanet(projected, mixer.core, memory, batch)
        return ops.accumulate(residual, mixed, mixer.out)
