"""Reads prose, and lines such as `ANNA: [sighs] Fine.`, into turns."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import groupby

from sglang_drama3.errors import RequestError
from sglang_drama3.prompt.text import SPEAKER_TAG
from sglang_drama3.script.cast import check_line
from sglang_drama3.speak import names
from sglang_drama3.speak.work import (
    NARRATOR,
    Screenplay,
    SpeakError,
    Turn,
    has_speech,
    heard,
    one_line,
    role_key,
)

__all__ = ["NARRATOR", "Screenplay", "SpeakError", "Turn", "read_screenplay", "role_key"]

# Nobody wraps text this wide, so in a block with such a line each line is a paragraph.
_UNWRAPPED_BYTES = 200
# In square brackets it takes a whole sentence, since `[sighs]` is a cue.
_STAGE_DIRECTION = re.compile(r"[*_]{0,3}(?:\([^()]*\)|\[[A-Z][^\[\]]*\.\])[*_]{0,3}\.?")
_LAST_CUE_HOURS = 24  # a slip in a time would fill the disk with silence
_CAST_LIST = "the list of characters"
_FRONT_MATTER = {"title", "author", "written by", "credit", "draft date"}


@dataclass(frozen=True, slots=True)
class TextLine:
    number: int
    text: str
    opens: bool = True  # a paragraph
    heading: bool = False
    chapter: str | None = None  # the title of the chapter that starts here
    indented: bool = False


def read_screenplay(text: str, cast: Collection[str], prose: bool = False) -> Screenplay:
    """A line with no name goes on with the role above it; before any name, it is the narrator's.

    In `prose` nothing is taken for a name.
    """
    return checked(read_lines(list(_text_lines(text)), cast, prose, Screenplay()), cast)


def read_lines(
    lines: list[TextLine], cast: Collection[str], prose: bool, screenplay: Screenplay
) -> Screenplay:
    """Adds the lines of any kind of document to `screenplay`."""
    labels = [None if prose or line.heading else names.LABEL.fullmatch(line.text) for line in lines]
    uses = Counter(role_key(label["name"]) for label in labels if label)
    labels = [x if x and names.is_name(x["name"], cast, uses) else None for x in labels]
    is_play, reader = any(labels), _Reader(screenplay)
    unspoken = None
    for line, label in zip(lines, labels, strict=True):
        goes_on = unspoken and not line.opens and not label
        if not (goes_on and (line.indented or unspoken == _CAST_LIST)):
            unspoken = reader.unspoken(line, label, cast) if is_play else None
        if unspoken:
            screenplay.skip(line.number, unspoken, line.text)
        elif label:
            reader.add_named(line, label)
        else:
            if not (prose or line.heading) and names.may_open_with_name(line.text, cast):
                screenplay.doubtful_lines.append(line.number)
            reader.add(line)
    reader.close()
    return screenplay


def checked(screenplay: Screenplay, cast: Collection[str]) -> Screenplay:
    for turn in screenplay.turns:
        _check_line(turn.words, turn.line)
        if turn.cue and turn.cue[1] > 3600 * _LAST_CUE_HOURS:
            raise SpeakError(f"line {turn.line}: the cue ends after {_LAST_CUE_HOURS} hours")
        if SPEAKER_TAG.search(turn.words):
            raise SpeakError(f"line {turn.line}: give the speaker's name in place of the tag")
    roles = screenplay.roles
    if not roles:
        raise SpeakError("has nothing to say")
    names.check_spelling(roles, cast)
    if cast and set(roles) == {NARRATOR} and NARRATOR not in cast:
        raise SpeakError(
            f"no line opens with a name and a colon, as in '{min(cast).upper()}: Hello.' For a"
            " text with no names, use --voice"
        )
    return screenplay


class _Reader:
    def __init__(self, screenplay: Screenplay) -> None:
        self._screenplay = screenplay
        self._turn = Turn(NARRATOR, "", 0)
        self._words: list[str] = []
        self._has_words = self._named = self._tagged = False

    def unspoken(
        self, line: TextLine, label: re.Match[str] | None, cast: Collection[str]
    ) -> str | None:
        """Why a line of a play is not for an actor, if it is not."""
        name = role_key(label["name"]) if label else ""
        if name in cast:
            return None
        if names.SCENE.fullmatch(line.text) or names.SLUG.fullmatch(line.text):
            self.close()
            self._screenplay.open_chapter(line.text)
            return "a scene heading"
        if names.TRANSITION.fullmatch(line.text):
            return "a transition"
        if label and name in _FRONT_MATTER and not self._named:
            if name in ("title", "author"):
                setattr(self._screenplay, name, label["words"])
            return "the title page"
        if name in names.CAST_LIST and not self._named:
            return _CAST_LIST
        if label:
            return names.production_cue(name)
        if reason := names.production_line(line.text):
            return reason
        awaited = self._turn.line and not self._has_words  # as a direction under a name is
        if not awaited and _STAGE_DIRECTION.fullmatch(line.text):
            return "a stage direction"
        return None

    def add_named(self, line: TextLine, label: re.Match[str]) -> None:
        self.close()
        self._named = True
        self._turn = Turn(role_key(label["name"]), "", line.number)
        self._words = names.cues(label["directions"])
        self._append(label["words"], line.number)

    def add(self, line: TextLine) -> None:
        # A cue that stands alone goes with the paragraph after it.
        if line.heading or line.chapter is not None or (line.opens and self._has_words):
            self.close()
        if line.chapter is not None:
            self._screenplay.open_chapter(line.chapter)
        if line.heading:
            self._turn = Turn(NARRATOR, "", line.number, heading=True)
        self._append(line.text, line.number)
        if line.heading:
            self.close()

    def close(self) -> None:
        words = " ".join(self._words)
        if self._named and self._turn.role != NARRATOR:
            words = one_line(names.with_cues(words))
        if has_speech(words):
            self._screenplay.turns.append(replace(self._turn, words=words))
        elif words:
            self._screenplay.skip(self._turn.line, "no words", words)
        self._turn, self._words, self._has_words = Turn(self._turn.role, "", 0), [], False

    def _append(self, text: str, number: int) -> None:
        if text:
            _check_line(text, number)
        opening, *tagged = SPEAKER_TAG.split(text)
        self._tagged |= bool(tagged)
        if self._tagged and self._named:
            raise SpeakError(f"line {number}: use names or speaker tags, not both")
        for speaker, words in zip([None, *tagged[::2]], [opening, *tagged[1::2]], strict=True):
            if speaker is not None:
                self.close()
                self._turn = Turn(NARRATOR if speaker == "0" else f"speaker {speaker}", "", number)
            if words := words.strip():
                self._turn = self._turn if self._turn.line else replace(self._turn, line=number)
                self._words.append(words)
                self._has_words |= bool(heard(names.with_cues(words) if self._named else words))


def _text_lines(text: str) -> Iterator[TextLine]:
    numbered = enumerate(text.split("\n"), 1)
    for blank, group in groupby(numbered, lambda entry: not entry[1].strip()):
        block = [] if blank else [(number, raw, one_line(raw)) for number, raw in group]
        unwrapped = any(len(line.encode()) > _UNWRAPPED_BYTES for _, _, line in block)
        for index, (number, raw, line) in enumerate(block):
            rule = len(line) > 2 and not has_speech(line)
            after_rule = (
                index and len(block[index - 1][2]) > 2 and not has_speech(block[index - 1][2])
            )
            opens = bool(not index or rule or after_rule or (unwrapped and not line[0].islower()))
            runs_on = index + 1 < len(block) and block[index + 1][2][0].islower()
            if opens and not runs_on and names.CHAPTER.fullmatch(line):
                yield TextLine(number, line, heading=True, chapter=line)
            else:
                yield TextLine(number, line, opens, indented=raw[0].isspace())


def _check_line(line: str, number: int) -> None:
    try:
        check_line(line, f"line {number}")
    except RequestError as error:
        raise SpeakError(str(error)) from error
