"""Tiles of the codec's matrix products: a default by rule, the candidates, and tuned tables."""

import math
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

from drama3_kernels import tile_tables
from drama3_kernels.codec.layers import Conv
from drama3_kernels.fused import tiles as model_tiles
from drama3_kernels.launch import INTERPRETED, blocks, shared_memory

_SCRATCH = 2048  # bytes of shared memory for barriers and reductions
_WAVE = 132  # programs that run at once when each takes a multiprocessor


class Problem(NamedTuple):
    kind: str  # "conv", "normed" (a linear layer behind its norm) or "unit" (a residual unit)
    taps: int
    channels: int
    outputs: int
    height: int  # steps of the whole call

    def __str__(self) -> str:
        return f"{self.kind} {self.outputs}x{self.taps}x{self.channels} @{self.height}"


class Tile(NamedTuple):
    rows: int  # steps of the signal
    columns: int  # a unit's tile has all channels, and mixes them this many at a time
    depth: int
    warps: int
    stages: int
    tma: bool = False  # fetch with the tensor copy engine
    tma_out: bool = False  # and store with it
    mix_stages: int = 0
    registers: int = 0  # a cap for each thread, so that more programs share a multiprocessor

    @property
    def options(self) -> dict[str, Any]:
        cap = {"maxnreg": self.registers} if self.registers else {}
        return {"num_warps": self.warps, "num_stages": self.stages, **cap}


class UnitTile(NamedTuple):
    """For a whole residual unit: its wide product, and the stages of the loop that mixes it."""

    product: Tile
    mix_stages: int

    @property
    def tile(self) -> Tile:
        return self.product._replace(tma=True, tma_out=True, mix_stages=self.mix_stages)


_tma = partial(Tile, tma=True)

# By default a product takes the first of these that covers it in one wave, or else the last.
LADDER = (
    _tma(64, 32, 128, 4, 5),
    _tma(64, 64, 128, 4, 4),
    _tma(64, 128, 64, 4, 5),
    _tma(128, 128, 64, 8, 4),
    _tma(128, 128, 64, 4, 3),
)
FEW_OUTPUTS = Tile(16, 16, 512, 2, 4)
FEW_ROWS = Tile(16, 32, 128, 4, 5)
NORMED = _tma(64, 64, 64, 4, 6)
SHALLOW = _tma(64, 128, 64, 4, 3)  # several share a multiprocessor and hide their stores
NARROW = _tma(128, 64, 64, 4, 3)
HEAD = Tile(64, 16, 128, 4, 3)
ANY_SIZE = Tile(64, 32, 32, 4, 3)
UNFUSED = Tile(0, 0, 0, 0, 0)  # a residual unit as two convolutions

_OTHERS = (
    Tile(16, 16, 256, 2, 4),
    Tile(32, 16, 512, 4, 4),
    Tile(32, 32, 256, 4, 4),
    _tma(64, 16, 256, 4, 4),
    _tma(64, 32, 256, 4, 4),
    _tma(64, 64, 64, 4, 3),
    _tma(64, 128, 128, 4, 4),
    _tma(64, 192, 64, 4, 3),
    _tma(128, 192, 32, 4, 5),
    # Blackwell's matrix unit needs 128 rows for its full rate, and keeps sums out of registers.
    _tma(128, 192, 64, 8, 5),
    _tma(128, 256, 64, 8, 4),
    _tma(256, 128, 64, 8, 4),
)
# By channels; the first is the default. Other units run as two convolutions.
UNITS = {
    64: (UnitTile(Tile(128, 32, 64, 4, 2), 2), UnitTile(Tile(128, 64, 64, 4, 3), 1)),
    96: (
        UnitTile(Tile(128, 32, 32, 4, 4), 3),
        UnitTile(Tile(128, 32, 32, 8, 5, registers=128), 3),
        UnitTile(Tile(64, 32, 32, 4, 4, registers=128), 2),
        UnitTile(Tile(256, 32, 32, 4, 4), 3),
        UnitTile(Tile(256, 32, 32, 8, 6), 3),
    ),
    128: (UnitTile(Tile(64, 64, 64, 4, 3), 2), UnitTile(Tile(128, 32, 64, 4, 3), 3)),
    192: (
        UnitTile(Tile(64, 64, 64, 4, 3), 2),
        UnitTile(Tile(128, 32, 32, 4, 5), 2),
        UnitTile(Tile(128, 64, 64, 8, 4), 3),
    ),
}

table: dict[str, Tile] = {}


def conv_problem(layer: Conv, rows: int) -> Problem:
    kind = "conv" if layer.norm_eps is None else "normed"
    return Problem(kind, layer.taps, layer.channels, len(layer.weight), rows)


def unit_problem(wide: Conv, rows: int) -> Problem:
    return conv_problem(wide, rows)._replace(kind="unit")


