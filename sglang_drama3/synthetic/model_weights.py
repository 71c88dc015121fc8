"""Random backbone and tower weights that behave like trained ones where serving can tell.

Three channels of the residual stream are reserved. No random weight writes to them:

- BIAS is the same in every row. It gives the routers favourite experts, and holds eos down.
- AUDIO is positive in audio rows and negative in text rows.
- CLOCK grows with the frames since the last text row, and lifts eos. One DeltaNet head drives it.
"""

import math
import re
from collections import defaultdict

import torch

from sglang_drama3.model import layout
from sglang_drama3.model.config import ModelConfig
from sglang_drama3.synthetic.noise import Noise

Tensors = dict[str, torch.Tensor]

BIAS, AUDIO, CLOCK = range(3)
_RESERVED = slice(0, 3)
_LEVEL = 4.0  # of BIAS and AUDIO; the other channels start at unit variance
_FP8_STD, _FP8_MAX = 100.0, 448.0
_LOGIT_STD = 2.0
_WRITERS = ("out_proj.weight", "o_proj.weight", "down_proj.weight")
_WRITER_GAIN = 0.3
_VARIANCE_PER_LAYER = 0.115  # what a full-size layer adds to the residual stream
# The spread of the experts' biases over that of a row's own scores, in the first and the last
# layer. With these, 64 rows touch about 162 of 256 experts a layer, as real speech does.
_ROUTER_BIAS = (0.2, 0.75)
_CLOCK_RATE = 0.017  # of the way to its end that the clock moves in a frame


def random_shard(config: ModelConfig, shapes: layout.Shapes, noise: Noise, ends: bool) -> Tensors:
    """Draws the named tensors, on the CPU. A backbone layer must lie within one shard."""
    experts: dict[str, list[str]] = defaultdict(list)
    tensors = {}
    for name, shape in shapes.items():
        if ".mlp.experts." in name:
            experts[re.sub(r"experts\.\d+", "experts", name)].append(name)
        else:
            tensors[name] = _dense(name, shape, noise)
    _wire(config, tensors, ends)
    tensors = {name: tensor.bfloat16().cpu() for name, tensor in tensors.items()}
    for kind, names in experts.items():
        columns = shapes[names[0].removesuffix("_scale_inv")][1]
        stack = _experts(kind, (len(names), *shapes[names[0]]), columns, noise)
        tensors.update(zip(names, stack.cpu(), strict=True))
    return tensors


def _dense(name: str, shape: tuple[int, ...], noise: Noise) -> torch.Tensor:
    if name.endswith(("A_log", "dt_bias")):
        return noise.normal(name, shape, 0.7, mean=-1.5)
    if name.endswith("linear_attn.norm.weight"):
        return noise.normal(name, shape, 0.1, mean=1.0)
    if len(shape) == 1:
        scale = noise.normal(name, shape, 0.1)
        scale[_RESERVED] = 0
        return scale
    if "embed" in name:
        return noise.normal(name, shape)
    weight = noise.normal(name, shape, shape[-1] ** -0.5)
    if name.endswith(_WRITERS):
        weight[_RESERVED] = 0
        return weight.mul_(_WRITER_GAIN)
    return weight.mul_(_LOGIT_STD) if "head" in name else weight


def _experts(kind: str, shape: tuple[int, ...], columns: int, noise: Noise) -> torch.Tensor:
    if kind.endswith("_scale_inv"):
        return noise.normal(kind, shape, 0.2).exp_() / (_FP8_STD * math.sqrt(columns))
    values = noise.normal(kind, shape, _FP8_STD).clamp_(-_FP8_MAX, _FP8_MAX)
    if kind.endswith(_WRITERS):
        values[:, _RESERVED] = 0
    return values.to(torch.float8_e4m3fn)


def _wire(config: ModelConfig, tensors: Tensors, ends: bool) -> None:
    """Sets the weights that write or read the reserved channels."""
    if (table := tensors.get(layout.EMBEDDING)) is not None:
        table[:, _RESERVED] = table.new_tensor([_LEVEL, -_LEVEL, 0])
        # An audio row is the sum of several embeddings, scaled back to unit variance.
        level = _LEVEL * math.sqrt(1 + config.backbone_codebooks)
        band = slice(config.semantic_start, config.semantic_end + 1)
        table[band, _RESERVED] = table.new_tensor([level, level, 0])
    if (table := tensors.get(layout.CODE_EMBEDDING)) is not None:
        table[:, _RESERVED] = 0
    if (head := tensors.get(layout.TOKEN_HEAD)) is not None:
        head[:, _RESERVED] = 0
        head[config.eos_token] = 0
        head[config.eos_token, BIAS] = -10
        head[config.eos_token, CLOCK] = 16 if ends else 0
    layers = len(config.full_attention)
    for layer in range(layers):
        router = tensors.get(f"{layout.backbone_prefix(layer)}mlp.gate.weight")
        if router is not None:
            first, last = _ROUTER_BIAS
            spread = first + (last - first) * layer / (layers - 1)
            stream = math.sqrt(1 + _VARIANCE_PER_LAYER * (layer + 1))
            router[:, BIAS] *= math.sqrt(config.width) * spread * stream / _LEVEL
    mixer = f"{layout.backbone_prefix(0)}linear_attn."
    if ends and f"{mixer}A_log" in tensors:
        _wire_clock(config, {k.removeprefix(mixer): v for k, v in tensors.items() if mixer in k})


def _wire_clock(config: ModelConfig, mixer: Tensors) -> None:
    """Makes DeltaNet's first value head a clock.

    The head has one constant key and never decays. A text row overwrites the stored value with
    (1, 0); each audio row moves it a little towards (0, 1). CLOCK reads the second component.
    """
    net = config.deltanet
    keys, values = net.key_heads * net.key_dim, 2 * net.key_heads * net.key_dim
    projection, convolution = mixer["in_proj_qkv.weight"], mixer["conv1d.weight"]
    for start, width in ((0, net.key_dim), (keys, net.key_dim), (values, net.value_dim)):
        projection[start : start + width] = 0
        convolution[start : start + width] = 0
        convolution[start : start + width, 0, -1] = 1
    projection[0, BIAS] = projection[keys, BIAS] = 1
    projection[values, AUDIO], projection[values + 1, AUDIO] = -1, 1
    mixer["A_log"][0] = -20
    # The write strength is a sigmoid of this row's product: near 1 for text, the rate for audio.
    text, audio = 8.0, math.log(_CLOCK_RATE)
    strength = mixer["in_proj_b.weight"][0].zero_()
    strength[BIAS], strength[AUDIO] = (audio + text) / (2 * _LEVEL), (audio - text) / (2 * _LEVEL)
    mixer["in_proj_z.weight"][: net.value_dim] = 0
    mixer["in_proj_z.weight"][1, BIAS] = 1
    mixer["norm.weight"][1] = 1
    mixer["out_proj.weight"][:, 1] = 0
    mixer["out_proj.weight"][CLOCK, 1] = 1.5 / math.sqrt(net.value_dim)
