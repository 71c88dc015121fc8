"""The file in which a table of tuned tiles is kept."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import torch

FORMAT = 1
_Tile = TypeVar("_Tile")


def read(path: Path, make_tile: Callable[..., _Tile]) -> dict[str, _Tile]:
    """`make_tile` takes the integers of one entry."""
    try:
        saved = json.loads(path.read_bytes())
        if saved["format"] != FORMAT:
            raise ValueError(f"format {saved['format']} is not {FORMAT}")
        return {name: make_tile(*map(int, values)) for name, values in saved["tiles"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path} is not a tile table ({error}); delete it or tune again"
        ) from error


def write(path: Path, table: Mapping[str, Sequence[int]], columns: Sequence[str]) -> None:
    tiles = ",\n".join(f'    "{name}": {list(map(int, tile))}' for name, tile in table.items())
    head = {"format": FORMAT, "card": torch.cuda.get_device_name(), "columns": columns}
    lines = "".join(f'  "{key}": {json.dumps(value)},\n' for key, value in head.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(f'{{\n{lines}  "tiles": {{\n{tiles}\n  }}\n}}\n')
    partial.replace(path)
