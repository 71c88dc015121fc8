"""Writes a request's instructions, language and duration into the text of its chunks."""

import re
from collections.abc import Callable
from functools import lru_cache
from itertools import accumulate, pairwise

from sglang_drama3.errors import RequestError
from sglang_drama3.prompt.text import (
    LANGUAGE_HINT,
    LENGTH_HINT,
    SPEAKER_TAG,
    WHITE_SPACE,
    as_words,
    is_blank,
    tag_turn,
)
from sglang_drama3.script.length import expected_frames
from sglang_drama3.script.speech import Speech

NO_DIRECTION = "[] "  # counts as one tag
_TURN = re.compile(rf"{SPEAKER_TAG.pattern}\s*+(?!<\|speaker|\Z)")


def directed_chunks(
    speech: Speech, frame_rate: float, split: Callable[[str, str | None], list[str]]
) -> list[str]:
    """The chunks as the model reads them. A hint in the text wins over the same field.

    `split` takes a text and its language.
    """
    text, hints = closing_hints(speech.text)
    language, frames = hints.get(LANGUAGE_HINT, speech.language), _frames(speech, frame_rate)
    as_written = not speech.language and frames is None
    if LENGTH_HINT in hints:
        frames = int(hints[LENGTH_HINT])
    chunks = split(text, language)
    if as_written and chunks == [text]:
        chunks, language, frames = [speech.text], None, None
    shares = _share(frames, chunks) if frames is not None else None
    if direction := _direction(speech.instructions):
        chunks = [_direct(chunk, direction) for chunk in chunks]
    if language:
        chunks = [_add_language(chunk, language) for chunk in chunks]
    if shares:
        chunks = [f"{chunk} [audio tokens: {n}]" for chunk, n in zip(chunks, shares, strict=True)]
    return chunks


def without_direction(chunk: str, speech: Speech) -> str:
    """A chunk as its length should be judged: however long, instructions are not read aloud."""
    direction = _direction(speech.instructions)
    return chunk.replace(direction, NO_DIRECTION) if direction else chunk


def without_hints(text: str) -> str:
    return LENGTH_HINT.sub("", LANGUAGE_HINT.sub("", text)).strip(WHITE_SPACE)


def closing_hints(text: str) -> tuple[str, dict[re.Pattern[str], str]]:
    """A hint that closes the text covers all of it, unless other lines have hints of their own."""
    hints: dict[re.Pattern[str], str] = {}
    while (rest := text.rstrip(WHITE_SPACE)).endswith("]"):
        start = max(rest.rfind("["), 0)
        found = LENGTH_HINT.fullmatch(rest, start) or LANGUAGE_HINT.fullmatch(rest, start)
        before = rest[:start].removesuffix(" ")
        if not found or found.re.search(before) or is_blank(SPEAKER_TAG.sub("", before)):
            break
        text, hints[found.re] = before, found[1]
    return text, hints


def _frames(speech: Speech, frame_rate: float) -> int | None:
    """What the request's fields ask for, unless its text has a hint."""
    seconds = speech.duration_seconds
    if not (speech.duration_frames or seconds):
        return None
    if not LENGTH_HINT.search(speech.text):
        return speech.duration_frames or max(1, round((seconds or 0) * frame_rate))
    if seconds:
        raise RequestError("duration_seconds", "cannot be sent with [audio tokens: N] in input")
    return None


@lru_cache(maxsize=64)  # every chunk asks for it
def _direction(instructions: str | None) -> str:
    words = as_words(instructions) if instructions else ""
    return words and f"[{words}] "


def _share(frames: int, chunks: list[str]) -> list[int]:
    """By expected length. They add up to `frames`, except that no chunk gets less than one."""
    if len(chunks) == 1:
        return [frames]
    ends = list(accumulate(expected_frames(SPEAKER_TAG.sub("", chunk)) for chunk in chunks))
    spare = max(0, frames - len(chunks))
    marks = [round(spare * end / ends[-1]) for end in [0, *ends]]
    return [1 + after - before for before, after in pairwise(marks)]


def _direct(chunk: str, direction: str) -> str:
    """Puts the direction before each speaker's first words."""
    directed: set[str] = set()

    def open_turn(turn: re.Match[str]) -> str:
        first = turn[1] not in directed
        directed.add(turn[1])
        return turn[0] + direction if first else turn[0]

    if tag_turn(chunk) == chunk:
        return _TURN.sub(open_turn, chunk)
    directed.add("0")
    return direction + _TURN.sub(open_turn, chunk)


def _add_language(chunk: str, language: str) -> str:
    """After the line, and before a duration that closes it."""
    if LANGUAGE_HINT.search(chunk):
        return chunk
    start = max(chunk.rfind("["), 0)
    if LENGTH_HINT.fullmatch(chunk.rstrip(WHITE_SPACE), start):
        return f"{chunk[:start].removesuffix(' ')} [language: {language}] {chunk[start:]}"
    return f"{chunk} [language: {language}]"
