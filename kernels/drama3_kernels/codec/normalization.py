"""The norm that closes each of the encoder's transformers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from drama3_kernels.codec.history import LENGTH
from drama3_kernels.codec.layers import Norm
from drama3_kernels.codec.product import apply_snake, per_column, snake_terms
from drama3_kernels.launch import block, launch, release, wait


@triton.jit(do_not_specialize=["steps"])
def codec_norm(
    x, weight, snake, out, table, steps,
    CHANNELS: tl.constexpr, FIELDS: tl.constexpr, EPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    time = tl.program_id(0)
    if tl.load(table + time // steps * FIELDS + LENGTH) == 0:
        return
    lanes = tl.arange(0, BLOCK)[None, :]
    factors = per_column(weight, 0, BLOCK, CHANNELS)[None, :]
    wait()
    release()
    y = tl.load(x + time * CHANNELS + lanes, mask=lanes < CHANNELS, other=0.0).to(tl.float32)
    y *= tl.rsqrt(tl.sum(y * y) / CHANNELS + EPS) * factors
    if snake is not None:
        y = apply_snake(y, snake_terms(snake, 0, BLOCK, CHANNELS))
    tl.store(out + time * CHANNELS + lanes, y.to(out.dtype.element_ty), mask=lanes < CHANNELS)


def norm(layer: Norm, x: Tensor, table: Tensor) -> Tensor:
    out = torch.empty_like(x, dtype=torch.float32 if layer.snake is None else x.dtype)
    launch(
        codec_norm, (len(x),), x, layer.weight, layer.snake, out, table, len(x) // len(table),
        CHANNELS=x.shape[1], FIELDS=table.shape[1], EPS=layer.eps, BLOCK=block(x.shape[1]),
        num_warps=4,
    )  # fmt: skip
    return out
