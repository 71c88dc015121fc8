"""The parts that the encoder and the decoder share, packed from the checkpoint's tensors."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from drama3_kernels.codec.layers import Conv, Depthwise, Ops
from sglang_drama3.codec.checkpoint import CodecWeights
from sglang_drama3.codec.config import DILATIONS, LAYER_NORM_EPS, TransformerConfig


class TransformerLayer(NamedTuple):
    qkv: Conv
    out: Conv
    expand: Conv
    contract: Conv

    def finish(self, ops: Ops, x: Tensor, attended: Tensor, table: Tensor) -> Tensor:
        """All that follows attention."""
        x = ops.conv(self.out, attended, table, residual=x).plain
        inner = ops.conv(self.expand, x, table).plain
        return ops.conv(self.contract, inner, table, residual=x).plain


class Resampler(NamedTuple):
    """A change of rate by a linear layer, then a ConvNeXt block."""

    linear: Conv
    depthwise: Depthwise
    expand: Conv
    contract: Conv

    def run(self, ops: Ops, x: Tensor, table: Tensor, histories: dict[str, Tensor]) -> Tensor:
        x = ops.conv(self.linear, x.view(-1, self.linear.channels), table).plain
        x = x.view(-1, self.depthwise.channels)
        inner = ops.depthwise(self.depthwise, x, table, histories[self.depthwise.name])
        inner = ops.conv(self.expand, inner, table).plain
        return ops.conv(self.contract, inner, table, residual=x).plain


class Block(NamedTuple):
    resample: Conv
    units: list[tuple[Conv, Conv]]  # (wide, pointwise)

    @property
    def stateful(self) -> list[Conv]:
        return [self.resample, *(wide for wide, _ in self.units)]


class NetworkState(NamedTuple):
    caches: list[Tensor]  # one for each transformer layer
    histories: dict[str, Tensor]  # by layer name


class Packer:
    def __init__(
        self, weights: CodecWeights, dtype: torch.dtype, tile_frames: int | None = None
    ) -> None:
        self.weights = weights
        self.config = weights.config
        self._dtype, self._tile_frames = dtype, tile_frames

    def code_vectors(self) -> tuple[Tensor, Tensor]:
        """The vectors of one codebook after another, and where each codebook starts."""
        vectors = [self.weights.code_vectors(book) for book in range(self.config.codebooks)]
        bounds = [0, *itertools.accumulate(self.config.codebook_sizes)]
        device = self.weights.device
        return torch.cat(vectors), torch.tensor(bounds, dtype=torch.int32, device=device)

    def transformer_layer(self, at: str, former: TransformerConfig) -> TransformerLayer:
        weights = self.weights

        def normed(name: str, weight: Tensor, norm: str, **options: Any) -> Conv:
            weight = weight.flatten(0, -2) * weights[f"{at}.{norm}.weight"]
            return self.layer(f"{at}.{name}", weight, norm_eps=former.norm_eps, **options)

        def scaled(name: str, scale: str) -> Conv:
            # Layer scales can be tiny, so they stay out of the half-precision matrix.
            gamma = weights[f"{at}.{scale}.gamma"]
            return self.layer(f"{at}.{name}", weights.weight(f"{at}.{name}"), scale=gamma)

        # Rope pairs adjacent channels of q and k. Reordering both alike makes it pair halves.
        qkv = weights.weight(f"{at}.attention.wqkv").unflatten(0, (3, former.n_head, -1))
        qkv[:2] = torch.cat((qkv[:2, :, 0::2], qkv[:2, :, 1::2]), 2)
        gated = torch.stack([weights.weight(f"{at}.feed_forward.{w}") for w in ("w1", "w3")], 1)
        return TransformerLayer(
            normed("attention.wqkv", qkv, "attention_norm"),
            scaled("attention.wo", "attention_layer_scale"),
            normed("feed_forward.w1", gated, "ffn_norm", activation="swiglu"),
            scaled("feed_forward.w2", "ffn_layer_scale"),
        )

    def resampler(self, linear: Conv, at: str) -> Resampler:
        weights = self.weights

        def pointwise(name: str, **options: Any) -> Conv:
            return self.layer(name, weights.weight(name), bias=weights[f"{name}.bias"], **options)

        return Resampler(
            linear,
            Depthwise(
                f"{at}.dwconv",
                weights.weight(f"{at}.dwconv.conv")[:, 0].T.contiguous(),
                weights[f"{at}.dwconv.conv.bias"],
                weights[f"{at}.norm.weight"],
                weights[f"{at}.norm.bias"],
                LAYER_NORM_EPS,
            ),
            pointwise(f"{at}.pwconv1", activation="gelu"),
            pointwise(f"{at}.pwconv2", scale=weights[f"{at}.gamma"]),
        )

    def units(self, parts: list[str], last_snake: Tensor) -> list[tuple[Conv, Conv]]:
        """Each unit applies the Snake that opens the next one, and the last `last_snake`."""
        snakes = [self.snake(f"{part}.0") for part in parts[1:]] + [last_snake]
        units = []
        for part, dilation, snake in zip(parts, DILATIONS, snakes, strict=True):
            inner = self.snake(f"{part}.2")
            wide = self.conv(f"{part}.1", snake=inner, dilation=dilation, keep_plain=False)
            units.append((wide, self.conv(f"{part}.3", snake=snake, keep_plain=part != parts[-1])))
        return units

    def conv(self, at: str, stride: int = 1, **options: Any) -> Conv:
        """With a stride, the layer takes that many steps side by side as one."""
        weight, bias = self.weights.weight(f"{at}.conv"), self.weights[f"{at}.conv.bias"]
        return self.layer(at, weight.mT, bias=bias, taps=weight.shape[2] // stride, **options)

    def layer(self, name: str, weight: Tensor, **options: Any) -> Conv:
        weight = weight.flatten(1).to(self._dtype).contiguous()
        return Conv(name, weight, tile_frames=self._tile_frames, **options)

    def snake(self, at: str) -> Tensor:
        alpha = self.weights[f"{at}.alpha"].flatten()
        return torch.stack((alpha, 1 / (alpha + 1e-9)))


def over_groups(taps: Tensor, least: int, samples_per_frame: int) -> Tensor:
    """A filter [outputs, taps, channels] as one of two taps over groups of `least` steps or more.

    The result is [group, outputs, 2 * group, channels]. It gives a filter with one input or one
    output channel the shape of a matrix product.
    """
    outputs, length, channels = taps.shape
    group = next(n for n in range(least, samples_per_frame + 1) if samples_per_frame % n == 0)
    weight = taps.new_zeros(group, outputs, 2 * group, channels)
    for step in range(group):
        weight[step, :, group + step + 1 - length : group + step + 1] = taps
    return weight
