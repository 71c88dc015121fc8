"""Turns a checkpoint into `Weights`."""

from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from drama3_kernels.operands import (
    FP8_BLOCK,
    AttentionWeights,
    DeltaNetWeights,
    Embeddings,
    MoeWeights,
    Norm,
    Vocabulary,
    in_blocks,
)
from drama3_kernels.reference.dense import linear, normalize
from sglang_drama3.errors import CheckpointError
from sglang_drama3.model import layout
from sglang_drama3.model.checkpoint import Checkpoint
from sglang_drama3.model.config import AttentionConfig, ModelConfig
from sglang_drama3.model.weights import BackboneLayer, Mixer, TowerLayer, Weights

_THREADS = 8


def load_weights(folder: Path, config: ModelConfig, device: torch.device, context: int) -> Weights:
    """Dense weights are bfloat16 on a GPU and float32 on a CPU; experts stay FP8 on both."""
    for key, size in (("hidden_size", config.width), ("moe_intermediate_size", config.moe.width)):
        if size % FP8_BLOCK:
            raise CheckpointError(
                f"config.json: text_config.{key} is {size}, not a multiple of {FP8_BLOCK}"
            )
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    return assemble(Checkpoint(folder, config, device), config, device, dtype, context)


def assemble(
    checkpoint: Checkpoint,
    config: ModelConfig,
    device: torch.device,
    dtype: torch.dtype,
    context: int,
) -> Weights:
    kinds = (config.attention, config.tower.attention)
    ropes = {kind: _rope_table(kind, context).to(device) for kind in kinds}
    loader = _Loader(checkpoint, config, dtype, ropes)
    with ThreadPoolExecutor(_THREADS) as pool:
        embeddings = pool.submit(loader.embeddings)
        backbone = [pool.submit(loader.backbone, i) for i in range(len(config.full_attention))]
        tower = [pool.submit(loader.tower, i) for i in range(config.tower_layers)]
        jobs = as_completed([*backbone, *tower])  # type: ignore[var-annotated,arg-type]
        for job in tqdm(jobs, "Loading weights", len(backbone) + len(tower), unit="layer"):
            job.result()
    return Weights(
        embeddings=embeddings.result(),
        backbone=tuple(job.result() for job in backbone),
        final_norm=loader.norm(layout.FINAL_NORM, config.eps),
        token_head=loader.token_head(),
        tower=tuple(job.result() for job in tower),
    )


