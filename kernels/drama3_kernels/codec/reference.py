"""The decoder's operations in plain torch: the CPU path, and the kernels' specification.

Arithmetic is float32 whatever the signal's dtype.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from drama3_kernels.codec import frames
from drama3_kernels.codec.layers import PCM_SCALE, Codebooks, Conv, Depthwise, Signal


def embed(books: Codebooks, table: Tensor) -> tuple[Tensor, Tensor]:
    """Each frame's summed code vectors, and its rotation [frames, 2 (cos, sin), head_dim / 2].

    A code outside its codebook takes the nearest entry.
    """
    first, last = books.bounds[:-1], books.bounds[1:] - 1
    entries = first + torch.minimum(table[:, frames.CODES :].clamp(min=0), last - first)
    x = books.vectors[entries].float().sum(1).to(books.vectors.dtype)
    angles = (table[:, frames.START] + table[:, frames.INDEX])[:, None] * books.frequencies
    # The codec was trained with these rounded to bf16.
    return x, torch.stack((angles.cos(), angles.sin()), 1).bfloat16().float()


def attend(qkv: Tensor, rotation: Tensor, table: Tensor, cache: Tensor) -> Tensor:
    """Windowed attention. Rope pairs the two halves of a head.

    `cache` is [slots, 2 (keys, values), heads, window, head_dim], a ring indexed by position.
    """
    _, _, heads, window, head_dim = cache.shape
    parts = qkv.float().view(-1, 3, heads, head_dim).permute(1, 2, 0, 3)
    cos, sin = rotation.unbind(1)
    low, high = parts[:2].chunk(2, 3)
    turned = torch.cat((low * cos - high * sin, high * cos + low * sin), 3)
    queries, fresh = turned[0], torch.stack((turned[1], parts[2]))
    out = qkv.new_zeros(len(qkv), heads, head_dim)
    for rows, fields in _packets(table, 1):
        ring, start, length = (
            cache[fields[frames.SLOT]],
            fields[frames.START],
            fields[frames.LENGTH],
        )
        positions = torch.arange(max(start - window, 0), start + length, device=qkv.device)
        places = positions % window
        seen = torch.cat((ring[:, :, places[:-length]].float(), fresh[:, :, rows]), 2)
        age = positions[-length:, None] - positions
        scores = queries[:, rows] @ seen[0].mT * head_dim**-0.5
        scores.masked_fill_((age < 0) | (age >= window), -math.inf)
        out[rows] = (scores.softmax(2) @ seen[1]).transpose(0, 1)
        kept = min(length, window)
        ring[:, :, places[-kept:]] = seen[:, :, -kept:].to(ring.dtype)
    return out.flatten(1)


def depthwise(layer: Depthwise, x: Tensor, table: Tensor, history: Tensor) -> Tensor:
    y = torch.zeros_like(x, dtype=torch.float32)
    for rows, extended in _with_history(x, table, history):
        y[rows] = (extended.unfold(0, len(layer.weight), 1) * layer.weight.T).sum(2)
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
        for rows, extended in _with_history(x, table, history):
            part = y[rows]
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
    snaked = nothing
    if layer.snake is not None:
        alpha, inverse = layer.snake
        snaked = y.addcmul((y * alpha).sin_().square_(), inverse).to(x.dtype)
    return Signal(y.to(x.dtype) if layer.keep_plain else nothing, snaked)


def residual_unit(wide: Conv, pointwise: Conv, x: Signal, table: Tensor, history: Tensor) -> Signal:
    inner = conv(wide, x.snaked, table, history).snaked
    return conv(pointwise, inner, table, residual=x.plain)


def _packets(table: Tensor, steps: int) -> Iterator[tuple[slice, list[int]]]:
    """Each packet's rows in a signal of `steps` a frame, and its first row of the table."""
    for frame, fields in enumerate(table.tolist()):
        if fields[frames.LENGTH] and not fields[frames.INDEX]:
            yield slice(frame * steps, (frame + fields[frames.LENGTH]) * steps), fields


def _with_history(x: Tensor, table: Tensor, history: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Each packet's rows, and its steps behind the earlier ones. Stores the new history."""
    for rows, fields in _packets(table, len(x) // len(table)):
        extended = torch.cat((history[fields[frames.SOURCE]], x[rows]))
        history[fields[frames.TARGET]] = extended[-history.shape[1] :]
        yield rows, extended.float()
