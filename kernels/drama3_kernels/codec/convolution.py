"""Causal convolutions and linear layers, with their pointwise work fused in.

The first `savers` programs of a launch store the new history; the rest each make one tile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from drama3_kernels.codec import layers, tiles
from drama3_kernels.codec.history import LENGTH, save_history
from drama3_kernels.codec.layers import Conv, Signal
from drama3_kernels.codec.product import apply_snake, per_column, places, product, snake_terms
from drama3_kernels.launch import launch, wait

PCM_SCALE = tl.constexpr(layers.PCM_SCALE)
_RUN_TIME = ["savers", "height", "steps", "dilation"]
_DIRECT_FRAMES = 4  # a tile of more frames seldom lies within one packet


@triton.jit
def _pointwise_inputs(
    bias, scale, snake, residual, first_column, at, inside,
    BLOCK_N: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    offsets = 0.0 if bias is None else per_column(bias, first_column, BLOCK_N, OUTPUTS)
    factors = 0.0 if scale is None else per_column(scale, first_column, BLOCK_N, OUTPUTS)
    terms = 0.0 if snake is None else snake_terms(snake, first_column, BLOCK_N, OUTPUTS)
    shortcut = 0.0
    if residual is not None:
        wait()
        shortcut = tl.load(residual + at, mask=inside, other=0.0)
    return offsets, factors, terms, shortcut


@triton.jit(do_not_specialize=_RUN_TIME)
def codec_conv(
    x, x_tiles, weight, bias, scale, residual, snake, plain, snaked, history, table,
    savers, height, steps, dilation,
    CHANNELS: tl.constexpr, OUTPUTS: tl.constexpr, TAPS: tl.constexpr, FIELDS: tl.constexpr,
    NORM_EPS: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    ONE_FRAME: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    ACROSS: tl.constexpr = (OUTPUTS + BLOCK_N - 1) // BLOCK_N
    tile = tl.program_id(0) - savers
    if TAPS > 1:  # noqa: SIM102 (the outer test is made at compile time)
        if tile < 0:
            reach = (TAPS - 1) * dilation
            save_history(x, history, table, tl.program_id(0), steps, reach, CHANNELS, FIELDS)
            return
    first_row, first_column = tile // ACROSS * BLOCK_M, tile % ACROSS * BLOCK_N
    if tl.load(table + first_row // steps * FIELDS + LENGTH) == 0:
        return

    # A small tile has the registers to fetch these first, and its product hides the wait.
    EARLY: tl.constexpr = BLOCK_M * BLOCK_N <= 64 * 64
    at, inside = places(first_row, first_column, height, BLOCK_M, BLOCK_N, OUTPUTS)
    if EARLY:
        offsets, factors, terms, shortcut = _pointwise_inputs(
            bias, scale, snake, residual, first_column, at, inside, BLOCK_N, OUTPUTS
        )
    y, _ = product(
        x, x_tiles, weight, None, history, table, first_row, first_column, height, steps, dilation,
        CHANNELS, OUTPUTS, TAPS, FIELDS, NORM_EPS, BLOCK_M, BLOCK_N, 0, BLOCK_K, ONE_FRAME, TMA,
    )  # fmt: skip
    if not EARLY:
        offsets, factors, terms, shortcut = _pointwise_inputs(
            bias, scale, snake, residual, first_column, at, inside, BLOCK_N, OUTPUTS
        )

    if bias is not None:
        y += offsets[None, :]
    if ACTIVATION == "gelu":
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067811865476)
    elif ACTIVATION == "swiglu":
        gate, value = tl.split(tl.reshape(y, (BLOCK_M, BLOCK_N // 2, 2)))
        y = gate * tl.sigmoid(gate) * value
        first_column = tile % ACROSS * (BLOCK_N // 2)
        at, inside = places(first_row, first_column, height, BLOCK_M, BLOCK_N // 2, OUTPUTS // 2)
    elif ACTIVATION == "pcm":
        y = tl.floor((2.0 * tl.sigmoid(2.0 * y) - 1.0) * PCM_SCALE + 0.5)
    if scale is not None:
        y *= factors[None, :]
    if residual is not None:
        y += shortcut.to(tl.float32)
    if plain is not None:
        tl.store(plain + at, y.to(plain.dtype.element_ty), mask=inside)
    if snake is not None:
        tl.store(snaked + at, apply_snake(y, terms).to(snaked.dtype.element_ty), mask=inside)


@triton.jit
def _mix(inner, weight, first_channel, first_column, total, CHANNELS: tl.constexpr):
    columns = first_column + tl.arange(0, total.shape[1])
    channels = first_channel + tl.arange(0, inner.shape[1])
    block = tl.load(weight + columns[:, None] * CHANNELS + channels[None, :])
    return tl.dot(inner, block.T, total)


@triton.jit(do_not_specialize=_RUN_TIME)
def codec_residual_unit(
    x, x_tiles, wide, more_wide, wide_bias, wide_snake, weight, bias, residual, snake,
    plain, snaked, history, table, savers, height, steps, dilation,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, FIELDS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    MIX_STAGES: tl.constexpr, ONE_FRAME: tl.constexpr,
):  # fmt: skip
    """A tile holds every channel, so the signal between the two layers stays in registers."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    THIRD: tl.constexpr = BLOCK_N // 2
    tl.static_assert(CHANNELS == 3 * THIRD)
    first_row = (tl.program_id(0) - savers) * BLOCK_M
    if first_row < 0:
        reach = (TAPS - 1) * dilation
        save_history(x, history, table, tl.program_id(0), steps, reach, CHANNELS, FIELDS)
        return
    if tl.load(table + first_row // steps * FIELDS + LENGTH) == 0:
        return

    inner, more = product(
        x, x_tiles, wide, more_wide, history, table, first_row, 0, height, steps, dilation,
        CHANNELS, CHANNELS, TAPS, FIELDS, None, BLOCK_M, BLOCK_N, THIRD, BLOCK_K, ONE_FRAME, True,
    )  # fmt: skip
    inner += per_column(wide_bias, 0, BLOCK_N, CHANNELS)[None, :]
    inner = apply_snake(inner, snake_terms(wide_snake, 0, BLOCK_N, CHANNELS)).to(DTYPE)
    more += per_column(wide_bias, BLOCK_N, THIRD, CHANNELS)[None, :]
    more = apply_snake(more, snake_terms(wide_snake, BLOCK_N, THIRD, CHANNELS)).to(DTYPE)

    for part in tl.range(3, num_stages=MIX_STAGES):
        first_column = part * THIRD
        at, inside = places(first_row, first_column, height, BLOCK_M, THIRD, CHANNELS)
        y = _mix(inner, weight, 0, first_column, tl.zeros((BLOCK_M, THIRD), tl.float32), CHANNELS)
        y = _mix(more, weight, BLOCK_N, first_column, y, CHANNELS)
        y += per_column(bias, first_column, THIRD, CHANNELS)[None, :]
        y += tl.load(residual + at, mask=inside, other=0.0).to(tl.float32)
        if plain is not None:
            tl.store(plain + at, y.to(DTYPE), mask=inside)
        y = apply_snake(y, snake_terms(snake, first_column, THIRD, CHANNELS))
        tl.store(snaked + at, y.to(DTYPE), mask=inside)


def conv(
    layer: Conv,
    x: Tensor,
    table: Tensor,
    history: Tensor | None = None,
    residual: Tensor | None = None,
) -> Signal:
    height, outputs = len(x), len(layer.weight)
    steps = height // len(table)
    tile = tiles.conv_tile(layer, height)
    out = _outputs(layer, x)
    savers = len(table) if layer.taps > 1 else 0
    programs = savers + triton.cdiv(height, tile.rows) * triton.cdiv(outputs, tile.columns)
    direct = tile.rows <= _DIRECT_FRAMES * steps if savers else layer.norm_eps is None
    x_tiles = _described(x, tile.rows, tile) if tile.tma and direct else None
    weight = _described(layer.weight, tile.columns, tile) if tile.tma else layer.weight
    launch(
        codec_conv, (programs,),
        x, x_tiles, weight, layer.bias, layer.scale, residual, layer.snake, *_pointers(out),
        history, table, savers, height, steps, layer.dilation,
        CHANNELS=layer.channels, OUTPUTS=outputs, TAPS=layer.taps, FIELDS=table.shape[1],
        NORM_EPS=layer.norm_eps, ACTIVATION=layer.activation,
        BLOCK_M=tile.rows, BLOCK_N=tile.columns, BLOCK_K=tile.depth,
        ONE_FRAME=steps % tile.rows == 0, TMA=tile.tma,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out


def residual_unit(wide: Conv, pointwise: Conv, x: Signal, table: Tensor, history: Tensor) -> Signal:
    if wide.channels not in tiles.UNITS:
        inner = conv(wide, x.snaked, table, history).snaked
        return conv(pointwise, inner, table, residual=x.plain)
    tile, mix_stages = tiles.UNITS[wide.channels]
    height = len(x.plain)
    steps = height // len(table)
    out = _outputs(pointwise, x.plain)
    weights = [_described(wide.weight, rows, tile) for rows in (tile.columns, tile.columns // 2)]
    launch(
        codec_residual_unit, (len(table) + triton.cdiv(height, tile.rows),),
        x.snaked, _described(x.snaked, tile.rows, tile), *weights, wide.bias, wide.snake,
        pointwise.weight, pointwise.bias, x.plain, pointwise.snake, *_pointers(out),
        history, table, len(table), height, steps, wide.dilation,
        CHANNELS=wide.channels, TAPS=wide.taps, FIELDS=table.shape[1],
        BLOCK_M=tile.rows, BLOCK_N=tile.columns, BLOCK_K=tile.depth,
        MIX_STAGES=mix_stages, ONE_FRAME=steps % tile.rows == 0,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out


def _described(matrix: Tensor, rows: int, tile: tiles.Tile) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(matrix, [rows, tile.depth])


def _outputs(layer: Conv, x: Tensor) -> Signal:
    width = len(layer.weight) // (2 if layer.activation == "swiglu" else 1)
    dtype = torch.int16 if layer.activation == "pcm" else x.dtype
    wanted = (layer.keep_plain, layer.snake is not None)
    return Signal(*(x.new_empty(len(x) * keep, width, dtype=dtype) for keep in wanted))


def _pointers(signal: Signal) -> list[Tensor | None]:
    return [part if len(part) else None for part in signal]
