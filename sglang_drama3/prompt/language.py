"""The two-letter code of a language, which is how the model knows it."""

import re
from contextlib import suppress
from functools import lru_cache

_MAX_CHARS = 64
_VARIETY = re.compile("accent|dialect", re.IGNORECASE)


def load_tables() -> None:
    """Blocks for 0.2 s the first time, so that `language_code` never does."""
    language_code("English")


@lru_cache(maxsize=512)
def language_code(language: str) -> str | None:
    """Takes a tag (`fr`, `fra`, `fr-CA`) or a name (`French`, `français`). None if it has none."""
    language = language.strip()
    if len(language) > _MAX_CHARS or language.lower() in ("", "auto"):
        return None
    code, last_word = _look_up(language), language.split()[-1]
    # langcodes goes by the start of a name that it lacks, and so takes Irish English for Irish,
    # and a Scottish accent for Gaelic.
    if _VARIETY.search(language):
        return None
    if last_word.isalpha() and len(last_word) > 3 and _look_up(last_word) not in (None, code):
        return None
    return code


def _look_up(language: str) -> str | None:
    import langcodes  # its tables are large, and most servers never need them

    found = None
    if langcodes.tag_is_valid(language):
        found = langcodes.get(language)
    elif len(language) > 2 or not language.isascii():
        with suppress(LookupError):
            found = langcodes.find(language)
    code = found and found.prefer_macrolanguage().language
    if code == "fil":  # which is what langcodes makes of Tagalog's code and name
        return "tl"
    return code if code and len(code) == 2 else None
