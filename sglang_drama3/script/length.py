"""How many frames a text should take to say."""

import re
import unicodedata
from functools import lru_cache

from sglang_drama3.prompt.text import LENGTH_HINT

# A fit that a third party made on takes of the real model.
_BASE, _TAG, _LATIN, _CJK = 8.5, 23.9, 2.0, 3.88
# Our own allowances, high on purpose, since a low guess cuts words off. A digit or a symbol is
# read as a word or more; one letter of an unknown script may be a whole syllable.
_ALPHABET, _OTHER_LETTER, _WORD = 2.5, 5.0, 8.0
_LETTERS = {
    "LATIN": _LATIN,
    "CYRILLIC": _ALPHABET,
    "GREEK": _ALPHABET,
    "CJK": _CJK,
    "HIRAGANA": _CJK,
    "KATAKANA": _CJK,
}

# Longer brackets may well be read aloud, so they count as text.
_TAGS = re.compile(r"\[[^\[\]]{0,40}\]|<[^<>]{1,40}>")
# But they need not be, so a take may be silent for a cue of any length.
_CUES_AND_TAGS = re.compile(r"\[[^\[\]]*+\]|<[^<>]{1,40}>")


def expected_frames(text: str) -> float:
    """An estimate, or the `[audio tokens: N]` that the text asks for if that is more."""
    words, tags = _TAGS.subn("", text)
    hints = [int(frames) for frames in LENGTH_HINT.findall(text)] if tags else []
    return max(_BASE + _TAG * (tags - len(hints)) + sum(map(_frames, words)), sum(hints))


def hinted_frames(text: str) -> int:
    """What the text's `[audio tokens: N]` ask for; 0 without any."""
    return sum(map(int, LENGTH_HINT.findall(text)))


def spare_frames(text: str) -> int:
    """How many more frames the text's hints ask for than its words should take."""
    hinted = hinted_frames(text)
    return hinted and max(0, hinted - round(expected_frames(LENGTH_HINT.sub("", text))))


def has_words(text: str) -> bool:
    """Whether anything but cues, tags, punctuation and white space is there to be said."""
    return any(map(_frames, _CUES_AND_TAGS.sub("", text)))


@lru_cache(maxsize=1 << 14)
def _frames(character: str) -> float:
    category = unicodedata.category(character)
    if category[0] in "NS" or character in "%&@#/§‰":
        return _WORD
    if category[0] in "PZ" or category in ("Cc", "Cf"):
        return 0.0
    return _LETTERS.get(unicodedata.name(character, "").partition(" ")[0], _OTHER_LETTER)
