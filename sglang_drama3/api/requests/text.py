"""Takes out of a caller's text what cannot be spoken and would confuse the model."""

import re

from sglang_drama3.errors import RequestError
from sglang_drama3.prompt.text import INVISIBLE_MARKS

_INVISIBLE = re.compile(rf"[\x00-\x08\x0e-\x1f\x7f-\x84\x86-\x9f{INVISIBLE_MARKS}]")  # and controls
_PADDING_TOKEN = re.compile(r"<\|(?:endoftext|pad|audio_pad)\|>")
_UNSPOKEN = re.compile(r"(?:<\|speaker:[0-9]+\|>|[\s\u200c\u200d])*+")


def clean(text: str) -> str:
    text = _INVISIBLE.sub("", text)
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    # A space, so that the two sides cannot join into another token.
    return _PADDING_TOKEN.sub(" ", text)


def has_speech(text: str) -> bool:
    return _UNSPOKEN.fullmatch(text) is None


def speakable(text: str, field: str) -> str:
    """The cleaned text, which must still say something."""
    text = clean(text)
    if not has_speech(text):
        raise RequestError(field, "has nothing to say: it is empty, or only blanks and tags")
    return text
