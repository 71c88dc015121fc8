"""CSV and TSV, with a header that names the columns."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice

from sglang_drama3.speak import names
from sglang_drama3.speak.work import (
    NARRATOR,
    Screenplay,
    SpeakError,
    Turn,
    has_speech,
    one_line,
    without_markup,
)

# The first name that a header has wins, so `line` beside `text` is left alone.
_COLUMNS = {
    "text": ("text", "dialogue", "dialog", "linetext", "dialoguetext", "transcript", "line"),
    "speaker": ("speaker", "character", "speakername", "charactername", "role", "name", "voice"),
    "id": ("id", "lineid", "key", "stringid", "filename", "file"),
    "direction": ("direction", "instructions", "emotion", "delivery"),
    "chapter": ("chapter", "scene"),
    "start": ("start", "starttime"),
    "end": ("end", "endtime"),
}
_DELIMITERS = ",;\t|"
_TITLE_ROWS = 20
_TIME = re.compile(r"(?:(?:(\d+):)?(\d+):)?(\d+(?:[.,]\d+)?)")


def read(text: str, cast: Collection[str], prose: bool) -> Screenplay:
    delimiter, header_line, header = _find_header(text)
    columns, screenplay = _columns(header), Screenplay()
    if unused := [name for at, name in enumerate(header) if name and at not in columns.values()]:
        screenplay.notes.append(f"these columns are not used: {', '.join(unused)}")
    width = max(at for at, name in enumerate(header, 1) if name)
    ids: dict[str, int] = {}
    chapter = ""
    for number, cells in _rows(text, delimiter):
        if number == header_line or not any(cells):
            continue
        if number < header_line or _columns(cells) == columns:
            reason = "above the header" if number < header_line else "the header again"
            screenplay.skip(number, reason, " ".join(cells))
            continue
        if any(cells[width:]):
            raise SpeakError(
                f"line {number}: has more cells than the header; put quotes around a text that"
                f" holds {delimiter!r}"
            )
        row = {name: cells[at] for name, at in columns.items() if at < len(cells)}
        row["text"] = one_line(without_markup(row.get("text", "").replace(r"\n", " ")))
        role, cues = names.name_and_cues(row.get("speaker", ""))
        role = role if role in cast else role.rstrip(".")
        cue_for = None if role in cast else names.production_cue(role)
        if cue_for or not has_speech(row["text"]):
            screenplay.skip(number, cue_for or "no words", " ".join(cells))
            continue
        if (key := row.get("id", "")) and ids.setdefault(key, number) != number:
            raise SpeakError(f"line {number}: the id {key!r} is also that of line {ids[key]}")
        if "speaker" in columns and not role and not prose:
            screenplay.notes.append(f"line {number} names no speaker, so it is NARRATOR's")
        if row.get("chapter") and row["chapter"] != chapter:
            screenplay.open_chapter(chapter := row["chapter"])
        words = " ".join([*cues, row["text"]])
        if role and role != NARRATOR:
            words = one_line(names.with_cues(words))
        role = role if role and not prose else NARRATOR
        direction, cue = row.get("direction", ""), _cue(row, number, columns)
        screenplay.turns.append(Turn(role, words, number, id=key, direction=direction, cue=cue))
    name = header[columns["text"]]
    if name.casefold() == "line" and unused and all(t.words.isdecimal() for t in screenplay.turns):
        raise SpeakError(f"line {header_line}: {name} holds numbers; name the words' column `text`")
    return screenplay


def _find_header(text: str) -> tuple[str, int, list[str]]:
    """The delimiter and the early row that together give the most known columns."""
    found = []
    for delimiter in _DELIMITERS:
        with suppress(SpeakError):  # quotes make no sense under the wrong delimiter
            for number, cells in islice(_rows(text, delimiter), _TITLE_ROWS):
                if "text" in (columns := _columns(cells)):
                    found.append((len(columns), delimiter, number, cells))
    if not found:
        raise SpeakError(
            "line 1: there is no header with a column `text`; add one such as id,speaker,text"
        )
    return max(found, key=lambda candidate: candidate[0])[1:]


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    source = io.StringIO(re.sub(rf'(?m)" +(?={re.escape(delimiter)}|$)', '"', text))
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = 1
    try:
        for cells in reader:
            yield number, [one_line(cell) for cell in cells]
            number = reader.line_num + 1
    except csv.Error as error:
        raise SpeakError(
            f"line {number}: a quotation mark is not closed where its cell ends ({error}). Put"
            ' quotes around the whole cell, and write each one inside it as ""'
        ) from error


def _columns(header: list[str]) -> dict[str, int]:
    keys = [re.sub(r"\(.*\)|[\W_]", "", name[:80].casefold()) for name in header]
    columns = {
        column: keys.index(spelling)
        for column, spellings in _COLUMNS.items()
        for spelling in reversed(spellings)
        if spelling in keys
    }
    timed = {"start", "end"}  # one is of no use without the other
    return columns if timed <= columns.keys() else {c: columns[c] for c in columns.keys() - timed}


def _cue(row: dict[str, str], number: int, columns: dict[str, int]) -> tuple[float, float] | None:
    if "start" not in columns:
        return None
    times = []
    for column in ("start", "end"):
        if not (time := _TIME.fullmatch(value := row.get(column, ""))):
            raise SpeakError(f"line {number}: {column} is {value!r}; write 61.5 or 00:01:01.5")
        hours, minutes, seconds = (float(part.replace(",", ".")) for part in time.groups("0"))
        times.append(3600 * hours + 60 * minutes + seconds)
    if times[1] <= times[0]:
        raise SpeakError(f"line {number}: the cue does not end after it starts")
    return times[0], times[1]
