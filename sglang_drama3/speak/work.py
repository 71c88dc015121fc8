"""What every reader makes of its file: who says what, and what is left out."""

import html
import re
import unicodedata
from dataclasses import dataclass, field

from sglang_drama3.prompt.text import speaker_tag

NARRATOR = "narrator"

_PAIRED = "whisper|emphasis|soft|fast|slow|stress|forceful"
_MARKS = re.compile(
    r"<\|phoneme_start\|>[^<]*<\|phoneme_end\|>|<\|[^|<>]*\|>|\[[^\[\]]*\]"
    rf"|</?(?:{_PAIRED}|[a-z]{{2,12}}(?:ish|ese|an|ch|ic|ai|di|eek))>"  # the last are languages
)
_MARKUP = re.compile(
    r"<rt>[^<]*(?:</rt>)?|</?[A-Za-z][^<>]*>|< ?/? ?[ibu] ?>|<[\d:.]+>"
    r"|\{\\[^{}]*\}|\{/?[ibu]\}|\[/?(?:[ibu]|center|color|font|size|url)(?:=[^\[\]]*)?\]"
)
_BARE_TAG = re.compile(r"<([A-Za-z]\w*+)[^<>=/]*>")
_END_TAG = re.compile(r"</(\w+)")
_UNCLOSED = {"b", "br", "c", "em", "font", "hr", "i", "lang", "li", "p", "rt", "strong", "u", "v"}


class SpeakError(Exception):
    """Stops the command. The message says what to change."""


@dataclass(frozen=True, slots=True)
class Turn:
    """A paragraph in one voice."""

    role: str  # a `role_key`
    words: str
    line: int
    heading: bool = False
    id: str = ""
    direction: str = ""
    cue: tuple[float, float] | None = None  # a dub's start and end, in seconds


@dataclass(frozen=True, slots=True)
class Skipped:
    line: int
    reason: str
    text: str


@dataclass(slots=True)
class Screenplay:
    turns: list[Turn] = field(default_factory=list)
    # Lines that are read out in full, though they may have been meant to open with a name.
    doubtful_lines: list[int] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    chapters: dict[int, str] = field(default_factory=dict)  # titles, by their first turn's index
    title: str = ""
    author: str = ""

    @property
    def roles(self) -> dict[str, int]:
        """Each role's first line, in order of appearance."""
        first: dict[str, int] = {}
        for turn in self.turns:
            first.setdefault(turn.role, turn.line)
        return first

    @property
    def text(self) -> str:
        """The whole of it as one request's `input`, which has room for 16 roles."""
        tags = {role: speaker_tag(speaker) for speaker, role in enumerate(self.roles)}
        if len(tags) == 1:
            return "\n".join(turn.words for turn in self.turns)
        return "".join(tags[turn.role] + turn.words for turn in self.turns)

    def open_chapter(self, title: str) -> None:
        """Of two titles with nothing spoken between them, the later one stays."""
        self.chapters[len(self.turns)] = one_line(title)

    def skip(self, line: int, reason: str, text: str) -> None:
        self.skipped.append(Skipped(line, reason, one_line(text)))


def role_key(name: str) -> str:
    """Names match whatever their letter case, spacing and Unicode form."""
    return one_line(unicodedata.normalize("NFKC", name).casefold().replace("’", "'"))


def one_line(text: str) -> str:
    return " ".join(text.split())


def shorten(text: str, width: int = 70) -> str:
    return text if len(text) <= width else f"{text[: width - 4]} ..."


def heard(text: str) -> str:
    """The text without its cues and the model's tags."""
    return one_line(_MARKS.sub(lambda mark: " " * (mark[0][0] == "["), text))


def without_markup(text: str) -> str:
    """Without the HTML, BBCode and override codes of subtitles and games."""
    closed = closed_tags(text)
    return html.unescape(_MARKUP.sub(lambda tag: left_of_tag(tag[0], closed), text))


def closed_tags(text: str) -> set[str]:
    return {name.lower() for name in _END_TAG.findall(text)}


def left_of_tag(tag: str, closed: set[str]) -> str:
    """The model's tags stay, and so do words such as `<Enter>`, which no end tag closes."""
    if tag[0] == "<" and _MARKS.fullmatch(tag) and not tag.endswith("span>"):
        return tag
    name = bare[1].lower() if (bare := _BARE_TAG.fullmatch(tag)) else ""
    if name and name not in _UNCLOSED and name not in closed:
        return tag
    return " " * bool(re.match(r"(?i)</?(?:br|p|div|li|td)\b", tag))


def has_speech(text: str) -> bool:
    """Whether there is a letter, a digit or a cue, as there is not in `* * *` or an emoji."""
    return any(map(str.isalnum, text))
