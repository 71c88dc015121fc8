"""The tile that each kernel takes, from a tuned table or else by default."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from drama3_kernels.fused.tile_candidates import LIBRARY as LIBRARY
from drama3_kernels.fused.tile_candidates import Problem, Tile, candidates

FORMAT = 1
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
    tiles = {name: tile for each in (path, *later) for name, tile in _parse(each).items()}
    table.clear()
    table.update(tiles)


def _parse(path: Path) -> dict[str, Tile]:
    try:
        saved = json.loads(path.read_bytes())
        if saved["format"] != FORMAT:
            raise ValueError(f"format {saved['format']} is not {FORMAT}")
        return {name: Tile(*map(int, values)) for name, values in saved["tiles"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path} is not a tile table ({error}); delete it or tune again"
        ) from error


def write(path: Path) -> None:
    tiles = ",\n".join(f'    "{name}": {list(tile)}' for name, tile in table.items())
    head = {"format": FORMAT, "card": torch.cuda.get_device_name(), "columns": Tile._fields}
    lines = "".join(f'  "{key}": {json.dumps(value)},\n' for key, value in head.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(f'{{\n{lines}  "tiles": {{\n{tiles}\n  }}\n}}\n')
    partial.replace(path)
