"""Every tile choice: a default by rule, the candidates that tuning tries, and tuned tables."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch

from drama3_kernels.launch import block, blocks

FORMAT = 1
ROW_BUCKETS = (1, 4, 8, 16, 32, 64, 128, 192, 256, 320, 384, 512, 768, 1280)
_SHARED_MEMORY = 220 << 10  # a little under what Hopper and Blackwell give one program
_PROGRAMS = 132  # enough to fill a card


class Problem(NamedTuple):
    kind: str
    outputs: int
    inputs: int
    rows: int  # one of ROW_BUCKETS

    def __str__(self) -> str:
        return f"{self.kind} {self.outputs}x{self.inputs} @{self.rows}"


class Tile(NamedTuple):
    outputs: int  # weight rows of a program; they lie on the matrix unit's M axis
    rows: int = 1  # step rows of a program, on N; for attention, keys at a time
    depth: int = 0  # inputs at a time; for the recurrence, memory rows to prefetch
    splits: int = 1
    warps: int = 4
    stages: int = 1

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


LIBRARY = Tile(0, 0)  # in place of our kernel: cuBLAS for a product, FlashInfer for the experts
table: dict[str, Tile] = {}
_watchers: list[dict[Problem, None]] = []


def row_bucket(rows: int) -> int:
    return next((size for size in ROW_BUCKETS if size >= rows), ROW_BUCKETS[-1])


def pick(kind: str, outputs: int, inputs: int, rows: int) -> Tile:
    problem = Problem(kind, outputs, inputs, row_bucket(rows))
    for seen in _watchers:
        seen[problem] = None
    name = str(problem)
    if name not in table:
        table[name] = candidates(problem)[0]
    return table[name]


@contextmanager
def watch() -> Iterator[dict[Problem, None]]:
    """Collects the problems that tiles are picked for."""
    _watchers.append({})
    try:
        yield _watchers[-1]
    finally:
        _watchers.pop()


def candidates(problem: Problem) -> list[Tile]:
    """The first is the default."""
    kind, outputs, inputs, rows = problem
    if kind.startswith("row_"):
        sizes = [(16384, 4), (8192, 4), (16384, 8), (32768, 8), (8192, 2), (32768, 4)]
        tiles = [Tile(min(32, max(2, n // block(inputs))), warps=warps) for n, warps in sizes]
    elif kind == "recurrence":
        few, many = [(64, 128, 2, 2), (128, 128, 4, 1)], [(32, 32, 2, 3), (16, 16, 1, 3)]
        tiles = [
            Tile(min(n, outputs), 1, min(ahead, outputs), 1, warps, stages)
            for n, ahead, warps, stages in (few + many if rows <= 4 else many + few)
        ]
    elif kind == "attention":
        # Never fewer splits than this, or one long sequence would hold up the step.
        least = 16 if rows <= 4 else 8 if rows <= 16 else 4 if rows <= 64 else 2
        shapes = [(32, 4, 2), (32, 4, 3), (16, 4, 3), (64, 4, 2), (32, 2, 2), (16, 2, 3)]
        tiles = [Tile(0, n, 0, least, warps, stages) for n, warps, stages in shapes]
        tiles += [tile._replace(splits=2 * least) for tile in tiles if tile.warps == 2]
    elif kind == "moe":
        blackwell = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 10
        tiles = [Tile(1), LIBRARY] if blackwell else [Tile(1)]
    elif kind.startswith("experts_"):
        tiles = _expert_tiles(kind == "experts_up", outputs, rows)
    else:
        tiles = _dense_tiles(problem)
    return list(dict.fromkeys(tiles))


def _expert_tiles(up: bool, outputs: int, rows: int) -> list[Tile]:
    widths = (16,) if rows <= 32 else (16, 32) if rows <= 128 else (32, 64)
    if up:  # 128 up rows and 128 gate rows make one block of the next product's input
        # On Blackwell a tile spills registers beyond four rows a warp, on Hopper beyond eight.
        shapes = [(128, 8, 5), (128, 4, 3), (128, 4, 5), (128, 8, 3)]
    else:
        shapes = [(128, 4, 3), (64, 4, 3), (128, 4, 4)]
    return [
        Tile(m, n, 128, 1, warps, stages)
        for n, (m, warps, stages) in product(widths, shapes)
        if outputs % m == 0 and not (up and n > 8 * warps)
    ]


def _dense_tiles(problem: Problem) -> list[Tile]:
    kind, outputs, inputs, rows = problem
    if rows <= 32:
        n = max(16, rows)
        shapes = [(64, n, 128, 4, 5), (128, n, 128, 4, 5), (64, n, 256, 4, 3), (64, n, 256, 4, 5)]
        shapes += [(64, n, 128, 4, 3), (64, n, 128, 4, 8), (128, n, 128, 4, 3)]
    elif rows <= 128:
        shapes = [(64, rows, 128, 4, 4), (128, rows, 64, 8, 6), (64, rows, 64, 4, 6)]
        shapes += [(64, rows, 128, 4, 3), (128, rows, 128, 4, 4), (128, rows, 64, 4, 6)]
        shapes += [(64, rows // 2, 128, 4, 4), (64, rows, 128, 4, 6)]
    else:
        shapes = [(128, 128, 64, 8, 3), (128, 128, 64, 4, 5), (128, 256, 64, 8, 4)]
        shapes += [(128, 64, 64, 4, 6), (64, 64, 128, 4, 3)]
    tiles = []
    for m, n, depth, warps, stages in shapes:
        depth = min(depth, inputs & -inputs)
        if depth < 16:
            raise ValueError(f"the GPU kernels need widths that are multiples of 16, not {inputs}")
        if 2 * (m + n) * depth * stages <= _SHARED_MEMORY:
            # The most splits that fit one wave.
            most = _PROGRAMS // (blocks(outputs, m) * blocks(rows, n)) if kind == "split" else 1
            splits = next((s for s in (8, 4, 2) if s <= most and inputs % (s * depth) == 0), 1)
            tiles.append(Tile(m, n, depth, splits, warps, stages))
    return tiles if rows < 64 else [*tiles, LIBRARY] if rows <= 128 else [LIBRARY, *tiles]


def user_table_path() -> Path:
    """Where `sglang-drama3 tune` keeps its result for the current card."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    card = re.sub(r"\W+", "-", torch.cuda.get_device_name()).lower()
    return cache / "sglang-drama3" / f"tiles-{card}.json"


