"""A few layers of random weights, at the real sizes or small ones, with no checkpoint on disk."""

from dataclasses import replace

import torch

from drama3_kernels import fused
from drama3_kernels.operands import FP8_BLOCK, in_blocks
from sglang_drama3.engine.plan import Capacity
from sglang_drama3.engine.pools import Pools
from sglang_drama3.model import layout
from sglang_drama3.model.config import ModelConfig
from sglang_drama3.model.forward import Model
from sglang_drama3.model.loader import assemble
from sglang_drama3.synthetic.sizes import SIZES, model_config

CAPACITY = Capacity(256, 16, 4, 16384, 1024, 16)
REAL = SIZES["full"]
# Small enough for the interpreter, and no power of two wherever the kernels allow that.
SMALL = replace(
    SIZES["tiny"],
    width=384,
    heads=6,
    experts=5,
    top_k=3,
    expert_width=256,
    tower_ffn_width=192,
    codebook_size=60,
)


class RandomCheckpoint:
    def __init__(self, config, device):
        self._shapes, self._device = layout.tensor_shapes(config), torch.device(device)

    def _random(self, name, *batch):
        shape = self._shapes[name]
        if self._device.type == "meta":
            dtype = torch.float8_e4m3fn if layout.is_fp8(name) else torch.float32
            return torch.empty(*batch, *shape, dtype=dtype, device="meta")
        # The loader's threads read in any order, so each tensor has a generator of its own.
        generator = torch.Generator(self._device).manual_seed(list(self._shapes).index(name))
        x = torch.randn(*batch, *shape, device=self._device, generator=generator)
        if layout.is_fp8(name):
            return (x * 96).clamp(-448, 448).to(torch.float8_e4m3fn)
        if name.endswith("scale_inv"):  # far apart, so that taking the wrong one shows
            return (0.7 * x).exp() / (150 * (shape[1] * FP8_BLOCK) ** 0.5)
        if name.endswith("A_log"):  # from heads that forget at once to ones that outlast a segment
            return torch.linspace(1.5, -6, len(x), device=self._device)
        if len(shape) == 2 and "embed" not in name:
            return x * shape[1] ** -0.5
        return x * 0.4

    def read(self, name, dtype, rows=slice(None)):
        return self._random(name)[rows].to(dtype)

    def stack(self, names):
        return self._random(names[0], len(names))


def shallow_config(size):
    """The content of `config.json` for two DeltaNet layers and one of attention."""
    return model_config(replace(size, layers=3, attention_every=3))


def random_weights(size, device, dtype=torch.bfloat16):
    config = ModelConfig.parse(shallow_config(size))
    checkpoint = RandomCheckpoint(config, device)
    return assemble(checkpoint, config, torch.device(device), dtype, CAPACITY.context)


def small_weights(dtype):
    """One backbone layer of each kind, on the CPU."""
    weights = random_weights(SMALL, "cpu", dtype)
    return replace(weights, backbone=weights.backbone[1:])


def with_experts(weights, lay_out):
    """The same weights, with the experts' up products as `lay_out` makes them."""
    layers = (
        replace(each, moe=replace(each.moe, up=lay_out(each.moe.up))) for each in weights.backbone
    )
    return replace(weights, backbone=tuple(layers))


def in_rows(up):
    return in_blocks(up).transpose(2, 3).flatten(3).flatten(1, 2)


def abridged_model(weights, state_dtype=None, capacity=CAPACITY):
    """The fused model's abridged layers, and its pools."""
    pools = Pools.allocate(weights, capacity, None, state_dtype)
    legal_codes = weights.embeddings.vocabulary.codes // 4
    return Model(fused, weights, pools.memories, legal_codes).abridged(), pools


def real_model(device, state_dtype=None):
    return abridged_model(random_weights(REAL, device), state_dtype)
