"""Reads prose, and lines such as `ANNA: [sighs] Fine.`, into turns."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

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
_WRAPPED_CHARS = 30  # nor narrower than this
_SENTENCE_ENDS = tuple('.?!…:"”’)]')
# In square brackets it takes a whole sentence, since `[sighs]` is a cue.
_STAGE_DIRECTION = re.compile(
    r"[*_]{0,3}(?:\([^()]*\)|\[[A-Z][^\[\]]*\.\])[*_]{0,3}\.?"
    r"|\[?(?:(?:Enter|Re-enter|Exit|Exeunt) (?:the )?[A-Z]{2}.*|Exeunt\b.*|Exit\])"
)
_BRACKETED = re.compile(r"\[[A-Z][^\[\] ]* [^\[\]]*\]")  # a direction, if no words follow
_DIRECTION_LINES = 20
_LAST_CUE_HOURS = 24  # a slip in a time would fill the disk with silence
_CAST_LIST, _DIRECTION = "the list of characters", "a stage direction"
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
    lines = lines if prose else list(_whole_directions(lines))
    labels = [None] * len(lines) if prose else _labels(lines, cast)
    roles = {role_key(label["name"]) for label in labels if label}
    reader, unspoken = _Reader(screenplay), None
    for at, (line, label) in enumerate(zip(lines, labels, strict=True)):
        if not roles:
            unspoken = None
        elif label or not _goes_on(line, lines[at - 1], unspoken, roles):
            is_last = at + 1 == len(lines) or bool(labels[at + 1])
            unspoken = reader.unspoken(line, label, cast, is_last)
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


def _labels(lines: list[TextLine], cast: Collection[str]) -> list[re.Match[str] | None]:
    """The name that opens each line, if one does."""
    labels = [None if line.heading else names.LABEL.fullmatch(line.text) for line in lines]
    # A wrapped sentence may put `thing: to leave` first on a line. That alone makes no name.
    wrapped: set[int] = set()
    for at, (above, line) in enumerate(pairwise(lines), 1):
        small_names = labels[at - 1] and at - 1 not in wrapped and above.text[0].islower()
        if _runs_on(line, above) and not small_names:
            wrapped.add(at)
    keys = [role_key(label["name"]) if label else "" for label in labels]
    uses, known = Counter(keys), {*cast, *(key for at, key in enumerate(keys) if at not in wrapped)}
    return [
        label if label and key in known and names.is_name(label["name"], cast, uses) else None
        for label, key in zip(labels, keys, strict=True)
    ]


def _whole_directions(lines: list[TextLine]) -> Iterator[TextLine]:
    """A stage direction that was wrapped becomes one line."""
    at = 0
    while at < len(lines):
        line, at = lines[at], at + 1
        if line.text.startswith(("(", "[")) and not re.search(r"[)\]]", line.text):
            text = line.text
            for count, below in enumerate(lines[at : at + _DIRECTION_LINES], 1):
                if below.opens:
                    break
                if _STAGE_DIRECTION.fullmatch(text := f"{text} {below.text}"):
                    line, at = replace(line, text=text), at + count
                    break
        yield line


def _goes_on(line: TextLine, above: TextLine, unspoken: str | None, roles: Collection[str]) -> bool:
    """Whether a line with no name is more of the line `above`, and as `unspoken` as that."""
    if unspoken == _CAST_LIST:
        return not line.opens or role_key(re.split(r"[,(–—]| -|\.\.", line.text)[0]) in roles
    hangs = line.indented and not line.opens and unspoken not in (None, _DIRECTION)
    return hangs or _runs_on(line, above)


def _runs_on(line: TextLine, above: TextLine) -> bool:
    """Whether a sentence was wrapped here."""
    unfinished = len(above.text) >= _WRAPPED_CHARS and not above.text.endswith(_SENTENCE_ENDS)
    return unfinished and not line.opens and line.text[:1].islower()


class _Reader:
    def __init__(self, screenplay: Screenplay) -> None:
        self._screenplay = screenplay
        self._turn = Turn(NARRATOR, "", 0)
        self._words: list[str] = []
        self._has_words = self._named = self._tagged = False

    def unspoken(
        self, line: TextLine, label: re.Match[str] | None, cast: Collection[str], is_last: bool
    ) -> str | None:
        """Why a line of a play is not for an actor, if it is not. `is_last` before a name."""
        name = role_key(label["name"]) if label else ""
        if name in cast:
            return None
        awaited = self._turn.line and not self._has_words  # as what stands under a name is
        if names.SCENE.fullmatch(line.text) or names.SLUG.fullmatch(line.text):
            self.close()
            self._screenplay.open_chapter(line.text)
            return "a scene heading"
        if names.TRANSITION.fullmatch(line.text) and (label or line.opens or not awaited):
            return "a transition"
        if label and name in _FRONT_MATTER and not self._named:
            if name in ("title", "author"):
                setattr(self._screenplay, name, label["words"])
            return "the title page"
        if (name or role_key(line.text)) in names.CAST_LIST and not self._named:
            return _CAST_LIST
        if label:
            return names.production_cue(name)
        if reason := names.production_line(line.text):
            return reason
        stands_alone = is_last and _BRACKETED.fullmatch(line.text)
        if not awaited and (stands_alone or _STAGE_DIRECTION.fullmatch(line.text)):
            return _DIRECTION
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
            below = block[index + 1][2] if index + 1 < len(block) else ""
            listed = below.split()[:1] == line.split()[:1] and names.CHAPTER.fullmatch(below)
            if opens and not (below[:1].islower() or listed) and names.CHAPTER.fullmatch(line):
                yield TextLine(number, line, heading=True, chapter=line)
            else:
                yield TextLine(number, line, opens, indented=raw[0].isspace())


def _check_line(line: str, number: int) -> None:
    try:
        check_line(line, f"line {number}")
    except RequestError as error:
        raise SpeakError(str(error)) from error
