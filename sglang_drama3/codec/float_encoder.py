"""The encoder in plain float32 torch: the CPU path, and the reference for the kernels.

Signals are [time, channels] unless noted.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_drama3.codec import layout
from sglang_drama3.codec.checkpoint import CodecWeights, rope_frequencies
from sglang_drama3.codec.config import DILATIONS, KERNEL, LAYER_NORM_EPS, TransformerConfig


class FloatEncoder:
    def __init__(self, weights: CodecWeights) -> None:
        self.config = weights.config
        self._tensors = _encoder_tensors(weights)
        self._vectors = [weights.code_vectors(book) for book in range(self.config.codebooks)]

    def latent(self, samples: Tensor, window_frames: int) -> Tensor:
        """[frames, latent]: what the codes approximate."""
        config = self.config
        samples = F.pad(samples, (0, -len(samples) % config.samples_per_frame))
        x = self._downsample(samples, window_frames)
        at = layout.encoder_transformer_prefix(config)
        x = self._transformer(x, at, config.encoder_transformer)
        last = len(config.encoder_rates) + 1
        x = self._snake(x.T, f"encoder.block.{last}").T
        x = self._short_conv(x, f"encoder.block.{last + 1}")
        for index, factor in enumerate(config.downsample_factors):
            x = self._short_conv(x, f"quantizer.downsample.{index}.0", factor)
            x = self._convnext(x, f"quantizer.downsample.{index}.1")
        return self._transformer(x, layout.PRE_MODULE, config.quantizer_transformer)

    def _downsample(self, samples: Tensor, window_frames: int) -> Tensor:
        hop, reach = 1, KERNEL - 1
        for rate in self.config.encoder_rates:
            reach += ((KERNEL - 1) * sum(DILATIONS) + rate) * hop
            hop *= rate
        overlap = math.ceil(reach / hop) * hop
        window = max(window_frames * self.config.samples_per_frame, 2 * overlap)
        parts = []
        for start in range(0, max(len(samples) - overlap, 1), window - overlap):
            part = samples[start : start + window]
            steps = slice(overlap // hop if start else 0, len(part) // hop)
            if samples.is_cuda:  # one shape, so that cuDNN plans once
                part = F.pad(part, (0, window - len(part)))
            parts.append(self._conv_stack(part[None]).T[steps])
        return torch.cat(parts)

    def _conv_stack(self, x: Tensor) -> Tensor:
        """On [channels, time]."""
        x = self._conv(x, "encoder.block.0")
        units = len(DILATIONS)
        for block, rate in enumerate(self.config.encoder_rates, 1):
            at = f"encoder.block.{block}.block"
            for unit, dilation in enumerate(DILATIONS):
                part = f"{at}.{unit}.block"
                inner = self._conv(self._snake(x, f"{part}.0"), f"{part}.1", dilation=dilation)
                x = self._conv(self._snake(inner, f"{part}.2"), f"{part}.3").add_(x)
            x = self._conv(self._snake(x, f"{at}.{units}"), f"{at}.{units + 1}", stride=rate)
        return x

    def _conv(self, x: Tensor, at: str, stride: int = 1, dilation: int = 1) -> Tensor:
        """On [channels, time]."""
        weight, bias = self._affine(f"{at}.conv")
        if padding := (weight.shape[2] - 1) * dilation + 1 - stride:
            x = F.pad(x, (padding, 0))
        return F.conv1d(x, weight, bias, stride=stride, dilation=dilation)

    def _snake(self, x: Tensor, at: str) -> Tensor:
        """On [channels, time]."""
        alpha = self._tensors[f"{at}.alpha"][0]
        return torch.addcdiv(x, (x * alpha).sin_().square_(), alpha + 1e-9)

    def _short_conv(self, x: Tensor, at: str, stride: int = 1) -> Tensor:
        """A convolution as a matrix product, which needs no plan for each new length."""
        weight, bias = self._affine(f"{at}.conv")
        return F.linear(_windows(x, weight.shape[2], stride).flatten(1), weight.flatten(1), bias)

    def _convnext(self, x: Tensor, at: str) -> Tensor:
        weight, bias = self._affine(f"{at}.dwconv.conv")
        inner = (_windows(x, KERNEL, 1) * weight[:, 0]).sum(2) + bias
        inner = F.layer_norm(inner, x.shape[1:], *self._affine(f"{at}.norm"), LAYER_NORM_EPS)
        inner = F.gelu(F.linear(inner, *self._affine(f"{at}.pwconv1")))
        return x + self._tensors[f"{at}.gamma"] * F.linear(inner, *self._affine(f"{at}.pwconv2"))

    def _transformer(self, x: Tensor, at: str, config: TransformerConfig) -> Tensor:
        def norm(x: Tensor, name: str) -> Tensor:
            return F.rms_norm(x, x.shape[1:], self._tensors[f"{name}.weight"], config.norm_eps)

        def linear(x: Tensor, name: str) -> Tensor:
            return F.linear(x, self._tensors[f"{name}.weight"])

        positions = torch.arange(len(x), device=x.device)
        angles = positions[:, None] * rope_frequencies(config).to(x.device)
        turns = torch.complex(angles.cos().bfloat16().float(), angles.sin().bfloat16().float())
        for index in range(config.n_layer):
            layer = f"{at}.layers.{index}"
            qkv = linear(norm(x, f"{layer}.attention_norm"), f"{layer}.attention.wqkv")
            inner = linear(_attend(qkv, turns, config), f"{layer}.attention.wo")
            x = x.addcmul(inner, self._tensors[f"{layer}.attention_layer_scale.gamma"])
            inner = norm(x, f"{layer}.ffn_norm")
            gate = F.silu(linear(inner, f"{layer}.feed_forward.w1"))
            inner = gate * linear(inner, f"{layer}.feed_forward.w3")
            inner = linear(inner, f"{layer}.feed_forward.w2")
            x = x.addcmul(inner, self._tensors[f"{layer}.ffn_layer_scale.gamma"])
        return norm(x, f"{at}.norm")

    def quantize(self, rest: Tensor) -> Tensor:
        codes = []
        for codebook, vectors in enumerate(self._vectors):
            at = layout.quantizer_prefix(codebook)
            weight, bias = self._affine(f"{at}.in_proj")
            # A query's own length scales all of its cosines alike, so it needs no normalising.
            query = F.linear(rest, weight[:, :, 0], bias)
            codes.append(F.linear(query, self._tensors[f"{at}.codebook.weight"]).argmax(1))
            rest = rest - vectors[codes[-1]]
        return torch.stack(codes)

    def _affine(self, at: str) -> tuple[Tensor, Tensor]:
        return self._tensors[f"{at}.weight"], self._tensors[f"{at}.bias"]


def _encoder_tensors(weights: CodecWeights) -> dict[str, Tensor]:
    """What encoding reads, with weight norm folded in and codebook entries of unit length."""
    tensors: dict[str, Tensor] = {}
    for name in layout.tensor_shapes(weights.config):
        if name.startswith(("decoder.", "quantizer.upsample.", layout.POST_MODULE)):
            continue
        if name.endswith(".bias"):
            prefix = name.removesuffix(".bias")
            tensors |= {name: weights[name], f"{prefix}.weight": weights.weight(prefix)}
        elif name.endswith(".codebook.weight"):
            tensors[name] = F.normalize(weights[name])
        elif not name.endswith(layout.CONV_NORM + layout.PROJECTION_NORM):
            tensors[name] = weights[name]
    return tensors


def _windows(x: Tensor, taps: int, stride: int) -> Tensor:
    """[time / stride, channels, taps]: the inputs of each step of a causal convolution."""
    return F.pad(x, (0, 0, taps - stride, 0)).unfold(0, taps, stride)


def _attend(qkv: Tensor, turns: Tensor, config: TransformerConfig) -> Tensor:
    steps, window = len(qkv), config.window
    qkv = qkv.view(steps, 3, config.n_head, -1).permute(1, 2, 0, 3)
    pairs = torch.view_as_complex(qkv[:2].unflatten(3, (-1, 2)))
    queries, keys = torch.view_as_real(pairs * turns).flatten(3)
    positions = torch.arange(steps, device=qkv.device)
    parts = []
    for start in range(0, steps, window):
        asking, seen = slice(start, start + window), slice(max(start - window, 0), start + window)
        age = positions[asking, None] - positions[seen]
        scores = queries[:, asking] @ keys[:, seen].mT * config.head_dim**-0.5
        scores.masked_fill_((age < 0) | (age >= window), -math.inf)
        parts.append(scores.softmax(2) @ qkv[2, :, seen])
    return torch.cat(parts, 1).transpose(0, 1).flatten(1)
