"""Packs the sentences of a whole text into chunks."""

from collections.abc import Iterable, Iterator
from typing import Any

from sglang_drama3.prompt.text import SPEAKER_TAG, WHITE_SPACE, is_blank, speaker_tag
from sglang_drama3.script import retired
from sglang_drama3.script.cutter import Cutter
from sglang_drama3.script.sentences import unwrap
from sglang_drama3.script.tape import Tape

_PEEK_CHARS = 1024


def split_script(
    text: str,
    max_bytes: int,
    max_speakers: int,
    *,
    language: str | None = None,
    split_turns: bool = False,
) -> list[str]:
    """The chunks of a text; none if it holds only tags and white space.

    With speaker tags, every turn in a chunk opens with its tag.
    """
    opening, *rest = SPEAKER_TAG.split(text)
    if not rest:
        return _split_turn(opening, max_bytes, language)
    if not is_blank(opening) and not _holds(opening, b"w"):
        opening, rest[1] = "", opening + rest[1]  # a cue before the first tag
    chunks: list[list[str]] = []
    size, speakers = 0, set[int]()
    for speaker, turn in zip([0, *map(int, rest[::2])], [opening, *rest[1::2]], strict=True):
        for part in _split_turn(turn, max_bytes, language):
            line = f"{speaker_tag(speaker)} {part}"
            size += byte_length(line)
            speakers.add(speaker)
            crowded = len(speakers) > (1 if split_turns else max_speakers)
            if not chunks or size > max_bytes or crowded:
                chunks.append([])
                size, speakers = byte_length(line), {speaker}
            chunks[-1].append(line)
    texts = ["\n".join(lines) for lines in chunks]
    if len(texts) > 1:
        return [chunk for chunk in texts if _holds(chunk, b"wC")] or texts
    return texts


def partition(text: str, max_bytes: int, language: str | None = None) -> list[str]:
    """Parts that add up to the text. White space aside, only a span can pass `max_bytes`."""
    parts = Cutter(max_bytes, language).feed(text, final=True)
    return list(_pack((part.text for part in parts), max_bytes))


def byte_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))


def __getattr__(name: str) -> Any:
    return retired.find(__name__, name)


def _holds(text: str, kinds: bytes) -> bool:
    """Whether any character is of one of these kinds, as `tape` lists them."""
    tape = Tape()
    for start in range(0, len(text), _PEEK_CHARS):
        tape.add(text[start : start + _PEEK_CHARS], start + _PEEK_CHARS >= len(text))
        if any(kind in tape.kinds for kind in kinds):
            return True
        tape.take(tape.settled)
    return False


def _split_turn(text: str, max_bytes: int, language: str | None) -> list[str]:
    if is_blank(text):
        return []
    fits = byte_length(text) <= max_bytes
    if fits and unwrap(text) == text:
        return [text]
    parts = Cutter(max_bytes, language).feed(text, final=True)
    if fits:
        return ["".join(unwrap(part.text) for part in parts)]
    # Marks that fit beside no words are left out, unless they are all there is.
    spoken = any(part.has_words or part.has_cue for part in parts)
    texts = (
        unwrap(part.text) if part.has_words or part.has_cue or not spoken else " " for part in parts
    )
    return [chunk for part in _pack(texts, max_bytes) if (chunk := part.strip(WHITE_SPACE))]


def _pack(parts: Iterable[str], max_bytes: int) -> Iterator[str]:
    current: list[str] = []
    size = 0
    for part in parts:
        if size and size + byte_length(part.rstrip(WHITE_SPACE)) > max_bytes:
            yield "".join(current)
            current, size = [], 0
        current.append(part)
        size += byte_length(part if size else part.lstrip(WHITE_SPACE))
    if current:
        yield "".join(current)
