"""Cuts long text into chunks as Fish's inference code does, in time linear in the text."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator

from sglang_drama3.prompt.text import SPEAKER_TAG, WHITE_SPACE, is_blank, speaker_tag

SENTENCE_ENDS = ".!?;。！？；…\n"
CLAUSE_ENDS = ",:，：、"

# Spans that are never cut: a special token, a bracketed cue, and a paired tag (see `PairedTags`).
SIMPLE_SPAN = re.compile(r"<\|[^|>]+\|>|\[[^\[\]]*\]")
OPENING_TAG = re.compile(r"<([A-Za-z][\w-]*)")

_SPAN_START = re.compile(rf"{SIMPLE_SPAN.pattern}|<(?=[A-Za-z])")
_CLOSING_TAG = re.compile(r"</([A-Za-z][\w-]*)>")
_SENTENCE_END = re.compile(f"[{SENTENCE_ENDS}]")
_FINER_CUTS = (re.compile(f"(?<=[{CLAUSE_ENDS}])"), re.compile("(?<= )"))


def split_script(
    text: str,
    max_bytes: int,
    max_speakers: int,
    *,
    language: str | None = None,
    split_turns: bool = False,
    markdown: bool = False,
) -> list[str]:
    """The chunks of a text; none if it holds only tags and white space.

    With speaker tags, every segment of a chunk repeats its tag.
    """
    max_speakers = 1 if split_turns else max_speakers
    opening, *rest = SPEAKER_TAG.split(text)
    if not rest:
        return _split_turn(text, max_bytes)
    chunks: list[list[str]] = []
    size, speakers = 0, set[int]()
    for speaker, turn in zip([0, *map(int, rest[::2])], [opening, *rest[1::2]], strict=True):
        for piece in _split_turn(turn, max_bytes):
            segment = f"{speaker_tag(speaker)} {piece}"
            size += byte_length(segment)
            speakers.add(speaker)
            if not chunks or size > max_bytes or len(speakers) > max_speakers:
                chunks.append([])
                size, speakers = byte_length(segment), {speaker}
            chunks[-1].append(segment)
    return ["\n".join(segments) for segments in chunks]


def partition(text: str, max_bytes: int) -> list[str]:
    """Parts that add up to the text. Only a span that is never cut can pass `max_bytes`."""
    return list(_pack(_pieces(text, max_bytes), max_bytes))


def byte_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))


class PairedTags:
    """Finds where `<name ...>...</name>` ends.

    A regular expression would search to the end of the text for every tag that is never closed.
    """

    def __init__(self, text: str) -> None:
        self._text = text
        self._closings: dict[str, list[int]] = defaultdict(list)
        for closing in _CLOSING_TAG.finditer(text):
            self._closings[closing[1]].append(closing.start())
        self._name_lengths = sorted({len(name) for name in self._closings})
        self._angles = [angle.start() for angle in re.finditer(">", text)]

    def end(self, start: int) -> int | None:
        opening = OPENING_TAG.match(self._text, start)
        angle = bisect_left(self._angles, start)
        if opening is None or angle == len(self._angles):
            return None
        # The name may stop at any word boundary: `</a>` closes `<a-b>` if no `</a-b>` does.
        run = opening[1] + "-"
        for length in reversed(self._name_lengths[: bisect_left(self._name_lengths, len(run))]):
            if (run[length - 1] == "-") == (run[length] == "-"):
                continue
            closings = self._closings.get(run[:length], ())
            nearest = bisect_left(closings, self._angles[angle])
            if nearest < len(closings):
                return closings[nearest] + length + len("</>")
        return None


def _split_turn(text: str, max_bytes: int) -> list[str]:
    if is_blank(text):
        return []
    if byte_length(text) <= max_bytes:
        return [text]
    return [chunk for part in partition(text, max_bytes) if (chunk := part.strip(WHITE_SPACE))]


def _pieces(text: str, max_bytes: int) -> Iterator[str]:
    pairs, done = PairedTags(text), 0
    position = 0
    while found := _SPAN_START.search(text, position):
        end = pairs.end(found.start()) if found[0] == "<" else found.end()
        position = end or found.end()
        if end:
            yield from _sentence_pieces(text[done : found.start()], max_bytes)
            yield text[found.start() : end]
            done = end
    yield from _sentence_pieces(text[done:], max_bytes)


def _sentence_pieces(stretch: str, max_bytes: int) -> Iterator[str]:
    start = 0
    for mark in _SENTENCE_END.finditer(stretch):
        at = mark.start()
        if mark[0] == "." and stretch[at - 1 : at].isdigit() and stretch[at + 1 : at + 2].isdigit():
            continue
        yield from _fit(stretch[start : at + 1], max_bytes)
        start = at + 1
    yield from _fit(stretch[start:], max_bytes)


def _fit(piece: str, max_bytes: int, level: int = 0) -> Iterator[str]:
    """Cuts a piece that is too long at clauses, then at spaces, then between code points."""
    if byte_length(piece) <= max_bytes:
        yield piece
    elif level < len(_FINER_CUTS):
        for part in _FINER_CUTS[level].split(piece):
            yield from _fit(part, max_bytes, level + 1)
    else:
        yield from _pack(piece, max_bytes)


def _pack(pieces: Iterable[str], max_bytes: int) -> Iterator[str]:
    current: list[str] = []
    size = 0
    for piece in filter(None, pieces):
        added = byte_length(piece)
        if current and size + added > max_bytes:
            yield "".join(current)
            current, size = [], 0
        current.append(piece)
        size += added
    if current:
        yield "".join(current)
