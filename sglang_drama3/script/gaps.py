"""A gap is all that stands between two words. It has one place for a cut, and a rank."""

import re
from enum import IntEnum

import regex

from sglang_drama3.script.stops import ends_sentence
from sglang_drama3.script.tape import Tape

UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]")

_CONTEXT = 48  # characters on either side that may decide
# What stays with the words before. A quotation mark goes by what it touches, since languages
# disagree on which way each one faces.
_TRAILING = re.compile(
    rb"(?:.*[HE]x*)?"  # all up to the last hint or closing tag,
    rb"(?:[^ nCT(]*(?=[ n])|[^ nCT(<]*)"  # marks that touch it,
    rb"(?: +[.,)>ex]+(?=[ n])"  # closing marks and emoji that stand free,
    rb"| *n[^nCT(<]*(?=n))*"  # and whole lines of marks
)
_JOINED = re.compile(rb"x*")
_STOPS = re.compile(rb"\.+")
_SPACE = re.compile(rb"[ nCTH]")
_WORD = regex.compile(r"[\p{L}\p{M}\p{N}]*")
_BLANK_LINE = re.compile(r"\n[^\S\n]*\n|[\f\u2029]")
_BULLET = re.compile(r"\n[^\S\n]*(?:(?:[-*+]|#+) |[•‣◦●・])")
_ITEM_NUMBER = regex.compile(
    rf"\d{{1,2}}[.)](?: |{UNSPACED.pattern})|[\d一二三四五六七八九十]{{1,2}}[、）]"
)
_GREEK_QUESTION = regex.compile(r"\p{Greek}\p{M}*;")
_SIGNED = regex.compile(r"[\p{Sc}#№+−-]\d")
_UNIT = regex.compile(r"\s[\p{Sc}%‰°]\s?")
_THAI = regex.compile(r"\p{Thai}")
_QUOTATIVE = "とっ하라"  # 「行こう。」と言った, "가자!" 하고 말했다


class Rank(IntEnum):
    NONE = 0  # inside a word, a number or an address
    TIED = 1  # Mrs. Oakley, 10 000, 5 €, a no-break space
    SPACE = 2
    LINE = 3  # or a dash
    CLAUSE = 4
    SEMICOLON = 5
    SENTENCE = 6


