"""The tiles that each kernel may take: a default by rule, and the others that tuning tries."""

from itertools import product
from typing import Any, NamedTuple

import torch

from drama3_kernels.batch import SEGMENT_ROWS
from drama3_kernels.launch import block, blocks, shared_memory

_SCRATCH = 2048  # bytes of shared memory for barriers and reductions
_DEEPEST = 512  # inputs of one product; Triton 3.8 fails to compile more for Blackwell
_PROGRAMS = 132  # enough to fill a card


class Problem(NamedTuple):
    kind: str
    outputs: int
    inputs: int
    rows: int  # one of `tiles.ROW_BUCKETS`

    def __str__(self) -> str:
        return f"{self.kind} {self.outputs}x{self.inputs} @{self.rows}"


class Tile(NamedTuple):
    outputs: int  # weight rows of a program; they lie on the matrix unit's M axis
    rows: int = 1  # step rows of a program, on N; for attention, keys at a time
    depth: int = 0  # inputs at a time; for DeltaNet, 1 to load the state before the input exists
    splits: int = 1  # of the inputs or keys; for `experts_down`, tiles that a program does in turn
    warps: int = 4
    stages: int = 1

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def options(self) -> dict[str, Any]:
        return {"num_warps": self.warps, "num_stages": self.stages}


LIBRARY = Tile(0, 0)  # in place of our kernel: cuBLAS for a product, FlashInfer for the experts


