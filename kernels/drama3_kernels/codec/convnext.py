"""The opening of a ConvNeXt block: a causal depthwise convolution and LayerNorm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from drama3_kernels.codec.history import LENGTH, locate, save_history
from drama3_kernels.codec.layers import Depthwise
from drama3_kernels.launch import launch, release, wait


@triton.jit(do_not_specialize=["savers", "steps"])
def codec_depthwise(
    x, weight, bias, norm_weight, norm_bias, out, history, table, savers, steps,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, FIELDS: tl.constexpr, NORM_EPS: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """The first `savers` programs store the new history; the rest each make one step."""
    time = tl.program_id(0) - savers
    if time < 0:
        save_history(x, history, table, tl.program_id(0), steps, TAPS - 1, CHANNELS, FIELDS)
        return
    fields = table + time // steps * FIELDS
    if tl.load(fields + LENGTH) == 0:
        return
    step, fresh, old = locate(x, history, fields, time, time % steps, steps, TAPS - 1, CHANNELS)
    lanes = tl.arange(0, BLOCK)
    inside = lanes < CHANNELS
    y = tl.load(bias + lanes, mask=inside, other=0.0)
    wait()
    release()
    for back in tl.static_range(TAPS):
        source = tl.where(back <= step, fresh, old) - back * CHANNELS
        taps = tl.load(weight + (TAPS - 1 - back) * CHANNELS + lanes, mask=inside, other=0.0)
        y += taps * tl.load(source + lanes, mask=inside, other=0.0).to(tl.float32)
    y = tl.where(inside, y - tl.sum(y) / CHANNELS, 0.0)
    y *= tl.rsqrt(tl.sum(y * y) / CHANNELS + NORM_EPS)
    y = y * tl.load(norm_weight + lanes, mask=inside) + tl.load(norm_bias + lanes, mask=inside)
    tl.store(out + time * CHANNELS + lanes, y.to(out.dtype.element_ty), mask=inside)


def depthwise(layer: Depthwise, x: Tensor, table: Tensor, history: Tensor) -> Tensor:
    out = torch.empty_like(x)
    launch(
        codec_depthwise, (len(table) + len(x),),
        x, layer.weight, layer.bias, layer.norm_weight, layer.norm_bias, out, history, table,
        len(table), len(x) // len(table),
        CHANNELS=layer.channels, TAPS=len(layer.weight), FIELDS=table.shape[1],
        NORM_EPS=layer.norm_eps, BLOCK=triton.next_power_of_2(layer.channels), num_warps=4,
    )  # fmt: skip
    return out