class Gap:
    """The gap around `at`, which the word at `end` closes."""

    def __init__(self, tape: Tape, at: int, end: int) -> None:
        self._text, self.end = tape.text, end
        self.start = start = _end_of(_JOINED, tape.kinds, tape.kinds.rfind(b"w", 0, at) + 1)
        # From an opening tag on, all belongs to the next word.
        self._kinds, opening, _ = bytes(tape.kinds[start:end]).partition(b"O")
        self._marks = tape.text[start : start + len(self._kinds)]
        self._spaced = bool(opening or _SPACE.search(self._kinds))

    @property
    def cut(self) -> int:
        marks = (at for kind in (b".", b",", b"n") if (at := self._kinds.find(kind)) >= 0)
        address = self._kinds.startswith(b"U")
        kinds = self._kinds + b" " * (self.start + len(self._kinds) == len(self._text))
        end = _end_of(_TRAILING, kinds, next(marks, int(address)))
        cut = self.start + len(self._kinds[:end].rstrip(b" n"))
        return cut - bool(cut > self.start and _SIGNED.match(self._text, cut - 1))  # 好。¥100

    def rank(self) -> Rank:
        """How good a cut is here, if no sentence ends."""
        kinds, marks = self._kinds, self._marks
        after_digit = self._text[self.start - 1].isdigit()
        in_number = after_digit and self._following(1).isdigit()
        if not self._spaced and (in_number or not (self._unspaced_script() or "—" in marks)):
            return Rank.NONE
        if (clause := kinds.find(b",")) >= 0:
            return Rank.SEMICOLON if marks[clause] in ";；؛" else Rank.CLAUSE
        number = (in_number and len(marks) == 1) or (after_digit and _UNIT.fullmatch(marks))
        if b"." in kinds or number or marks in ("\xa0", "\u202f"):
            return Rank.TIED
        if b"n" in kinds or "—" in marks or b" - " in kinds:
            return Rank.LINE
        return Rank.SPACE if self._spaced else Rank.NONE

    def ends_sentence(self, language: str | None, final: bool, ahead: str = "") -> bool | None:
        """None if that depends on text to come. `ahead` stands in for such text."""
        ahead = ahead or self._following(_CONTEXT)
        final = final or len(ahead) == _CONTEXT
        if b"n" in self._kinds:
            if _BLANK_LINE.search(self._marks) or _BULLET.search(self._marks):
                return True
            if item := _ITEM_NUMBER.match(ahead, partial=not final):
                return None if item.partial else True
        if self._spaced and _GREEK_QUESTION.search(self._text, self.start - 1, self.start + 1):
            return True
        if not (stop := _STOPS.search(self._kinds)):
            return False
        marks, after = self._marks[stop.start() : stop.end()], self._kinds[stop.end() :]
        if after.lstrip(b")><").startswith(b","):
            return False
        if after.lstrip(b" ")[:1] in (b")", b">", b"<", b"-") and self._goes_on(ahead[0], after):
            return False
        if not self._spaced and self._within_word(marks, ahead[0]):
            return False
        if marks.strip(".…!"):
            return True  # no abbreviation ends so
        # After a bracket or a tag, a stop is not an abbreviation's.
        before = "word" if stop.start() else self._text[max(0, self.start - _CONTEXT) : self.start]
        return _judge(before, marks, ahead, final, language)

    def ends_if_spaced(self, language: str | None, clauses: bool) -> bool:
        """For a gap at the end of the text: whether a space and a capital would end a sentence."""
        self._spaced = True
        clause = clauses and self.rank() >= Rank.CLAUSE
        return clause or bool(self.ends_sentence(language, final=True, ahead="Word"))

    def _goes_on(self, letter: str, after: bytes) -> bool:
        """As in `"Stop!" he said` and `— Стой! — сказал он`."""
        small = letter.islower() and letter != letter.title()  # Georgian opens with no capital
        return b"n-" not in after and (small or letter in _QUOTATIVE)

    def _within_word(self, stop: str, letter: str) -> bool:
        last = self._text[self.start - 1]
        if stop in (".", "．") and (letter.isdigit() or (last.isascii() and letter.isascii())):
            return True
        if stop == "." and _THAI.match(last):  # พ.ศ.
            return True
        unspaced = [bool(UNSPACED.match(side)) for side in (last, letter)]
        return stop.strip("…").isascii() and not (any if stop[0] in "?!" else all)(unspaced)

    def _unspaced_script(self) -> bool:
        marks = zip(self._marks, self._kinds, strict=True)
        wide = any(kind == ord(",") and not mark.isascii() for mark, kind in marks)
        return wide or bool(UNSPACED.match(self._following(1)))

    def _following(self, length: int) -> str:
        return self._text[self.end : self.end + length]


def _judge(before: str, stop: str, ahead: str, final: bool, language: str | None) -> bool | None:
    """Waits for the whole of the next word only where it matters: `So do I. Then`, `3. Mai`."""
    any_word = "Xx" if ahead[0].isupper() else "xx" if ahead[0].islower() else ahead[0]
    if not before[-1].isdigit() and ends_sentence(before, stop, any_word, language):
        return True
    length = _end_of(_WORD, ahead, 0)
    if length == len(ahead) and not final:
        return None
    initial = ahead[1:2] == "."  # the A of J. A. Smith opens no sentence
    return ends_sentence(before, stop, any_word if initial else ahead[: length or 1], language)


def _end_of(pattern: "re.Pattern | regex.Pattern", text: str | bytes | bytearray, at: int) -> int:
    """For patterns that may match nothing, and so never fail."""
    match = pattern.match(text, at)
    assert match
    return match.end()
