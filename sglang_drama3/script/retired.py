"""Names that `splitter` once had, for the programs that import them. Nothing here uses them."""

import re
import warnings
from bisect import bisect_left
from collections import defaultdict
from typing import Any

__all__ = ["CLAUSE_ENDS", "OPENING_TAG", "SENTENCE_ENDS", "SIMPLE_SPAN", "PairedTags"]

SENTENCE_ENDS = ".!?;。！？；…\n"
CLAUSE_ENDS = ",:，：、"
SIMPLE_SPAN = re.compile(r"<\|[^|>]+\|>|\[[^\[\]]*\]")
OPENING_TAG = re.compile(r"<([A-Za-z][\w-]*)")

_CLOSING_TAG = re.compile(r"</([A-Za-z][\w-]*)>")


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


def find(module: str, name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    warnings.warn(f"{module}.{name} is no longer used", DeprecationWarning, stacklevel=3)
    return globals()[name]
