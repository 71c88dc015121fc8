"""The encoder's layers, over the same operations and frame table as the decoder's.

A layer with a stride of r takes r steps side by side as one, which is the same memory.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from drama3_kernels.codec import frames
from drama3_kernels.codec.layers import Attention, Conv, Depthwise, Norm, Ops, Quantizer, Signal
from sglang_drama3.codec import layout
from sglang_drama3.codec.checkpoint import CodecWeights, rope_frequencies
from sglang_drama3.codec.config import DILATIONS, TransformerConfig
from sglang_drama3.codec.packing import Block, NetworkState, Packer, TransformerLayer, over_groups

# Every call takes the tiles of a call of this many frames. A clip's sums then keep their order
# whatever it is batched with, and calls of every size share their kernels.
TILE_FRAMES = 128
_STEM_SAMPLES = 16  # the least depth of a matrix instruction


class Transformer(NamedTuple):
    config: TransformerConfig
    steps: int  # a frame
    attention: Attention
    layers: list[TransformerLayer]
    norm: Norm

    def run(self, ops: Ops, x: Tensor, table: Tensor, caches: list[Tensor]) -> Tensor:
        for layer, cache in zip(self.layers, caches, strict=True):
            qkv = ops.conv(layer.qkv, x, table).plain
            x = layer.finish(ops, x, ops.attend_clips(self.attention, qkv, table, cache), table)
        return ops.norm(self.norm, x, table)

    def cache_shapes(self, slots: int, max_frames: int) -> list[tuple[int, ...]]:
        blocks = math.ceil((self.config.window + max_frames * self.steps) / frames.KEY_BLOCK)
        shape = (slots, 2, self.config.n_head, blocks * frames.KEY_BLOCK, self.config.head_dim)
        return [shape] * len(self.layers)


class EncoderNetwork:
    def __init__(self, weights: CodecWeights, dtype: torch.dtype) -> None:
        self.config = config = weights.config
        self.device = weights.device
        self.dtype = dtype
        self.table_width = frames.CODES + config.codebooks
        pack, last = Packer(weights, dtype, TILE_FRAMES), len(config.encoder_rates) + 1
        self.stem = _stem(pack)
        self.blocks = [_block(pack, number) for number in range(1, last)]
        self.early = _transformer(
            pack,
            layout.encoder_transformer_prefix(config),
            config.encoder_transformer,
            math.prod(config.downsample_factors),
            pack.snake(f"encoder.block.{last}"),
        )
        self.neck = pack.conv(f"encoder.block.{last + 1}")
        self.downsamplers = []
        for index, factor in enumerate(config.downsample_factors):
            at = f"quantizer.downsample.{index}"
            self.downsamplers.append(pack.resampler(pack.conv(f"{at}.0", factor), f"{at}.1"))
        self.late = _transformer(pack, layout.PRE_MODULE, config.quantizer_transformer, 1)
        self.quantizer = _quantizer(pack)

    def new_state(
        self, slots: int, max_frames: int, dtype: torch.dtype | None = None
    ) -> NetworkState:
        """For `slots` clips at a time, in packets of up to `max_frames`."""

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=dtype or self.dtype, device=self.device)

        stateful: list[Conv | Depthwise] = [self.stem, self.neck]
        stateful += [layer for block in self.blocks for layer in block.stateful]
        stateful += [downsampler.depthwise for downsampler in self.downsamplers]
        shapes = [former.cache_shapes(slots, max_frames) for former in (self.early, self.late)]
        banks = frames.bank_count(slots)
        return NetworkState(
            [zeros(*shape) for each in shapes for shape in each],
            {layer.name: zeros(banks, layer.reach, layer.channels) for layer in stateful},
        )

    def latent(self, ops: Ops, state: NetworkState, table: Tensor, samples: Tensor) -> Tensor:
        """[frames, samples] to float32 [frames, latent]: what the codes approximate."""
        caches, histories = state

        def conv(layer: Conv, x: Tensor) -> Signal:
            return ops.conv(layer, x.view(-1, layer.channels), table, histories[layer.name])

        signal = conv(self.stem, samples)
        signal = Signal(*(part.view(-1, self.config.encoder_dim) for part in signal))
        for down, units in self.blocks:
            for wide, pointwise in units:
                signal = ops.residual_unit(wide, pointwise, signal, table, histories[wide.name])
            signal = conv(down, signal.snaked)
        split = len(self.early.layers)
        x = conv(self.neck, self.early.run(ops, signal.plain, table, caches[:split])).plain
        for downsampler in self.downsamplers:
            x = downsampler.run(ops, x, table, histories)
        return self.late.run(ops, x, table, caches[split:])


def _stem(pack: Packer) -> Conv:
    at = "encoder.block.0"
    taps = pack.weights.weight(f"{at}.conv").mT
    weight = over_groups(taps, _STEM_SAMPLES, pack.config.samples_per_frame)
    bias = pack.weights[f"{at}.conv.bias"].repeat(len(weight))
    snake = _block_snake(pack, 1).repeat(1, len(weight))
    return pack.layer(at, weight.flatten(0, 1), bias=bias, taps=2, snake=snake)


def _block(pack: Packer, number: int) -> Block:
    at, rates, units = f"encoder.block.{number}.block", pack.config.encoder_rates, len(DILATIONS)
    snake = _block_snake(pack, number + 1) if number < len(rates) else None
    down = pack.conv(f"{at}.{units + 1}", rates[number - 1], snake=snake)
    parts = [f"{at}.{unit}.block" for unit in range(units)]
    return Block(down, pack.units(parts, pack.snake(f"{at}.{units}")))


def _block_snake(pack: Packer, number: int) -> Tensor:
    return pack.snake(f"encoder.block.{number}.block.0.block.0")


def _transformer(
    pack: Packer, at: str, config: TransformerConfig, steps: int, snake: Tensor | None = None
) -> Transformer:
    return Transformer(
        config,
        steps,
        Attention(at, rope_frequencies(config).to(pack.weights.device), config.window),
        [pack.transformer_layer(f"{at}.layers.{index}", config) for index in range(config.n_layer)],
        Norm(f"{at}.norm", pack.weights[f"{at}.norm.weight"], config.norm_eps, snake),
    )


def _quantizer(pack: Packer) -> Quantizer:
    weights = pack.weights
    books = [layout.quantizer_prefix(book) for book in range(pack.config.codebooks)]
    entries = torch.cat([weights[f"{at}.codebook.weight"] for at in books])
    return Quantizer(
        "quantizer",
        torch.stack([weights.weight(f"{at}.in_proj")[:, :, 0] for at in books]),
        torch.stack([weights[f"{at}.in_proj.bias"] for at in books]),
        F.normalize(entries).T.contiguous(),
        *pack.code_vectors(),
    )