def candidates(problem: Problem) -> list[Tile]:
    """Each fits the card's shared memory. The first is the default."""
    kind, outputs, inputs, rows = problem
    if kind.startswith("row_"):
        sizes = [(16384, 8), (16384, 4), (8192, 4), (8192, 2), (32768, 8), (32768, 4)]
        tiles = [Tile(min(32, max(2, n // block(inputs))), warps=warps) for n, warps in sizes]
    elif kind == "moe":
        blackwell = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 10
        tiles = [Tile(1), LIBRARY] if blackwell else [Tile(1)]
    elif kind.startswith("experts_"):
        tiles = _expert_tiles(kind == "experts_up", outputs, rows)
    elif kind.endswith("_attention"):
        tiles = _attention_tiles(kind == "decode_attention", inputs, rows)
    elif kind in ("deltanet", "convolve", "scan"):
        tiles = _deltanet_tiles(kind, inputs, rows)
    else:
        tiles = _dense_tiles(problem)
    return list(dict.fromkeys(tiles))


def _fitted(tile: Tile, stage: int, fixed: int = 0) -> list[Tile]:
    """The tile with as many of its stages of so many bytes as fit, if it can still load ahead."""
    stages = min(tile.stages, (shared_memory() - _SCRATCH - fixed) // stage)
    return [tile._replace(stages=stages)] if stages >= min(2, tile.stages) else []


def _deltanet_tiles(kind: str, dim: int, rows: int) -> list[Tile]:
    if kind == "convolve":
        return [Tile(0, n, warps=warps) for n, warps in [(32, 2), (16, 2), (32, 4), (64, 4)]]
    if kind == "scan":
        shapes = [(64, 4, 1), (64, 4, 2), (128, 8, 2)]
        tiles = [Tile(min(m, dim), warps=warps, stages=stages) for m, warps, stages in shapes]
        stage = 2 * SEGMENT_ROWS * (3 * dim + 2 * SEGMENT_ROWS)
        return [each for tile in tiles for each in _fitted(tile, stage)]
    few = [(32, 1, 2, 1), (16, 1, 2, 2), (16, 1, 4, 1), (32, 1, 4, 1), (64, 1, 8, 1)]
    many = [(32, 0, 4, 2), (16, 0, 4, 2), (16, 0, 2, 2)]
    return [
        Tile(min(m, dim), 1, ahead, 1, warps, stages)
        for m, ahead, warps, stages in (few + many if rows <= 16 else many + few)
    ]


def _attention_tiles(decode: bool, dim: int, rows: int) -> list[Tile]:
    if decode:
        # Never fewer splits than this, or one long sequence would hold up the step.
        least = 16 if rows <= 4 else 8 if rows <= 16 else 4 if rows <= 64 else 2
        shapes = [(32, 2, 4, 1), (32, 1, 4, 3), (64, 1, 4, 1), (16, 1, 2, 3), (32, 1, 4, 1)]
        shapes = shapes if rows <= 16 else [*shapes[1:], shapes[0]]
        tiles = [Tile(0, n, 0, least * more, warps, stages) for n, more, warps, stages in shapes]
    else:
        shapes = [(64, 64, 4, 3), (64, 32, 4, 2), (64, 32, 4, 3), (128, 64, 8, 2)]
        shapes = shapes if rows <= 384 else [*shapes[1:], shapes[0]]
        tiles = [Tile(m, n, 0, 1, warps, stages) for m, n, warps, stages in shapes]
    return [
        each
        for tile in tiles
        for each in _fitted(tile, 4 * tile.rows * dim, 2 * tile.outputs * dim)
    ]


def up_stages(tile: Tile) -> int:
    """Stages of one block of weights that fit in the room of the tile's stages of two blocks."""
    return tile.stages * (256 + min(tile.rows, 32)) // (128 + tile.rows)


def _expert_tiles(up: bool, outputs: int, rows: int) -> list[Tile]:
    widths = (16,) if rows <= 32 else (16, 32) if rows <= 128 else (32, 64)
    if up:  # 128 up rows and 128 gate rows make one block of the next product's input
        # The default has eight warps, since on Blackwell wide tiles spill registers with four.
        shapes = [(1, 8, 5), (1, 4, 3), (1, 8, 3)]
    else:
        shapes = [(2, 4, 3), (1, 4, 3), (2, 4, 4), (1, 4, 4), (2, 8, 4)]
    tiles = [
        Tile(128, n, 128, splits, warps, stages)
        for n, (splits, warps, stages) in product(widths, shapes)
        if outputs % (128 * splits) == 0
    ]
    return [each for tile in tiles for each in _fitted(tile, (128 * (1 + up) + tile.rows) * 128)]


def _dense_tiles(problem: Problem) -> list[Tile]:
    kind, outputs, inputs, rows = problem
    if rows <= 32:
        n = max(16, rows)
        shapes = [(64, n, 128, 4, 5), (128, n, 128, 4, 5), (64, n, 256, 4, 3), (64, n, 256, 4, 5)]
        shapes += [(64, n, 128, 4, 3), (64, n, 128, 4, 4), (64, n, 128, 4, 8)]
        if rows <= 8:
            shapes += [(m, 8, depth, warps, stages) for m, _, depth, warps, stages in shapes[:4]]
    elif rows <= 128:
        shapes = [(64, rows, 128, 4, 4), (128, rows, 64, 8, 6), (64, rows, 64, 4, 6)]
        shapes += [(64, rows, 128, 4, 3), (128, rows, 128, 4, 4), (128, rows, 64, 4, 6)]
        shapes += [(64, rows // 2, 128, 4, 4), (64, rows, 128, 4, 6)]
    else:
        shapes = [(128, 128, 64, 8, 3), (128, 128, 64, 4, 5), (128, 256, 64, 8, 4)]
        shapes += [(128, 64, 64, 4, 6), (128, 64, 64, 4, 8), (64, 64, 128, 4, 3)]
    tiles = []
    for m, n, depth, warps, stages in shapes:
        depth = min(depth, inputs & -inputs)
        if depth < 16:
            raise ValueError(f"the GPU kernels need widths that are multiples of 16, not {inputs}")
        # The most splits that fit one wave.
        most = _PROGRAMS // (blocks(outputs, m) * blocks(rows, n)) if kind == "split" else 1
        splits = next((s for s in (8, 4, 2) if s <= most and inputs % (s * depth) == 0), 1)
        tiles += _fitted(Tile(m, n, depth, splits, warps, stages), 2 * (m + n) * depth)
    if kind == "split" and rows <= 64 and 64 <= inputs == block(inputs) <= 4 * _DEEPEST:
        # Each program loads a quarter of the inputs' weights at once, before it waits.
        n, depth = max(8, rows), inputs // 4
        tiles += _fitted(Tile(64, n, depth, 4), 2 * (64 + n) * depth)
    return tiles if rows < 64 else [*tiles, LIBRARY] if rows <= 128 else [LIBRARY, *tiles]
