"""Cuts one speaker's text into sentences, and sentences that are too long into parts.

Every choice is made from a bounded stretch of text, and only once more text cannot change it.
So the cuts do not depend on how the text arrives, and time is linear in it.
"""

import re
from typing import NamedTuple

import regex

from sglang_drama3.script.gaps import UNSPACED, Gap, Rank
from sglang_drama3.script.tape import MAX_SPAN, Tape

_FEED_CHARS = 1024
_SENTENCE_MARKS = re.compile(rb"[.,n]")
_ANY_MARK = re.compile(rb"[^wx]")
_CONTENT = re.compile(rb"[^ n]")
_SPAN = re.compile(rb"[A-Z]")
_CHARACTER = regex.compile(r"\X")


class Part(NamedTuple):
    text: str  # with the white space before it: the parts add up to the whole
    has_words: bool
    has_cue: bool


class Cutter:
    def __init__(self, max_bytes: int, language: str | None, clauses: bool = False) -> None:
        self._max_bytes, self._language, self._clauses = max_bytes, language, clauses
        self._horizon = max_bytes + 2 * MAX_SPAN  # no part is longer, whatever it holds
        self._tape = Tape()
        self._scanned = 0  # no sentence ends before this
        self._overlong = False  # a span has taken the part past `max_bytes`

    def feed(self, fragment: str, final: bool = False) -> list[Part]:
        """The parts that are certain. A part is once the next one's first word has begun."""
        parts = []
        for start in range(0, len(fragment) or 1, _FEED_CHARS):
            last = final and start + _FEED_CHARS >= len(fragment)
            self._tape.add(fragment[start : start + _FEED_CHARS], last)
            while self._tape.text and (cut := self._next_cut(last)):
                parts.append(self._take(cut))
        return parts

    def pause(self) -> list[Part]:
        """The waiting sentence, if it looks finished."""
        tape, end = self._tape, len(self._tape.text)
        if tape.unread or b"w" not in tape.kinds:
            return []
        gap = Gap(tape, end, end)
        if gap.start > tape.settled or (gap.start == end - 1 and tape.text[-2].isdigit()):
            return []  # inside a pair, or perhaps a number
        if gap.ends_if_spaced(self._language, self._clauses):
            return [self._take(gap.cut)]
        return []

    def _take(self, length: int) -> Part:
        kinds = self._tape.kinds[:length]
        self._scanned, self._overlong = 0, False
        return Part(self._tape.take(length), b"w" in kinds, b"C" in kinds)

    def _next_cut(self, final: bool) -> int | None:
        tape, kinds = self._tape, self._tape.kinds
        end = min(len(kinds), self._horizon)
        closed = final or tape.settled > self._horizon
        content = _CONTENT.search(kinds, 0, end)
        if content is None:
            return end if closed else None
        limit = end if self._overlong else min(end, self._limit(content.start()))
        marks = _ANY_MARK if self._overlong else _SENTENCE_MARKS
        first = kinds.find(b"w", 0, end)
        reach = min(limit, tape.settled)
        while first >= 0 and (mark := marks.search(kinds, max(first, self._scanned), reach)):
            if (word := kinds.find(b"w", mark.start(), end)) < 0:
                break
            gap = Gap(tape, mark.start(), word)
            if (ends := self._ends(gap, final)) is None:
                return None
            if ends and gap.cut <= limit:
                return gap.cut
            self._scanned = word
        if not closed and (tape.settled < limit or kinds.find(b"w", limit, end) < 0):
            return None
        if end == len(kinds) and final and not _CONTENT.search(kinds, limit):
            return end
        if self._overlong:
            return self._last_resort(content.start()) if closed else None
        if cut := self._best_cut(content.start(), limit, end):
            return cut
        self._scanned, self._overlong = 0, True
        return self._next_cut(final)

    def _ends(self, gap: Gap, final: bool) -> bool | None:
        if self._overlong and gap.rank() > Rank.TIED:
            return True
        if self._clauses and gap.rank() >= Rank.CLAUSE:
            return True
        return gap.ends_sentence(self._language, final)

    def _limit(self, start: int) -> int:
        """How far `max_bytes` reach."""
        window = self._tape.text[start : start + self._max_bytes]
        if not window.isascii():
            data = window.encode(errors="replace")[: self._max_bytes]
            window = data.decode(errors="ignore")
        return start + len(window)

    def _best_cut(self, start: int, limit: int, end: int) -> int | None:
        """In a sentence that passes `limit`. None if only a cut inside a span would do."""
        tape, kinds = self._tape, self._tape.kinds
        first, following = kinds.find(b"w", 0, limit), kinds.find(b"w", limit, end)
        run = kinds.rfind(b"w", 0, limit) + 1, end if following < 0 else following
        if run[1] - run[0] > limit - start and not _SPAN.search(kinds, start, run[1]):
            return max(self._characters(start, limit), default=None)  # a long row of marks
        best, position = (Rank.NONE, 0), first
        while first >= 0 and (mark := _ANY_MARK.search(kinds, position, limit + 1)):
            if (position := kinds.find(b"w", mark.start(), end)) < 0:
                break
            gap = Gap(tape, mark.start(), position)
            if (rank := gap.rank()) and gap.cut <= limit:
                best = max(best, (rank, gap.cut))
        if best[0] > Rank.TIED:
            return best[1]
        cuts = self._characters(start, limit)
        for cut in reversed(cuts):
            in_words = 0 <= first < cut and kinds[cut] == ord("w") and kinds[cut - 1] in b"wx"
            if in_words and UNSPACED.match(tape.text, cut) and not tape.text[cut - 1].isdigit():
                return cut
        if best[0] or _SPAN.search(kinds, start, limit + 1):
            return best[1] or None
        return first if first - start > limit - first else max(cuts, default=None)

    def _last_resort(self, start: int) -> int:
        """The horizon is reached, and there was no gap to cut at."""
        limit = self._limit(start)
        if cuts := self._characters(start, limit):
            return cuts[-1]
        return min(self._characters(start, self._horizon - 1), default=self._horizon)

    def _characters(self, start: int, limit: int) -> list[int]:
        """Where a character with its marks begins, outside spans, after `start` up to `limit`."""
        kinds = self._tape.kinds
        starts = (found.start() for found in _CHARACTER.finditer(self._tape.text, start, limit + 1))
        return [at for at in starts if at > start and kinds[at] != ord("x")]
