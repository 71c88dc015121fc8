"""The tile that each kernel takes, from a tuned table or else by default."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from drama3_kernels import tile_tables
from drama3_kernels.fused.tile_candidates import LIBRARY as LIBRARY
from drama3_kernels.fused.tile_candidates import Problem, Tile, candidates

FORMAT = tile_tables.FORMAT
ROW_BUCKETS = (1, 4, 8, 16, 32, 64, 128, 192, 256, 320, 384, 512, 768, 1280)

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


def user_table_path() -> Path:
    """Where `sglang-drama3 tune` keeps its result for the current card."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    card = re.sub(r"\W+", "-", torch.cuda.get_device_name()).lower()
    return cache / "sglang-drama3" / f"tiles-{card}.json"


def shipped_table_path(capability: tuple[int, int]) -> Path:
    return Path(__file__).with_name("tiles_sm{}{}.json".format(*capability))


def load() -> str:
    """Takes the table shipped for this architecture, and over it the user's. Says which."""
    paths = shipped_table_path(torch.cuda.get_device_capability()), user_table_path()
    found = [path for path in paths if path.exists()]
    if not found:
        return "untuned defaults; run `sglang-drama3 tune` to time the candidates on this card"
    read(*found)
    return str(found[-1])


def read(path: Path, *later: Path) -> None:
    tables = [tile_tables.read(each, Tile) for each in (path, *later)]
    table.clear()
    for tiles in tables:
        table.update(tiles)


def write(path: Path) -> None:
    tile_tables.write(path, table, Tile._fields)
