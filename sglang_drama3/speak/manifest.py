"""The record of a run that lies beside its audio. docs/speak.md describes the keys."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sglang_drama3.speak.lines import Line
from sglang_drama3.speak.output import replacing
from sglang_drama3.speak.timeline import Placed, Track, overrun
from sglang_drama3.speak.work import Screenplay

FORMAT = 1


def write_manifest(
    path: Path,
    facts: dict[str, Any],
    screenplay: Screenplay,
    lines: list[Line],
    titles: list[str],
    tracks: list[Track],
) -> None:
    """Paths in it start from its own folder."""
    places = {id(placed.line): (track, placed) for track in tracks for placed in track.placed}
    manifest = {
        "format": FORMAT,
        "title": screenplay.title,
        "author": screenplay.author,
        **facts,
        "files": [_file(track, titles, path.parent) for track in tracks],
        "lines": [_line(line, places.get(id(line)), path.parent) for line in lines],
        "skipped": [asdict(skipped) for skipped in screenplay.skipped],
    }
    with replacing(path) as partial, partial.open("w", encoding="utf-8", errors="replace") as file:
        json.dump(manifest, file, ensure_ascii=False, indent=1)


def _file(track: Track, titles: list[str], folder: Path) -> dict[str, Any]:
    return {
        "path": os.path.relpath(track.path, folder),
        "seconds": _seconds(track.samples, track),
        "chapters": [
            {"title": title, "start": _seconds(start, track), "end": _seconds(stop, track)}
            for title, start, stop in track.chapters(titles)
        ],
    }


def _line(line: Line, place: tuple[Track, Placed] | None, folder: Path) -> dict[str, Any]:
    turn = line.turn
    entry: dict[str, Any] = {
        "line": turn.line,
        "id": turn.id or None,
        "role": turn.role.upper(),
        "text": turn.words,
        "direction": line.direction or None,
        "take": line.number,
        "status": "failed" if line.error else "cut" if line.cut else "ok",
    }
    if turn.cue:
        entry |= {"cue": turn.cue, "overrun": round(overrun(line), 3)}
    if place is None:
        return entry | {"error": line.error}
    track, placed = place
    parts = [
        {"path": os.path.relpath(take.path, folder), "seed": take.seed, "guard": take.guard}
        for take in line.takes
    ]
    return entry | {
        "file": os.path.relpath(track.path, folder),
        "start": _seconds(placed.start, track),
        "end": _seconds(placed.stop, track),
        "parts": parts,
    }


def _seconds(samples: int, track: Track) -> float:
    return round(samples / track.rate, 3)
