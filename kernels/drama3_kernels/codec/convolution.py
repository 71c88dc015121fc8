"""Causal convolutions and linear layers, with their pointwise work fused in.

The first `savers` programs of a launch store the new history; the rest each make one tile.
"""

from typing import Any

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
def _fetch(
    signal, first_time, first_column, height,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """A tile of a signal [height, WIDTH], which is a pointer or a descriptor."""
    if isinstance(signal, tl.tensor_descriptor):
        return signal.load([first_time, first_column])
    else:
        at, inside = places(first_time, first_column, height, BLOCK_M, BLOCK_N, WIDTH)
        return tl.load(signal + at, mask=inside, other=0.0)


@triton.jit
def _put(signal, first_time, first_column, height, y, WIDTH: tl.constexpr):
    if isinstance(signal, tl.tensor_descriptor):
        signal.store([first_time, first_column], y.to(signal.dtype))
    else:
        at, inside = places(first_time, first_column, height, y.shape[0], y.shape[1], WIDTH)
        tl.store(signal + at, y.to(signal.dtype.element_ty), mask=inside)


@triton.jit
def _pointwise_inputs(
    bias, scale, snake, residual, first_time, first_column, height,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    offsets = 0.0 if bias is None else per_column(bias, first_column, BLOCK_N, OUTPUTS)
    factors = 0.0 if scale is None else per_column(scale, first_column, BLOCK_N, OUTPUTS)
    terms = 0.0 if snake is None else snake_terms(snake, first_column, BLOCK_N, OUTPUTS)
    shortcut = 0.0
    if residual is not None:
        wait()
        shortcut = _fetch(residual, first_time, first_column, height, BLOCK_M, BLOCK_N, OUTPUTS)
    return offsets, factors, terms, shortcut


@triton.jit
def _finish(
    y, inputs, plain, snaked, first_time, first_column, height,
    OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr,
    BIASED: tl.constexpr, SCALED: tl.constexpr, RESIDUAL: tl.constexpr,
):  # fmt: skip
    offsets, factors, terms, shortcut = inputs
    WIDTH: tl.constexpr = OUTPUTS // 2 if ACTIVATION == "swiglu" else OUTPUTS
    if BIASED:
        y += offsets[None, :]
    if ACTIVATION == "gelu":
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067811865476)
    elif ACTIVATION == "swiglu":
        gate, value = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
        y = gate * tl.sigmoid(gate) * value
        first_column = tl.multiple_of(first_column // 2, y.shape[1])
    elif ACTIVATION == "pcm":
        y = tl.floor((2.0 * tl.sigmoid(2.0 * y) - 1.0) * PCM_SCALE + 0.5)
    if SCALED:
        y *= factors[None, :]
    if RESIDUAL:
        y += shortcut.to(tl.float32)
    if plain is not None:
        _put(plain, first_time, first_column, height, y, WIDTH)
    if snaked is not None:
        _put(snaked, first_time, first_column, height, apply_snake(y, terms), WIDTH)


@triton.jit(do_not_specialize=_RUN_TIME)
def codec_conv(
    x, x_tiles, weight, more_weight, bias, scale, snake, residual, plain, snaked, history, table,
    savers, height, steps, dilation,
    CHANNELS: tl.constexpr, OUTPUTS: tl.constexpr, TAPS: tl.constexpr, FIELDS: tl.constexpr,
    NORM_EPS: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, MORE_N: tl.constexpr, BLOCK_K: tl.constexpr,
    ONE_FRAME: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """MORE_N is nothing or half of BLOCK_N. A tile that has it is finished in thirds."""
    COLUMNS: tl.constexpr = BLOCK_N + MORE_N
    ACROSS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    PART_N: tl.constexpr = MORE_N if MORE_N else BLOCK_N
    tile = tl.program_id(0) - savers
    if TAPS > 1:  # noqa: SIM102 (the outer test is made at compile time)
        if tile < 0:
            reach = (TAPS - 1) * dilation
            save_history(x, history, table, tl.program_id(0), steps, reach, CHANNELS, FIELDS)
            return
    first_time, first_column = tile // ACROSS * BLOCK_M, tile % ACROSS * COLUMNS
    if tl.load(table + first_time // steps * FIELDS + LENGTH) == 0:
        return

    # A small tile has the registers to fetch these first, and its product hides the wait.
    EARLY: tl.constexpr = BLOCK_M * BLOCK_N <= 64 * 64 and not MORE_N
    if EARLY:
        inputs = _pointwise_inputs(
            bias, scale, snake, residual, first_time, first_column, height, BLOCK_M, PART_N, OUTPUTS
        )
    y, more = product(
        x, x_tiles, weight, more_weight, history, table,
        first_time, first_column, height, steps, dilation, CHANNELS, OUTPUTS, TAPS, FIELDS,
        NORM_EPS, BLOCK_M, BLOCK_N, MORE_N, BLOCK_K, ONE_FRAME, TMA,
    )  # fmt: skip
    if MORE_N:
        low, high = tl.split(tl.permute(tl.reshape(y, (BLOCK_M, 2, MORE_N)), (0, 2, 1)))
        parts = low, high, more
    else:
        parts = (y,)  # type: ignore[assignment]
    for part in tl.static_range(COLUMNS // PART_N):
        column = first_column + part * PART_N
        if not EARLY:
            inputs = _pointwise_inputs(
                bias, scale, snake, residual, first_time, column, height, BLOCK_M, PART_N, OUTPUTS
            )
        _finish(
            parts[part], inputs, plain, snaked, first_time, column, height,
            OUTPUTS, ACTIVATION, bias is not None, scale is not None, residual is not None,
        )  # fmt: skip


@triton.jit(do_not_specialize=_RUN_TIME)
def codec_residual_unit(
    x, x_tiles, wide, more_wide, wide_bias, wide_snake, weight, more_weight, bias, snake,
    residual, plain, snaked, history, table, savers, height, steps, dilation,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, FIELDS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    MIX_N: tl.constexpr, MIX_STAGES: tl.constexpr, ONE_FRAME: tl.constexpr,
):  # fmt: skip
    """A tile holds every channel, so the signal between the two layers stays in registers."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    MORE_N: tl.constexpr = CHANNELS - BLOCK_N
    first_time = (tl.program_id(0) - savers) * BLOCK_M
    if first_time < 0:
        reach = (TAPS - 1) * dilation
        save_history(x, history, table, tl.program_id(0), steps, reach, CHANNELS, FIELDS)
        return
    if tl.load(table + first_time // steps * FIELDS + LENGTH) == 0:
        return

    inner, more = product(
        x, x_tiles, wide, more_wide, history, table, first_time, 0, height, steps, dilation,
        CHANNELS, CHANNELS, TAPS, FIELDS, None, BLOCK_M, BLOCK_N, MORE_N, BLOCK_K, ONE_FRAME, True,
    )  # fmt: skip
    if MORE_N:  # first, since it frees the registers that the wider part needs
        more += per_column(wide_bias, BLOCK_N, MORE_N, CHANNELS)[None, :]
        more = apply_snake(more, snake_terms(wide_snake, BLOCK_N, MORE_N, CHANNELS)).to(DTYPE)
    inner += per_column(wide_bias, 0, BLOCK_N, CHANNELS)[None, :]
    inner = apply_snake(inner, snake_terms(wide_snake, 0, BLOCK_N, CHANNELS)).to(DTYPE)

    for part in tl.range(CHANNELS // MIX_N, num_stages=MIX_STAGES):
        first_column = part * MIX_N
        y = tl.dot(inner, weight.load([first_column, 0]).T)
        if MORE_N:
            y = tl.dot(more, more_weight.load([first_column, BLOCK_N]).T, y)
        y += per_column(bias, first_column, MIX_N, CHANNELS)[None, :]
        y += residual.load([first_time, first_column])
        if plain is not None:
            plain.store([first_time, first_column], y.to(DTYPE))
        y = apply_snake(y, snake_terms(snake, first_column, MIX_N, CHANNELS))
        snaked.store([first_time, first_column], y.to(DTYPE))


def conv(
    layer: Conv,
    x: Tensor,
    table: Tensor,
    history: Tensor | None = None,
    residual: Tensor | None = None,
) -> Signal:
    height, outputs = len(x), len(layer.weight)
    steps = height // len(table)
    tile = tiles.conv_tile(layer, steps * (layer.tile_frames or len(table)))
    out = empty_outputs(layer, x)
    savers = len(table) if layer.taps > 1 else 0
    programs = savers + triton.cdiv(height, tile.rows) * triton.cdiv(outputs, tile.columns)
    direct = tile.rows <= _DIRECT_FRAMES * steps if savers else layer.norm_eps is None
    x_tiles = _described(x, tile.rows, tile.depth) if tile.tma and direct else None
    first, more = tiles.widths(tile.columns)
    weight = _described(layer.weight, first, tile.depth) if tile.tma else layer.weight
    signals: list[Any] = [residual, *(part if len(part) else None for part in out)]
    if tile.tma_out:
        signals = [_described(signal, tile.rows, more or first) for signal in signals]
    launch(
        codec_conv, (programs,),
        x, x_tiles, weight, _described(layer.weight, more, tile.depth),
        layer.bias, layer.scale, layer.snake, *signals,
        history, table, savers, height, steps, layer.dilation,
        CHANNELS=layer.channels, OUTPUTS=outputs, TAPS=layer.taps, FIELDS=table.shape[1],
        NORM_EPS=layer.norm_eps, ACTIVATION=layer.activation,
        BLOCK_M=tile.rows, BLOCK_N=first, MORE_N=more, BLOCK_K=tile.depth,
        ONE_FRAME=steps % tile.rows == 0, TMA=tile.tma, **tile.options,
    )  # fmt: skip
    return out


def residual_unit(wide: Conv, pointwise: Conv, x: Signal, table: Tensor, history: Tensor) -> Signal:
    height = len(x.plain)
    steps = height // len(table)
    tile = tiles.pick(tiles.unit_problem(wide, steps * (wide.tile_frames or len(table))))
    if tile == tiles.UNFUSED:
        inner = conv(wide, x.snaked, table, history).snaked
        return conv(pointwise, inner, table, residual=x.plain)
    out, widths = empty_outputs(pointwise, x.plain), tiles.widths(wide.channels)
    launch(
        codec_residual_unit, (len(table) + triton.cdiv(height, tile.rows),),
        x.snaked, _described(x.snaked, tile.rows, tile.depth),
        *(_described(wide.weight, width, tile.depth) for width in widths), wide.bias, wide.snake,
        *(_described(pointwise.weight, tile.columns, width) for width in widths),
        pointwise.bias, pointwise.snake,
        *(_described(signal, tile.rows, tile.columns) for signal in (x.plain, *out)),
        history, table, len(table), height, steps, wide.dilation,
        CHANNELS=wide.channels, TAPS=wide.taps, FIELDS=table.shape[1],
        BLOCK_M=tile.rows, BLOCK_N=widths[0], BLOCK_K=tile.depth,
        MIX_N=tile.columns, MIX_STAGES=tile.mix_stages, ONE_FRAME=steps % tile.rows == 0,
        **tile.options,
    )  # fmt: skip
    return out


def _described(matrix: Tensor | None, rows: int, columns: int) -> TensorDescriptor | None:
    """For the tensor copy engine, in tiles of this size. None if there is nothing to copy."""
    if matrix is None or not (len(matrix) and columns and rows):
        return None
    return TensorDescriptor.from_tensor(matrix, [rows, columns])


def empty_outputs(layer: Conv, x: Tensor) -> Signal:
    width = len(layer.weight) // (2 if layer.activation == "swiglu" else 1)
    dtype = torch.int16 if layer.activation == "pcm" else x.dtype
    wanted = (layer.keep_plain, layer.snake is not None)
    return Signal(*(x.new_empty(len(x) * keep, width, dtype=dtype) for keep in wanted))
