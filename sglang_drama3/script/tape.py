"""Text as it arrives, with one byte beside each character that says what kind it is.

    w  a letter or digit         .  a sentence's stop      C  a cue
    x  joined to what precedes   ,  a clause's mark        H  a hint or a note's number
       (space)                   (  opens     )  closes    O  a tag that opens a pair
    n  a line break              <  a quotation mark that  E  a closing tag
    -  a dash                       mostly opens           T  any other tag
    e  an emoji                  >  one that mostly        U  the rest of an address
    s  any other mark               closes

A span has its capital at its first character and `x` at the others, so no cut falls inside it.
"""

import re
import unicodedata
from collections import deque

import regex

from sglang_drama3.prompt.text import WHITE_SPACE

# What is still open after this many characters is plain text, or a stream could wait for ever.
MAX_SPAN = 1500
MAX_CUE = 500

TAG = (
    r"</?(?P<name>[A-Za-z][\w-]*+)"
    r"""(?: ++[\w:-]++=(?:"[^"<>]*+"|'[^'<>]*+'|[\w.%+-]++))*+ *+/?>"""
)
_SPAN = regex.compile(rf"\[(?:[^\[\]\n]|\n(?![^\S\n]*\n))*+\]|<\|[^|>\s]++\|>|{TAG}|://")
_SPAN_START = re.compile(r'[\[<"\n]|:(?=/|\Z)')
_ADDRESS = regex.compile(r'(?:[^\s<>\[\]"\p{P}]|[!#-/:;?@\\_{}])*+')
HINT = re.compile(r"\[\s*(?:(?:audio tokens|language)\s*:.*|[0-9]+\s*)\]", re.I | re.S)
_PHONEMES = "<|phoneme_start|>", "<|phoneme_end|>"
_PAIRED = re.compile(
    "whisper|emphasis|soft|fast|slow|stress|forceful"
    "|[a-z]+(?:ish|ese|ian)|arabic|czech|dutch|french|german|greek|hebrew|hindi|korean|thai",
    re.I,
)
_STOP = regex.compile(r"[\p{Sentence_Terminal}…།\u037e]")
_MARKS = {
    **dict.fromkeys(WHITE_SPACE, " "),
    **dict.fromkeys("\n\v\f\x85\u2028\u2029", "n"),
    **dict.fromkeys(",:;，：；、،؛፣፤၊՝", ","),
    **dict.fromkeys("¿¡", "("),
    "'": ">",
}
_CATEGORIES = {"Ps": "(", "Pe": ")", "Pi": "<", "Pf": ">", "Pd": "-", "So": "e", "Sk": "e"}


class _Kinds(dict[int, str]):
    """A table for `str.translate`, filled as characters are met."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        category = unicodedata.category(character)
        if category[0] in "LN":
            kind = "w"
        elif category[0] == "M" or category == "Cf":
            kind = "x"
        elif _STOP.match(character):
            kind = "."
        elif category == "Cn":  # newer than Python's tables
            kind = "w" if regex.match(r"[\p{L}\p{N}]", character) else "e"
        else:
            kind = _MARKS.get(character) or _CATEGORIES.get(category, "s")
        if len(self) < 1 << 16:
            self[code] = kind
        return kind


_KINDS = _Kinds()


class Tape:
    """`text` and `kinds` grow together. A span that may be unfinished is in neither yet."""

    def __init__(self) -> None:
        self.text = ""
        self.kinds = bytearray()
        self.unread = ""
        self._taken = 0
        self._openings: deque[tuple[int, str]] = deque()  # where, and the tag that would close it
        self._last = ""
        self._quoting = False

    @property
    def settled(self) -> int:
        """Kinds past this may still change, since a pair has opened there."""
        return self._openings[0][0] - self._taken if self._openings else len(self.text)

    def add(self, fragment: str, final: bool) -> None:
        source, done = self.unread + fragment, 0
        while found := _SPAN_START.search(source, done):
            self._append(source[done : found.start()])
            done = found.start()
            if not (length := self._read_span(source, done, final)):
                break
            done += length
        else:
            self._append(source[done:])
            done = len(source)
        self.unread = source[done:]
        self._join_pairs(final)

    def take(self, length: int) -> str:
        part, self.text = self.text[:length], self.text[length:]
        del self.kinds[:length]
        self._taken += length
        return part

    def _append(self, text: str, kind: str = "") -> int:
        if text:
            self.text += text
            self.kinds += (kind.ljust(len(text), "x") if kind else text.translate(_KINDS)).encode()
            self._last = text[-1]
        return len(text)

    def _read_span(self, source: str, at: int, final: bool) -> int:
        """How much was read: nothing if that depends on text to come."""
        if (first := source[at]) in '"\n':
            self._quoting = first == '"' and not self._quoting
            return self._append(first, "n" if first == "\n" else "<" if self._quoting else ">")
        growing = not final and len(source) < at + MAX_CUE
        span = _SPAN.match(source, at, at + MAX_CUE, partial=growing)
        if span is None:
            return self._append(first)
        if span.partial:
            return 0
        if first == "[":
            return self._append(span[0], "H" if HINT.fullmatch(span[0]) else "C")
        if first == ":":
            rest = _ADDRESS.match(source, at, at + MAX_SPAN)
            assert rest
            if rest.end() == len(source) and not final:
                return 0
            return self._append(rest[0].rstrip(".,:;!?')*_"), "U")
        if span[0].startswith("</") or span[0] == _PHONEMES[1]:
            return self._append(span[0], "E")
        if span.end() == len(source) and not final:
            return 0
        if closing := self._closing(span[0], span["name"], source[span.end() : span.end() + 1]):
            self._openings.append((self._taken + len(self.text), closing))
        return self._append(span[0], "O" if closing else "T")

    def _closing(self, tag: str, name: str | None, following: str) -> str | None:
        """The tag to wait for. `Use <id> now`, `按<Enter>键` and `List<int>` hold nothing up."""
        if name is None:
            return _PHONEMES[1] if tag == _PHONEMES[0] else None
        if tag.endswith("/>") or name.lower() in ("br", "hr"):
            return None
        in_word = self._last.isascii() and self._last.isalnum()
        hugs_words = following in ('"', "<") or following.translate(_KINDS) in ("w", "(", "<")
        like_ours = name.islower() and hugs_words and not in_word
        return f"</{name}>" if like_ours or _PAIRED.fullmatch(name) else None

    def _join_pairs(self, final: bool) -> None:
        """Makes one word of a pair's words. Its last stop still counts, after the closing tag."""
        kinds, openings = self.kinds, self._openings
        while openings:
            start, closing = self.settled, openings[0][1]
            end = self.text.find(closing, start, start + MAX_SPAN)
            if end < 0 and not final and len(self.text) < start + MAX_SPAN:
                return
            openings.popleft()
            if end < 0 or kinds[end] != ord("E"):
                continue
            while openings and self.settled < end:
                kinds[self.settled] = ord("T")
                openings.popleft()
            if (first := kinds.find(b"w", start, end)) >= 0:
                last = kinds.rfind(b"w", first, end)
                kinds[first + 1 : last + 1] = b"x" * (last - first)