def widths(columns: int) -> tuple[int, int]:
    """So many columns as two tiles, whose widths must be powers of two or nothing."""
    first = 1 << columns.bit_length() - 1
    return first, columns - first


def conv_tile(layer: Conv, rows: int) -> Tile:
    return pick(conv_problem(layer, rows))


def pick(problem: Problem) -> Tile:
    return table.get(str(problem)) or candidates(problem)[0]


def candidates(problem: Problem) -> list[Tile]:
    """Each fits the card's shared memory. The first is the default."""
    if problem.kind == "unit":
        options = [unit.tile for unit in UNITS.get(problem.channels, ())] or [UNFUSED]
    elif problem.channels % 16:
        return [ANY_SIZE]
    else:
        known = (*LADDER, FEW_OUTPUTS, FEW_ROWS, NORMED, SHALLOW, NARROW, *_OTHERS)
        options = [_default(problem), *(tile for tile in known if _suits(problem, tile))]
    return list(dict.fromkeys(_fitted(problem, tile) for tile in options))


def _default(problem: Problem) -> Tile:
    kind, taps, channels, outputs, height = problem
    size = max(height, FEW_OUTPUTS.rows) * outputs
    if outputs <= HEAD.columns:
        return HEAD
    if outputs % 128:
        return ANY_SIZE if outputs % NARROW.columns else NARROW
    if size <= 2 * _WAVE * FEW_OUTPUTS.rows * FEW_OUTPUTS.columns:
        return FEW_OUTPUTS
    if height <= 2 * FEW_ROWS.rows:
        return FEW_ROWS
    if kind == "normed":
        return NORMED
    tile = next((tile for tile in LADDER if size <= _WAVE * tile.rows * tile.columns), LADDER[-1])
    shallow = taps * channels <= (1024 if taps == 1 else 256)
    return SHALLOW if shallow and tile.columns >= SHALLOW.columns else tile


def _suits(problem: Problem, tile: Tile) -> bool:
    """Whether it is worth timing: it wastes little, and neither starves nor floods the card."""
    programs = _programs(problem, tile)
    if problem.outputs <= HEAD.columns:
        return tile.columns == HEAD.columns and tile.rows >= HEAD.rows
    if problem.outputs % tile.columns or (problem.kind == "normed" and tile.rows > 64):
        return False
    if tile.rows * tile.columns <= 64 * 64 and programs > 3 * _WAVE:
        return False
    return tile.rows <= max(64, problem.height) and programs >= _WAVE // 3


def _programs(problem: Problem, tile: Tile) -> int:
    return blocks(problem.height, tile.rows) * blocks(problem.outputs, tile.columns)


def _fitted(problem: Problem, tile: Tile) -> Tile:
    """The tile itself, or the nearest that this card can run: fewer stages, then less depth."""
    if tile == UNFUSED:
        return tile
    if tile != ANY_SIZE:
        tile = tile._replace(depth=math.gcd(tile.depth, problem.channels))
    if problem.kind == "conv" and tile.tma and problem.outputs % tile.columns == 0:
        tile = tile._replace(tma_out=_programs(problem, tile) > _WAVE)
    if INTERPRETED.value:
        return tile
    driver = triton.runtime.driver.active
    if tile[:4] == LADDER[-1][:4] and driver.get_current_target().arch >= 100:
        tile = tile._replace(warps=8)  # four spill as they unload tensor memory
    while _buffers(problem, tile) > shared_memory() - _SCRATCH:
        if tile.stages > 3 or tile.depth <= 32:
            tile = tile._replace(stages=tile.stages - 1)
        else:
            tile = tile._replace(depth=tile.depth // 2)
    return tile


def _buffers(problem: Problem, tile: Tile) -> int:
    """Bytes of shared memory for the operands in flight."""
    columns = problem.channels if problem.kind == "unit" else tile.columns
    return 2 * (tile.rows + columns) * tile.depth * tile.stages


def user_table_path() -> Path:
    """Where `sglang-drama3 tune` keeps its result for the current card."""
    return beside(model_tiles.user_table_path())


def beside(model_table: Path) -> Path:
    return model_table.with_name(f"codec-{model_table.name}")


def shipped_table_path(capability: tuple[int, int]) -> Path:
    return Path(__file__).with_name("tiles_sm{}{}.json".format(*capability))


def load() -> None:
    """Takes the user's table, or else the one shipped for this architecture, if any."""
    for path in (user_table_path(), shipped_table_path(torch.cuda.get_device_capability())):
        if path.exists():
            return read(path)


def read(path: Path) -> None:
    tiles = tile_tables.read(path, _parse)
    table.clear()
    table.update(tiles)


def _parse(*values: Any) -> Tile:
    tile = Tile(*values)
    return tile._replace(tma=bool(tile.tma), tma_out=bool(tile.tma_out))


def write(path: Path) -> None:
    tile_tables.write(path, table, Tile._fields)