def shipped_table_path(capability: tuple[int, int]) -> Path:
    return Path(__file__).with_name("tiles_sm{}{}.json".format(*capability))


def load() -> str:
    """Takes the user's table, or else the one shipped for this architecture. Says which."""
    for path in (user_table_path(), shipped_table_path(torch.cuda.get_device_capability())):
        if path.exists():
            read(path)
            return str(path)
    return "untuned defaults; run `sglang-drama3 tune` to time the candidates on this card"


def read(path: Path) -> None:
    try:
        saved = json.loads(path.read_bytes())
        if saved["format"] != FORMAT:
            raise ValueError(f"format {saved['format']} is not {FORMAT}")
        tiles = {name: Tile(*map(int, values)) for name, values in saved["tiles"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path} is not a tile table ({error}); delete it or tune again"
        ) from error
    table.clear()
    table.update(tiles)


def write(path: Path) -> None:
    tiles = ",\n".join(f'    "{name}": {list(tile)}' for name, tile in table.items())
    head = {"format": FORMAT, "card": torch.cuda.get_device_name(), "columns": Tile._fields}
    lines = "".join(f'  "{key}": {json.dumps(value)},\n' for key, value in head.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(f'{{\n{lines}  "tiles": {{\n{tiles}\n  }}\n}}\n')
    partial.replace(path)
