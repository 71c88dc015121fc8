"""The template's rules for text: white space, speaker tags and forbidden tokens."""

import re

from sglang_drama3.errors import RequestError

SPEAKERS = 16
# Unicode's White_Space. A bare `str.strip()` would also take U+001C..001F.
WHITE_SPACE = (
    "\t\n\v\f\r \x85\xa0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a"
    "\u2028\u2029\u202f\u205f\u3000"
)
# For a character class: soft hyphens, spacing and direction marks, and the byte-order mark.
# U+200C and U+200D are not among them: they change the spelling of Persian and Indic words.
INVISIBLE_MARKS = "\xad\u061c\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff"
SPEAKER_TAG = re.compile(r"<\|speaker:(1[0-5]|[0-9])\|>")
LENGTH_HINT = re.compile(r"\[\s*audio tokens\s*:\s*([0-9]{1,9})\s*\]", re.IGNORECASE)
LANGUAGE_HINT = re.compile(r"\[\s*language\s*:\s*([^\[\]\s]{1,32})\s*\]", re.IGNORECASE)

_RESERVED = re.compile(r"<\|(?:(?:im_start|im_end|voice|text|interleave)\|>|semantic:)")
_AS_PARENTHESES = str.maketrans("[<{［＜【]>}］＞】|｜", "(((((())))))  ")
_HINT_COLON = re.compile(r"^(audio tokens|language)[ :]*:", re.IGNORECASE)
_BROKEN_TAG = re.compile(r"<\|speaker(?!:(?:1[0-5]|[0-9])\|>)")


def speaker_tag(speaker: int) -> str:
    return f"<|speaker:{speaker}|>"


def is_blank(text: str) -> bool:
    return not text.lstrip(WHITE_SPACE)


def leading_speaker(text: str) -> int | None:
    """The speaker whose tag opens the text, white space aside."""
    tag = SPEAKER_TAG.match(text.lstrip(WHITE_SPACE))
    return int(tag[1]) if tag else None


def speakers_of(text: str) -> set[int]:
    return set(map(int, SPEAKER_TAG.findall(tag_turn(text))))


def as_words(text: str) -> str:
    """One line that can open or close no cue, tag or token, and is no hint inside brackets."""
    return _HINT_COLON.sub(r"\1", " ".join(text.translate(_AS_PARENTHESES).split()))


def check_text(text: str, field: str) -> None:
    """Refuses text that is empty or would break the prompt's structure."""
    if is_blank(text):
        raise RequestError(field, "must not be empty")
    if reserved := _RESERVED.search(text):
        raise RequestError(field, f"must not contain the control token {reserved[0]}")
    if broken := _BROKEN_TAG.search(text):
        raise malformed_tag(field, broken.start())


def malformed_tag(field: str, position: int) -> RequestError:
    return RequestError(
        field,
        f"has a malformed speaker tag at character {position}; write {speaker_tag(1)}, with a"
        f" number from 0 to {SPEAKERS - 1}",
    )


def tag_turn(text: str) -> str:
    """Text to be spoken, as the model reads it: speaker 0's unless it opens with a tag."""
    return text if leading_speaker(text) is not None else f"{speaker_tag(0)} {text}"


def tag_transcript(text: str) -> str:
    """Like `tag_turn`, with the tag moved in front of any white space that precedes it."""
    text = tag_turn(text)
    start, end = text.index("<|"), text.index("|>") + 2
    return text[start:end] + text[:start] + text[end:]
