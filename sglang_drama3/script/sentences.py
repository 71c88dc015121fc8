"""Cuts text that arrives in fragments into sentences, as early as is safe."""

import re

from sglang_drama3.prompt.text import SPEAKER_TAG, WHITE_SPACE, leading_speaker, speaker_tag
from sglang_drama3.script.splitter import (
    CLAUSE_ENDS,
    OPENING_TAG,
    SENTENCE_ENDS,
    SIMPLE_SPAN,
    byte_length,
    partition,
)

# A cue or tag that is still open after this many characters is taken for plain text.
_MAX_SPAN = 1000
# Also the stops of Indic scripts, Arabic, Urdu, Armenian, Ethiopic, Burmese and Khmer.
_SENTENCE_ENDS = SENTENCE_ENDS + "।॥؟۔։።။។"
_CLOSERS = "\"'”’»)）」』"
_OPEN_SPAN = re.compile(r"\[[^\[\]]*|<(?:\|[^|>]*\|?)?")
_LAST_WORD = re.compile(r"(?<![\w.'’])[\w.]*\Z")
_TITLE = re.compile(
    "capt|col|dr|fig|gen|hon|jr|lt|mlle|mme|mr|mrs|ms|mt|prof|rev|sgt|sr|sra|st|vol|vs", re.I
)
_DOTTED = re.compile(r"(?:[^\W\d]\.)+[^\W\d]")  # e.g, U.S, p.m
_LIST_NUMBER = re.compile(r"\s*\d{1,3}\.")
_CONTENT = re.compile(rf"[^\s{_SENTENCE_ENDS}{CLAUSE_ENDS}{_CLOSERS}]")


class SentenceSplitter:
    """Never cuts a span or a decimal, nor after a title, an initial or a list item's number.

    Each sentence opens with its speaker's tag, once any tag has been seen.
    """

    def __init__(
        self,
        max_bytes: int,
        clauses: bool = False,
        *,
        language: str | None = None,
        markdown: bool = False,
    ) -> None:
        ends = _SENTENCE_ENDS + (CLAUSE_ENDS if clauses else "")
        self._stops = re.compile(rf"[<\[]|[{ends}][{ends}{_CLOSERS}]{{0,16}}")
        self._max_bytes = max_bytes
        self._text = ""
        self._scanned = 0  # `_text` has no cut and no open span before this
        self._speaker: str | None = None

    def feed(self, fragment: str) -> list[str]:
        """The sentences that this fragment completes."""
        self._text += fragment
        return self._sentences(self._scan(final=False))

    def flush(self) -> list[str]:
        """Whatever is left to say."""
        parts = [*self._scan(final=True), self._text]
        self._text, self._scanned = "", 0
        return self._sentences(parts)

    def _scan(self, final: bool) -> list[str]:
        """Takes the finished parts off `_text`."""
        text, parts = self._text, []
        start, position = 0, self._scanned
        while stop := self._stops.search(text, position):
            if stop[0] in "<[":
                end = _span_end(text, stop.start(), final)
            elif (cuts := _cuts(text, stop)) is not None:
                end = stop.end()
                if cuts and not _LIST_NUMBER.fullmatch(text, start, end):
                    parts.append(text[start:end])
                    start = end
            else:
                end = None
            if end is None:
                position = stop.start()
                break
            position = end
        else:
            position = len(text)
        # Text with no sentence end must not wait for ever.
        if byte_length(text[start:position]) > self._max_bytes:
            for part in partition(text[start:position], self._max_bytes)[:-1]:
                parts.append(part)
                start += len(part)
        self._text, self._scanned = text[start:], position - start
        return parts

    def _sentences(self, parts: list[str]) -> list[str]:
        sentences = []
        for part in parts:
            sentence = part.strip(WHITE_SPACE)
            if _CONTENT.search(SPEAKER_TAG.sub("", sentence)):
                untagged = self._speaker and leading_speaker(sentence) is None
                sentences.append(f"{self._speaker} {sentence}" if untagged else sentence)
            if speakers := SPEAKER_TAG.findall(sentence):
                self._speaker = speaker_tag(int(speakers[-1]))
        return sentences


def _span_end(text: str, start: int, final: bool) -> int | None:
    """Where to go on after the `<` or `[` at `start`; None if that depends on text to come."""
    window = text[start : start + _MAX_SPAN]
    if span := SIMPLE_SPAN.match(window):
        return start + span.end()
    opening = OPENING_TAG.match(window)
    if opening and (angle := window.find(">")) > 0:
        closing = f"</{opening[1]}>"
        if (found := window.find(closing, angle)) > 0:
            return start + found + len(closing)
    may_grow = not final and len(window) < _MAX_SPAN
    return None if may_grow and (opening or _OPEN_SPAN.fullmatch(window)) else start + 1


def _cuts(text: str, stop: re.Match[str]) -> bool | None:
    """Whether a run of punctuation ends a sentence; None if the next character decides."""
    marks, following = stop[0], text[stop.end() : stop.end() + 1]
    if "\n" in marks or not marks.rstrip(_CLOSERS).isascii():
        return True
    if following and not following.isspace():  # 3.14, example.com, 12:30
        return not following.isascii() and not following.isdigit()
    found = _LAST_WORD.search(text, max(0, stop.start() - 32), stop.start())
    word = found[0] if found else ""
    if not following and len(marks) == 1 and word[-1:].isdigit():
        return None
    if marks != ".":
        return True
    if len(word) == 1 and word.isalpha() and (word.isupper() or word.islower()):
        return False
    return not (_TITLE.fullmatch(word) or _DOTTED.fullmatch(word))
