"""The codec's operations in plain torch: the CPU path, and the kernels' specification.

Arithmetic is float32 whatever the signal's dtype.
"""

import itertools
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from drama3_kernels.codec import frames
from drama3_kernels.codec.layers import (
    PCM_SCALE,
    Attention,
    Codebooks,
    Conv,
    Depthwise,
    Norm,
    Quantizer,
    Signal,
)


def embed(books: Codebooks, table: Tensor) -> tuple[Tensor, Tensor]:
    """Each frame's summed code vectors, and its rotation [frames, 2 (cos, sin), head_dim / 2].

    A code outside its codebook takes the nearest entry.
    """
    first, last = books.bounds[:-1], books.bounds[1:] - 1
    entries = first + torch.minimum(table[:, frames.CODES :].clamp(min=0), last - first)
    x = books.vectors[entries].float().sum(1).to(books.vectors.dtype)
    return x, _rotation(table[:, frames.START] + table[:, frames.INDEX], books.frequencies)


def attend(qkv: Tensor, rotation: Tensor, table: Tensor, cache: Tensor) -> Tensor:
    """Windowed attention. Rope pairs the two halves of a head.

    `cache` is [slots, 2 (keys, values), heads, window, head_dim], a ring indexed by position.
    """
    return _attend(qkv, rotation, table, cache, cache.shape[3])


def attend_clips(layer: Attention, qkv: Tensor, table: Tensor, cache: Tensor) -> Tensor:
    """`attend` for long packets of several steps a frame. A ring holds a window and a packet."""
    steps = len(qkv) // len(table)
    starts = (table[:, frames.START] + table[:, frames.INDEX]) * steps
    positions = starts[:, None] + torch.arange(steps, device=qkv.device)
    rotation = _rotation(positions.flatten(), layer.frequencies)
    return _attend(qkv, rotation, table, cache, layer.window)


def _rotation(positions: Tensor, frequencies: Tensor) -> Tensor:
    angles = positions[:, None] * frequencies
    # The codec was trained with these rounded to bf16.
    return torch.stack((angles.cos(), angles.sin()), 1).bfloat16().float()


def _attend(qkv: Tensor, rotation: Tensor, table: Tensor, cache: Tensor, window: int) -> Tensor:
    _, _, heads, capacity, head_dim = cache.shape
    steps = len(qkv) // len(table)
    parts = qkv.float().view(-1, 3, heads, head_dim).permute(1, 2, 0, 3)
    cos, sin = rotation.unbind(1)
    low, high = parts[:2].chunk(2, 3)
    turned = torch.cat((low * cos - high * sin, high * cos + low * sin), 3)
    queries, fresh = turned[0], torch.stack((turned[1], parts[2]))
    out = qkv.new_zeros(len(qkv), heads, head_dim)
    for span, fields in _packets(table, steps):
        ring = cache[fields[frames.SLOT]]
        start, length = fields[frames.START] * steps, fields[frames.LENGTH] * steps
        positions = torch.arange(max(start - window, 0), start + length, device=qkv.device)
        places = positions % capacity
        seen = torch.cat((ring[:, :, places[:-length]].float(), fresh[:, :, span]), 2)
        age = positions[-length:, None] - positions
        scores = queries[:, span] @ seen[0].mT * head_dim**-0.5
        scores.masked_fill_((age < 0) | (age >= window), -math.inf)
        out[span] = (scores.softmax(2) @ seen[1]).transpose(0, 1)
        kept = min(length, capacity)
        ring[:, :, places[-kept:]] = seen[:, :, -kept:].to(ring.dtype)
    return out.flatten(1)


def norm(layer: Norm, x: Tensor, table: Tensor) -> Tensor:
    y = F.rms_norm(x.float(), x.shape[1:], layer.weight, layer.eps)
    return y if layer.snake is None else _snake(y, layer.snake).to(x.dtype)


def quantize(layer: Quantizer, latent: Tensor, table: Tensor) -> Tensor:
    """Int32 [frames, codebooks]. Each codebook takes its nearest direction to what is left."""
    codes = []
    for book, (first, end) in enumerate(itertools.pairwise(layer.bounds.tolist())):
        query = F.linear(latent, layer.projections[book], layer.biases[book])
        codes.append((query @ layer.directions[:, first:end]).argmax(1))
        latent = latent - layer.vectors[first + codes[-1]]
    return torch.stack(codes, 1).int()


def depthwise(layer: Depthwise, x: Tensor, table: Tensor, history: Tensor) -> Tensor:
    y = torch.zeros_like(x, dtype=torch.float32)
    for span, extended in _with_history(x, table, history):
        y[span] = (extended.unfold(0, len(layer.weight), 1) * layer.weight.T).sum(2)
    y += layer.bias
    y = F.layer_norm(y, y.shape[1:], layer.norm_weight, layer.norm_bias, layer.norm_eps)
    return y.to(x.dtype)


def conv(
    layer: Conv,
    x: Tensor,
    table: Tensor,
    history: Tensor | None = None,
    residual: Tensor | None = None,
) -> Signal:
    """See `Conv`. A layer with several taps reads and updates `history`."""
    weight = layer.weight.float()
    if history is None:
        inputs = x.float()
        if layer.norm_eps is not None:
            inputs = F.rms_norm(inputs, x.shape[1:], eps=layer.norm_eps)
        y = F.linear(inputs, weight)
    else:
        y = weight.new_zeros(len(x), len(weight))
        taps = weight.T.chunk(layer.taps)
        for span, extended in _with_history(x, table, history):
            part = y[span]
            for tap, matrix in enumerate(taps):
                part.addmm_(extended.narrow(0, tap * layer.dilation, len(part)), matrix)
    if layer.bias is not None:
        y += layer.bias
    nothing = x.new_empty(0)
    if layer.activation == "pcm":
        return Signal((y.tanh() * PCM_SCALE).round().to(torch.int16), nothing)
    if layer.activation == "gelu":
        y = F.gelu(y)
    elif layer.activation == "swiglu":
        y = F.silu(y[:, 0::2]) * y[:, 1::2]
    if layer.scale is not None:
        y *= layer.scale
    if residual is not None:
        y += residual
    snaked = nothing if layer.snake is None else _snake(y, layer.snake).to(x.dtype)
    return Signal(y.to(x.dtype) if layer.keep_plain else nothing, snaked)


def residual_unit(wide: Conv, pointwise: Conv, x: Signal, table: Tensor, history: Tensor) -> Signal:
    inner = conv(wide, x.snaked, table, history).snaked
    return conv(pointwise, inner, table, residual=x.plain)


def _snake(y: Tensor, terms: Tensor) -> Tensor:
    alpha, inverse = terms
    return y.addcmul((y * alpha).sin_().square_(), inverse)


def _packets(table: Tensor, steps: int) -> Iterator[tuple[slice, list[int]]]:
    """Each packet's span in a signal of `steps` a frame, and its first entry of the table."""
    for frame, fields in enumerate(table.tolist()):
        if fields[frames.LENGTH] and not fields[frames.INDEX]:
            yield slice(frame * steps, (frame + fields[frames.LENGTH]) * steps), fields


def _with_history(x: Tensor, table: Tensor, history: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Each packet's span, and its steps behind the earlier ones. Stores the new history."""
    for span, fields in _packets(table, len(x) // len(table)):
        extended = torch.cat((history[fields[frames.SOURCE]], x[span]))
        history[fields[frames.TARGET]] = extended[-history.shape[1] :]
        yield span, extended.float()
