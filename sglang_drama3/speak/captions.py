"""Subtitles for a track. A chunk's time is known, and is shared among its words by their length."""

import html
import re
import textwrap
from collections.abc import Iterator

from sglang_drama3.script.length import expected_frames
from sglang_drama3.script.splitter import split_script
from sglang_drama3.speak.timeline import Placed, Track
from sglang_drama3.speak.work import NARRATOR, heard

_ROW_CHARS = 42
# SRT has no escapes, so what a player would take for a tag or a time gets other brackets.
_MARKUP = re.compile(r"<[^<>]*>|\{[^{}]*\}|-->")
_LOOKALIKES = str.maketrans("<>{}", "‹›()")


def subtitles(track: Track, kind: str) -> Iterator[str]:
    """The text of an `srt` or `vtt` file, cue by cue."""
    if kind == "vtt":
        yield "WEBVTT\n\n"
    captions = (
        (placed.line.turn.role, *caption)
        for placed in track.placed
        for caption in _captions(placed)
    )
    for number, (role, start, stop, words) in enumerate(captions, 1):
        times = " --> ".join(_time(at / track.rate) for at in (start, stop))
        text = "\n".join(textwrap.wrap(words, max(_ROW_CHARS, len(words) * 3 // 5)))
        if kind == "vtt":
            voice = "" if role == NARRATOR else f"<v {html.escape(role.upper(), quote=False)}>"
            yield f"{times}\n{voice}{html.escape(text, quote=False)}\n\n"
        else:
            text = _MARKUP.sub(lambda markup: markup[0].translate(_LOOKALIKES), text)
            yield f"{number}\n{times.replace('.', ',')}\n{text}\n\n"


def _captions(placed: Placed) -> Iterator[tuple[float, float, str]]:
    if placed.line.turn.cue:  # a dub keeps its cues whole
        if words := heard(placed.line.turn.words):
            yield placed.start, placed.stop, words
        return
    at: float = placed.start
    for take in placed.line.takes:
        per_frame = take.samples / sum(chunk["frames"] for chunk in take.chunks)
        for chunk in take.chunks:
            samples, pieces = chunk["frames"] * per_frame, _pieces(heard(chunk["text"]))
            weights = [expected_frames(piece) for piece in pieces]
            start, total = at, sum(weights)
            for piece, weight in zip(pieces, weights, strict=True):
                if stop := samples and start + samples * weight / total:
                    yield start, stop, piece
                    start = stop
            at += samples


def _pieces(words: str) -> list[str]:
    """Two rows each: 84 Latin letters, or 42 Chinese characters, which are twice as wide."""
    wide = sum(letter >= "\u2e80" for letter in words)
    columns = (len(words) + wide) or 1
    return split_script(words, round(2 * _ROW_CHARS * len(words.encode()) / columns) or 1, 1)


def _time(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