@dataclass(frozen=True, slots=True)
class _Loader:
    _checkpoint: Checkpoint
    _config: ModelConfig
    _dtype: torch.dtype
    _ropes: dict[AttentionConfig, Tensor]

    def dense(self, prefix: str, *names: str) -> Tensor:
        """The named weights, one below the other."""
        parts = [self._checkpoint.read(f"{prefix}{name}.weight", self._dtype) for name in names]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def exact(self, name: str) -> Tensor:
        return self._checkpoint.read(name, torch.float32)

    def norm(self, name: str, eps: float) -> Norm:
        return Norm(1 + self.exact(name), eps)

    def embeddings(self) -> Embeddings:
        config = self._config
        codes = self._checkpoint.read(layout.CODE_EMBEDDING, self._dtype)
        return Embeddings(
            tokens=self._checkpoint.read(layout.EMBEDDING, self._dtype),
            codes=codes.unflatten(0, (config.codebooks, -1)),
            backbone_codebooks=config.backbone_codebooks,
            vocabulary=Vocabulary(config.eos_token, config.semantic_start, config.codebook_size),
        )

    def token_head(self) -> Tensor:
        config = self._config
        eos = slice(config.eos_token, config.eos_token + 1)
        band = slice(config.semantic_start, config.semantic_end + 1)
        parts = [
            self._checkpoint.read(layout.TOKEN_HEAD, self._dtype, rows) for rows in (eos, band)
        ]
        return _pad_rows(torch.cat(parts))

    def backbone(self, index: int) -> BackboneLayer:
        config, prefix = self._config, layout.backbone_prefix(index)
        norm = self.norm(f"{prefix}input_layernorm.weight", config.eps)
        if config.full_attention[index]:
            at, kind = f"{prefix}self_attn.", config.attention
            # The checkpoint has each head's gate right after its q.
            queries = self.dense(at, "q_proj").unflatten(0, (kind.heads, 2, -1)).transpose(0, 1)
            qkv = torch.cat([queries.flatten(0, 2), self.dense(at, "k_proj", "v_proj")])
            mixer = self._attention(at, kind, norm, qkv, self.dense(at, "o_proj"))
        else:
            mixer = self._deltanet(f"{prefix}linear_attn.", norm)
        moe_norm = self.norm(f"{prefix}post_attention_layernorm.weight", config.eps)
        return BackboneLayer(mixer, moe_norm, self._moe(f"{prefix}mlp."))

    def tower(self, index: int) -> TowerLayer:
        config, prefix = self._config, layout.tower_prefix(self._config, index)
        eps, block = config.tower.eps, f"{prefix}transformer_layer."
        label_norm = self.norm(f"{prefix}enorm.weight", eps)
        table = self.exact(prefix + layout.tower_table(config, index))
        entry = self.dense(prefix, "eh_proj")
        if index > 0:
            table = linear(normalize(table, label_norm), entry[:, : config.width])
            entry = entry[:, config.width :].contiguous()
        at, head = f"{block}attention.", index - config.tower.shared_layers
        norm = self.norm(f"{block}attention_norm.weight", eps)
        ffn_up = self.dense(f"{block}feed_forward.", "w1", "w3").unflatten(0, (2, -1))
        return TowerLayer(
            label_codebook=max(head, 0),
            table=F.pad(table, (0, 0, 0, 1)),
            label_norm=label_norm,
            hidden_norm=self.norm(f"{prefix}hnorm.weight", eps),
            entry=entry,
            mixer=self._attention(
                at, config.tower.attention, norm, self.dense(at, "wqkv"), self.dense(at, "wo")
            ),
            ffn_norm=self.norm(f"{block}ffn_norm.weight", eps),
            ffn_up=ffn_up.transpose(0, 1).flatten(0, 1),
            ffn_down=self.dense(block, "feed_forward.w2"),
            final_norm=self.norm(f"{prefix}final_layernorm.weight", eps),
            head=self._checkpoint.read(layout.code_head(head), self._dtype) if head >= 0 else None,
        )

    def _attention(
        self, at: str, kind: AttentionConfig, norm: Norm, qkv: Tensor, out: Tensor
    ) -> Mixer:
        # Reordering the channels of both q and k leaves every score as it was.
        order = torch.arange(kind.head_dim, device=qkv.device)
        if kind.interleaved:
            order[: kind.rotary_dim] = order[: kind.rotary_dim].view(-1, 2).T.flatten()
        sizes = [kind.heads, kind.heads, kind.kv_heads, kind.kv_heads]
        q, gate, k, v = qkv.unflatten(0, (-1, kind.head_dim)).split(sizes)
        q_norm, k_norm = (
            Norm(1 + self.exact(f"{at}{name}_norm.weight")[order], norm.eps) for name in "qk"
        )
        core = AttentionWeights(
            kind.heads, kind.kv_heads, kind.head_dim, q_norm, k_norm, self._ropes[kind]
        )
        return Mixer(norm, torch.cat([q[:, order], gate, k[:, order], v]).flatten(0, 1), core, out)

    def _deltanet(self, at: str, norm: Norm) -> Mixer:
        net = self._config.deltanet
        core = DeltaNetWeights(
            key_heads=net.key_heads,
            value_heads=net.value_heads,
            key_dim=net.key_dim,
            value_dim=net.value_dim,
            conv=self.exact(f"{at}conv1d.weight")[:, 0].T.contiguous(),
            decay_rate=self.exact(f"{at}A_log").exp(),
            dt_bias=self.exact(f"{at}dt_bias"),
            norm=Norm(self.exact(f"{at}norm.weight"), norm.eps),  # not zero-centred
        )
        into = self.dense(f"{at}in_proj_", "qkv", "z", "a", "b")
        return Mixer(norm, into, core, self.dense(at, "out_proj"))

    def _moe(self, at: str) -> MoeWeights:
        moe = self._config.moe

        def experts(suffix: str, *products: str) -> Tensor:
            names = [
                f"{at}experts.{e}.{p}_proj.{suffix}" for e in range(moe.experts) for p in products
            ]
            return self._checkpoint.stack(names).unflatten(0, (moe.experts, -1)).flatten(1, 2)

        shared = ("shared_expert.gate_proj", "shared_expert.up_proj")
        return MoeWeights(
            top_k=moe.top_k,
            front=_pad_rows(self.dense(at, *shared, "gate", "shared_expert_gate")),
            shared_down=self.dense(at, "shared_expert.down_proj"),
            up=laid_out(experts("weight", "up", "gate")),
            up_scale=experts("weight_scale_inv", "up", "gate").float(),
            down=experts("weight", "down"),
            down_scale=experts("weight_scale_inv", "down").float(),
        )


def laid_out(up: Tensor) -> Tensor:
    """The experts' up products: in blocks on a GPU, unless `tune` may choose FlashInfer there."""
    if not up.is_cuda or torch.cuda.get_device_capability(up.device)[0] == 10:
        return up
    return in_blocks(up.view(torch.uint8)).contiguous().view(up.dtype)


def _pad_rows(weight: Tensor) -> Tensor:
    """Zero rows up to a multiple of 16, which keeps every output row aligned."""
    return F.pad(weight, (0, 0, 0, -len(weight) % 16))


def _rope_table(kind: AttentionConfig, context: int) -> Tensor:
    half = kind.rotary_dim // 2
    rates = kind.rope_base ** (-torch.arange(half, dtype=torch.float64) / half)
    angles = torch.arange(context, dtype=torch.float64)[:, None] * rates
    return torch.stack([angles.cos(), angles.sin()], 1).float()
