"""What `speak` tells its user on standard error."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from sglang_drama3.voices.textfile import Text

_BAR = "{desc} {percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left{postfix}"


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def encoding_note(name: object, text: Text) -> str:
    return f"{name} was read as {text.reading}; if that is garbled, set --encoding"


def note_encoding(name: object, text: Text) -> None:
    if text.assumed:
        say(f"note: {encoding_note(name, text)}")


def progress(title: str, total: float, delay: float = 0) -> "tqdm[Any]":
    """The time left comes from the mean rate, since takes finish in bursts."""
    interval = 0.2 if sys.stderr.isatty() else 10
    return tqdm(
        desc=title, total=total, bar_format=_BAR, smoothing=0, mininterval=interval, delay=delay
    )


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else tqdm.format_interval(seconds)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def print_lines(lines: Iterable[str]) -> None:
    """To standard output, whose encoding may lack some of the script's letters."""
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        print(line.encode(encoding, "backslashreplace").decode(encoding))
