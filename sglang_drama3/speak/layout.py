"""The names of a run's files. All are checked before anything is rendered."""

import os
import re
import unicodedata
from itertools import groupby
from pathlib import Path

from sglang_drama3.speak.lines import Line
from sglang_drama3.speak.output import FORMATS, check_output
from sglang_drama3.speak.work import SpeakError, one_line

# What Windows forbids too, since that is where a game's files go next.
_FORBIDDEN = r'<>:"/\\|?*\x00-\x1f'
_SAFE_NAME = re.compile(
    rf"(?!\.|(?i:con|prn|aux|nul|com\d|lpt\d)(?:\.|$))[^{_FORBIDDEN}]+(?<![. ])"
)
_NAME_BYTES = 200


class Layout:
    """For `-o out.mp3`: the file `out.mp3` or the folder `out`, and `out.*` beside it."""

    def __init__(self, output: Path, per: str) -> None:
        self.per = per
        if per != "work" and (not output.suffix or output.is_dir()):
            output = output if output.name not in ("", "..") else output.resolve()
            output = Path(f"{output}.wav")
        if output.suffix.lower() not in FORMATS:
            raise SpeakError(f"-o {output}: the name must end in one of {', '.join(FORMATS)}")
        self.output, self.stem = output, output.with_suffix("")
        self.takes = Path(f"{self.stem}.takes")
        self.manifest = Path(f"{self.stem}.speak.json")

    def files(self, lines: list[Line], titles: list[str]) -> dict[Path, list[Line]]:
        if self.per == "work":
            return {self.output: lines}
        if self.per == "line":
            return self._line_files(lines)
        digits = max(2, len(str(len(titles))))
        return {
            self._inside(f"{chapter + 1:0{digits}} {_slug(titles[chapter])}".strip()): list(group)
            for chapter, group in groupby(lines, lambda line: line.chapter)
        }

    def check(self, files: dict[Path, list[Line]], inputs: list[Path], subtitles: str) -> None:
        if self.per == "work":
            check_output(self.output, inputs)
        elif not os.access(self.stem.resolve().parent, os.W_OK | os.X_OK):
            raise SpeakError(f"-o {self.output}: {self.stem.parent} is not a folder to write in")
        elif self.stem.exists() and not self.stem.is_dir():
            raise SpeakError(f"-o {self.output}: {self.stem} exists and is not a folder")
        sources, folder = {path.resolve() for path in inputs}, self.stem.resolve()
        for path in files:
            if self.per != "work" and not path.resolve().is_relative_to(folder):
                raise SpeakError(f"{path} leads out of {self.stem} through a link")
            for written in (path, subtitle_path(path, subtitles)):
                if written.resolve() in sources:
                    raise SpeakError(f"-o {self.output}: {written} is one of the inputs")

    def _line_files(self, lines: list[Line]) -> dict[Path, list[Line]]:
        files, taken = {}, dict[str, Line]()
        for count, line in enumerate(lines, 1):
            name = line.turn.id or f"{count:04} {_slug(line.turn.role)}".strip()
            if Path(name).suffix.lower() in FORMATS:
                name = name.rpartition(".")[0]
            if not all(map(_is_safe, name.split("/"))):
                raise SpeakError(
                    f"line {line.turn.line}: the id {line.turn.id!r} cannot name a file inside"
                    f" {self.stem}; use letters, digits, _ and -, with / between folders"
                )
            other = taken.setdefault(unicodedata.normalize("NFKC", name).casefold(), line)
            if other is not line:
                raise SpeakError(
                    f"line {line.turn.line}: the id {name!r} names the same file as line"
                    f" {other.turn.line}, at least where letter case is ignored"
                )
            files[self._inside(name)] = [line]
        return files

    def _inside(self, name: str) -> Path:
        return self.stem / f"{name}{self.output.suffix}"


def subtitle_path(audio: Path, kind: str) -> Path:
    """Not `film.srt`, which may well be the user's own. Players find this name too."""
    return audio.with_suffix(f".speak.{kind}")


def incomplete_path(audio: Path) -> Path:
    return audio.with_suffix(f".incomplete{audio.suffix}")


def _is_safe(name: str) -> bool:
    return bool(_SAFE_NAME.fullmatch(name)) and len(name.encode()) <= _NAME_BYTES


def _slug(title: str) -> str:
    words = one_line(re.sub(f"[{_FORBIDDEN}]", " ", title))
    return words.encode()[: _NAME_BYTES // 2].decode(errors="ignore").strip(". ")
