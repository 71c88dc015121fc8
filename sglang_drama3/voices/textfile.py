"""Reads text as people save it. The one place where callers' bytes become text."""

import codecs
import re
import unicodedata
from pathlib import Path

import regex

from sglang_drama3.prompt.text import INVISIBLE_MARKS

_UNICODE = (
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "utf-16-be",
    "utf-16-le",
    "utf-32",
    "utf-32-be",
    "utf-32-le",
)
_PLAIN = ("ascii", "utf-8", "utf-8-sig")
# Python lists these among its encodings, but they are escapes, and some take quadratic time.
_ESCAPES = ("idna", "punycode", "raw-unicode-escape", "unicode-escape", "utf-7")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9 _.:-]{0,39}")
_DOCUMENTS = {b"PK\x03\x04": "a Word or zip", b"%PDF-": "a PDF", b"{\\rtf": "an RTF"}
_LINE_BREAK = re.compile("(?<!\r)\r++\n|[\r\f\v\x85\u2028\u2029]")
_CONTROL = re.compile("[\x00-\x08\x0e-\x1f\x7f-\x9f]")
_INVISIBLE = re.compile(f"[{INVISIBLE_MARKS}]")  # joined files have byte-order marks inside
# Normalising takes the square of such a run's length. Unicode's own limit for streams is 30.
_MAX_MARKS = 100
_MARK_RUN = regex.compile(rf"(?<!\p{{M}})\p{{M}}{{{_MAX_MARKS + 1}}}")
_SAVE_AS = "save it as plain text in UTF-8"
_SAMPLE_BYTES = 4096
# Western text must always be read rightly, and beside any other legacy encoding it is not: the `è`
# of an Italian line passes for Cyrillic, and Norwegian subtitles for Chinese.
_WESTERN = "cp1252"
_AROUND_AN_ACCENT = re.compile(r"[^\n]{0,20}[^\x00-\x7f][^\n]{0,20}")


class TextFileError(ValueError):
    """The message says what is wrong, and leaves naming the file to the caller."""


class Text(str):
    """`assumed` is the encoding that was guessed, or None if it was named or is UTF-8.

    A guess can be wrong, so whoever reads text passes `assumed` on to the user.
    """

    assumed: str | None

    def __new__(cls, text: str, assumed: str | None = None) -> "Text":
        self = super().__new__(cls, text)
        self.assumed = assumed
        return self

    @property
    def reading(self) -> str:
        """The assumed encoding, with the first words in which a wrong guess would show."""
        words = _AROUND_AN_ACCENT.search(self)
        return f"{self.assumed} ({words[0].strip()!r})" if words else f"{self.assumed}"


def read_text(path: Path, encoding: str | None = None, legacy: str | None = None) -> Text:
    try:
        return decode_text(path.read_bytes(), encoding, legacy)
    except OSError as error:
        raise TextFileError(f"cannot be read: {error.strerror}") from error


def decode_text(data: bytes, encoding: str | None = None, legacy: str | None = None) -> Text:
    """NFC text whose lines end in `\\n`, from `encoding`, or else from Unicode or Windows-1252.

    `legacy` takes the place of Windows-1252, for several texts of which some may be Unicode.
    """
    for magic, kind in _DOCUMENTS.items():
        if data.startswith(magic):
            raise TextFileError(f"is {kind} file; {_SAVE_AS}")
    used = codec_name(encoding) if encoding else _guess(data, len(data), _WESTERN, "ascii")
    if legacy and used == _WESTERN and not encoding:
        used = encoding = codec_name(legacy)
    try:
        text = data.decode(used)
    except UnicodeDecodeError as error:
        problem = "damaged" if encoding or used in _UNICODE else "neither Unicode nor"
        raise TextFileError(
            f"is {problem} {used.upper()} at byte {error.start}; name its encoding, or {_SAVE_AS}"
        ) from error
    # DOS tools end a file with Ctrl-Z.
    text = _LINE_BREAK.sub("\n", _INVISIBLE.sub("", text).rstrip("\x1a\0"))
    if control := _CONTROL.search(text):
        problem = f"control character U+{ord(control[0]):04X}"
        raise TextFileError(f"has {problem} on line {_line(text, control.start())}; {_SAVE_AS}")
    if run := _MARK_RUN.search(text):
        problem = f"over {_MAX_MARKS} combining marks in a row"
        raise TextFileError(f"has {problem} on line {_line(text, run.start())}")
    return Text(unicodedata.normalize("NFC", text), None if encoding or used in _PLAIN else used)


def _line(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def decode_json(data: bytes, encoding: str | None = None) -> str:
    """JSON is Unicode unless its sender names another encoding. Raises UnicodeDecodeError."""
    used = codec_name(encoding) if encoding else _guess(data, _SAMPLE_BYTES, "utf-8")
    return data.decode(used).removeprefix("\ufeff")


def codec_name(encoding: str) -> str:
    """Python's name for an encoding that a user named."""
    try:
        if _NAME.fullmatch(encoding) and (name := codecs.lookup(encoding).name) not in _ESCAPES:
            "a".encode(name)  # refuses codecs that are not for text, such as zlib
            return name
    except (LookupError, UnicodeError):
        pass
    raise TextFileError(f"cannot be read as {encoding[:40]!a}; name an encoding such as cp1252")


def _guess(data: bytes, sample_bytes: int, default: str, *others: str) -> str:
    import chardet

    guess = chardet.detect(
        data,
        max_bytes=max(sample_bytes, 1),
        compat_names=False,
        include_encodings=(*_UNICODE, default, *others),
        no_match_encoding=default,
    )
    return guess["encoding"] or "utf-8"  # None is its word for bytes that look like no text


def read_transcript(clip: Path, encoding: str | None = None, legacy: str | None = None) -> Text:
    """The text in the `.txt` or `.lab` file beside a clip, on one line."""
    path = transcript_path(clip)
    if path is None:
        raise TextFileError(f"{clip.name} has no transcript; put its words in {clip.stem}.txt")
    try:
        text = read_text(path, encoding, legacy)
    except TextFileError as error:
        raise TextFileError(f"{path.name} {error}") from error
    if not (words := text.split()):
        raise TextFileError(f"{path.name} is empty; it should hold the words of {clip.name}")
    return Text(" ".join(words), text.assumed)


def transcript_path(clip: Path) -> Path | None:
    candidates = (clip.with_suffix(suffix) for suffix in (".txt", ".TXT", ".lab"))
    return next((path for path in candidates if path.is_file()), None)
