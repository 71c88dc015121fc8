"""One reader for each kind of file. Each is imported, with its parser, only when it is needed."""

import importlib
import re
import sys
from collections.abc import Collection
from pathlib import Path

from sglang_drama3.speak.console import encoding_note
from sglang_drama3.speak.screenplay import checked, read_screenplay
from sglang_drama3.speak.work import Screenplay, SpeakError
from sglang_drama3.voices.textfile import TextFileError, decode_text

FORMATS = ("text", "fountain", "markdown", "epub", "srt", "vtt", "csv")

_SUFFIXES = {f".{name}": name for name in FORMATS[1:]} | {
    ".spmd": "fountain",
    ".md": "markdown",
    ".webvtt": "vtt",
    ".tsv": "csv",
}
_MODULES = {"srt": "subtitles", "vtt": "subtitles", "csv": "table"}
# For standard input, and for a file that an editor saved as .txt.
_OPENINGS = {
    "vtt": re.compile(r"\s*WEBVTT\b"),
    "srt": re.compile(r"\s*(?:\d+[ \t]*\n)?[\d:,.]+ *--> *\d"),
    "csv": re.compile(r'(?i)\s*(?:"?[\w ]{1,20}"?[,;\t]){1,20}"?text"?(?:[,;\t]"?[\w ]+"?)*\n'),
    "fountain": re.compile(r"(?s)(?=.*?\n\n@?[A-Z][A-Z .]{1,30}\n\S)(?:.*?\n)?(?:INT|EXT)[./]"),
    "markdown": re.compile(r"(?sm).*?(?:^#{1,6} \S|\]\(https?:)"),
}
_OPENING_CHARS = 2000


def read(
    name: str, kind: str | None, encoding: str | None, cast: Collection[str], prose: bool
) -> Screenplay:
    """`name` is a path, or `-` for standard input. With `prose`, the narrator says it all."""
    try:
        data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
        return _read(data, kind or _SUFFIXES.get(Path(name).suffix.lower()), encoding, cast, prose)
    except OSError as error:
        raise SpeakError(f"{name}: cannot be read: {error.strerror}") from error
    except (TextFileError, SpeakError) as error:
        raise SpeakError(f"{name}: {error}") from error


def _read(
    data: bytes, kind: str | None, encoding: str | None, cast: Collection[str], prose: bool
) -> Screenplay:
    if kind == "epub" or (not kind and b"application/epub+zip" in data[:100]):
        from sglang_drama3.speak.readers import epub

        return checked(epub.read(data, encoding, cast), cast)
    decoded = decode_text(data, encoding)
    text = decoded.replace("\xa0", " ")  # from a web page; no parser takes it for a space
    opening = text[:_OPENING_CHARS]
    kind = kind or next((kind for kind, it in _OPENINGS.items() if it.match(opening)), "text")
    if kind == "text":
        screenplay = read_screenplay(text, cast, prose)
    else:
        reader = importlib.import_module(f"{__name__}.{_MODULES.get(kind, kind)}")
        screenplay = checked(reader.read(text, cast, prose), cast)
    if decoded.assumed:
        screenplay.notes.append(encoding_note("the script", decoded))
    return screenplay
