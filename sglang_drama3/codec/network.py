"""The decoder's layers, written once over the operations of `drama3_kernels.codec`.

Every layer but attention and the depthwise convolutions is packed as a `Conv`. A layer that
upsamples by r gives r steps side by side as one, which is the same memory as r steps in turn.
"""

import math

import torch
from torch import Tensor

from drama3_kernels.codec import frames
from drama3_kernels.codec.layers import Codebooks, Conv, Depthwise, Ops, Signal
from sglang_drama3.codec.checkpoint import CodecWeights, rope_frequencies
from sglang_drama3.codec.config import DILATIONS, KERNEL
from sglang_drama3.codec.layout import POST_MODULE
from sglang_drama3.codec.packing import (
    Block,
    NetworkState,
    Packer,
    Resampler,
    TransformerLayer,
    over_groups,
)


class DecoderNetwork:
    def __init__(self, weights: CodecWeights, dtype: torch.dtype) -> None:
        self.config = config = weights.config
        self.device = weights.device
        self.dtype = dtype
        pack, former = Packer(weights, dtype), config.quantizer_transformer
        vectors, bounds = pack.code_vectors()
        self.books = Codebooks(vectors.to(dtype), bounds, rope_frequencies(former).to(self.device))
        self.layers: list[TransformerLayer] = [
            pack.transformer_layer(f"{POST_MODULE}.layers.{index}", former)
            for index in range(former.n_layer)
        ]
        self.upsamplers = [_upsampler(pack, at) for at in range(len(config.downsample_factors))]
        self.stem = pack.conv("decoder.model.0", snake=_block_snake(pack, 1), keep_plain=False)
        self.blocks = [_block(pack, index + 1) for index in range(len(config.decoder_rates))]
        self.head = _head(pack)

    @property
    def table_width(self) -> int:
        return frames.CODES + self.config.codebooks

    @property
    def reach_frames(self) -> int:
        """How many earlier frames of `transform`'s output `synthesize` depends on."""
        reach = KERNEL - 1
        for rate in reversed(self.config.decoder_rates):
            reach = math.ceil((reach + (KERNEL - 1) * sum(DILATIONS)) / rate) + 1
        reach += KERNEL - 1
        for factor in self.config.downsample_factors:
            reach = math.ceil((reach + KERNEL - 1) / factor)
        return reach

    def new_state(self, slots: int) -> NetworkState:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=self.dtype, device=self.device)

        former = self.config.quantizer_transformer
        stateful: list[Conv | Depthwise] = [self.stem, self.head]
        stateful += [upsampler.depthwise for upsampler in self.upsamplers]
        stateful += [layer for block in self.blocks for layer in block.stateful]
        banks = frames.bank_count(slots)
        return NetworkState(
            [zeros(slots, 2, former.n_head, former.window, former.head_dim) for _ in self.layers],
            {layer.name: zeros(banks, layer.reach, layer.channels) for layer in stateful},
        )

    def transform(self, ops: Ops, state: NetworkState, table: Tensor) -> Tensor:
        """Codes to [frames, latent], before the transformer's last norm."""
        x, rotation = ops.embed(self.books, table)
        for layer, cache in zip(self.layers, state.caches, strict=True):
            inner = ops.attend(ops.conv(layer.qkv, x, table).plain, rotation, table, cache)
            x = layer.finish(ops, x, inner, table)
        return x

    def synthesize(self, ops: Ops, state: NetworkState, table: Tensor, x: Tensor) -> Tensor:
        """`transform`'s output to int16 [frames, samples]."""
        histories = state.histories
        for upsampler in self.upsamplers:
            x = upsampler.run(ops, x, table, histories)
        signal = ops.conv(self.stem, x, table, histories[self.stem.name])
        for up, units in self.blocks:
            signal = ops.conv(up, signal.snaked, table, histories[up.name])
            signal = Signal(*(part.view(-1, up.channels // 2) for part in signal))
            for wide, pointwise in units:
                signal = ops.residual_unit(wide, pointwise, signal, table, histories[wide.name])
        x = signal.snaked.view(-1, self.head.channels)
        return ops.conv(self.head, x, table, histories[self.head.name]).plain.view(len(table), -1)


def _upsampler(pack: Packer, index: int) -> Resampler:
    weights, at = pack.weights, f"quantizer.upsample.{index}"
    weight = weights.weight(f"{at}.0.conv").permute(2, 1, 0)  # [factor, out, in]
    bias, eps = weights[f"{at}.0.conv.bias"].repeat(len(weight)), None
    if index == 0:  # takes over the transformer's last norm
        weight = weight * weights[f"{POST_MODULE}.norm.weight"]
        eps = pack.config.quantizer_transformer.norm_eps
    linear = pack.layer(f"{at}.0", weight.flatten(0, 1), bias=bias, norm_eps=eps)
    return pack.resampler(linear, f"{at}.1")


def _block(pack: Packer, number: int) -> Block:
    at, rate = f"decoder.model.{number}.block", pack.config.decoder_rates[number - 1]
    parts = [f"{at}.{unit + 2}.block" for unit in range(len(DILATIONS))]
    # [in, out, (this step, the one before), rate] to [rate, out, (before, this), in]
    weight = pack.weights.weight(f"{at}.1.conv").unflatten(2, (2, rate))
    weight = weight.flip(2).permute(3, 1, 2, 0).flatten(0, 1)
    bias = pack.weights[f"{at}.1.conv.bias"].repeat(rate)
    snake = pack.snake(f"{parts[0]}.0").repeat(1, rate)
    up = pack.layer(f"{at}.1", weight, bias=bias, taps=2, snake=snake)
    return Block(up, pack.units(parts, _block_snake(pack, number + 1)))


def _head(pack: Packer) -> Conv:
    at = f"decoder.model.{len(pack.config.decoder_rates) + 2}"
    taps = pack.weights.weight(f"{at}.conv").mT
    weight = over_groups(taps, KERNEL - 1, pack.config.samples_per_frame)
    bias = pack.weights[f"{at}.conv.bias"].repeat(len(weight))
    return pack.layer(at, weight, bias=bias, taps=2, activation="pcm")


def _block_snake(pack: Packer, number: int) -> Tensor:
    """The Snake that opens block `number`; past the last block, the one before the head."""
    at = f"decoder.model.{number}"
    return pack.snake(f"{at}.block.0" if number <= len(pack.config.decoder_rates) else at)
