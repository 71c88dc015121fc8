"""The lines of a work: which take of each is wanted, and the requests that make it."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from sglang_drama3.script.splitter import byte_length, split_script
from sglang_drama3.speak.actors import Actor
from sglang_drama3.speak.kept import State, Take, derived_seed, digest
from sglang_drama3.speak.work import Screenplay, SpeakError, Turn, heard, role_key, shorten

# About a minute of speech. Within a part, the server lets each chunk hear the one before it.
_PART_BYTES = 1000
_MAX_LISTED = 8


@dataclass(slots=True)
class Part:
    """One request, and one kept file."""

    role: str
    body: dict[str, Any]  # without the reference
    key: str
    take: Take | None = None
    error: str = ""


@dataclass(slots=True)
class Line:
    turn: Turn
    chapter: int
    occurrence: int = 0  # tells apart the lines in which a role says the same words
    number: int = 1  # of the chosen take
    direction: str = ""
    parts: list[Part] = field(default_factory=list)

    @property
    def identity(self) -> str:
        """Stays the same when other lines come, go or move."""
        return digest(self.turn.role, self.turn.words, self.occurrence)

    @property
    def name(self) -> str:
        known_as = f" ({self.turn.id})" if self.turn.id else ""
        return f"line {self.turn.line}{known_as}, {self.turn.role.upper()}"

    @property
    def error(self) -> str:
        return next((part.error for part in self.parts if part.error), "")

    @property
    def takes(self) -> list[Take]:
        """All of the line's audio, or none."""
        takes = [part.take for part in self.parts if part.take]
        return takes if len(takes) == len(self.parts) else []

    @property
    def seconds(self) -> float:
        return sum(take.samples / take.rate for take in self.takes)

    @property
    def cut(self) -> list[str]:
        return [text for take in self.takes for text in take.cut]


def lines_of(screenplay: Screenplay) -> tuple[list[Line], list[str]]:
    """The lines, and the titles of their chapters."""
    lines: list[Line] = []
    titles: list[str] = []
    for index, turn in enumerate(screenplay.turns):
        if index in screenplay.chapters or not index:
            untitled = f"Chapter {len(titles) + 1}" if index else screenplay.title or "Opening"
            titles.append(heard(screenplay.chapters.get(index, "")) or untitled)
        lines.append(Line(turn, len(titles) - 1))
    return lines, titles


def recognise(lines: list[Line], state: State, script: str) -> None:
    """Gives each line its `occurrence` of the last run, and notes it for the next.

    Counted from the top, a new "Yes." would take the take and direction of the one below it. So
    lines are matched by their ids, then by their neighbours, and only then in order.
    """
    latest = next(reversed(state.scripts.values()), [])  # which a new draft follows
    before = state.scripts.pop(script, latest)
    now: list[list[Any]] = [
        [digest(line.turn.role, line.turn.words)[:12], line.turn.id, None] for line in lines
    ]
    taken: set[tuple[str, int]] = set()
    for old_places, new_places in zip(_places(before), _places(now), strict=True):
        free: dict[object, deque[int]] = defaultdict(deque)
        for (gist, _, occurrence), place in zip(before, old_places, strict=True):
            if place is not None and (gist, occurrence) not in taken:
                free[gist, place].append(occurrence)
        for entry, place in zip(now, new_places, strict=True):
            if entry[2] is None and (found := free.get((entry[0], place))):
                entry[2] = occurrence = found.popleft()
                taken.add((entry[0], occurrence))
    numbers: dict[str, Iterator[int]] = defaultdict(count)
    for line, entry in zip(lines, now, strict=True):
        if entry[2] is None:
            entry[2] = next(n for n in numbers[entry[0]] if (entry[0], n) not in taken)
        line.occurrence = entry[2]
    state.scripts[script] = now


def _places(entries: list[list[Any]]) -> Iterator[list[Any]]:
    """What marks each line's place, from the surest kind of mark to none at all."""
    gists = ["", *(gist for gist, _, _ in entries), ""]
    yield [known_as or None for _, known_as, _ in entries]
    yield list(zip(gists[:-2], gists[2:], strict=True))
    yield gists[:-2]
    yield gists[2:]
    yield [""] * len(entries)


def find(lines: list[Line], wanted: str, option: str) -> Line:
    """By id, by the number of the line on which it starts, or by some of its words."""
    found = [line for line in lines if line.turn.id == wanted.strip() and line.turn.id]
    if not found and wanted.strip().isdecimal():
        found = [line for line in lines if line.turn.line == int(wanted)]
        if not found:
            nearest = min((line.turn.line for line in lines), key=lambda at: abs(at - int(wanted)))
            raise SpeakError(f"{option} {wanted}: no speech starts there; one does on {nearest}")
    if not found and (words := role_key(wanted)):
        found = [
            line
            for line in lines
            if words in role_key(line.turn.words) or words in role_key(heard(line.turn.words))
        ]
    if not found:
        raise SpeakError(f"{option} {shorten(wanted)}: no line has this id or these words")
    if len(found) > 1:
        numbers = ", ".join(str(line.turn.line) for line in found[:_MAX_LISTED])
        raise SpeakError(
            f"{option} {shorten(wanted)}: this fits {len(found)} lines, such as {numbers}; give a"
            " number, or words that only one of them has"
        )
    return found[0]


def add_retake(state: State, line: Line, seed: int | None, direction: str | None) -> int:
    """Returns the new take's number. Without a `direction`, it has that of the chosen take."""
    if direction is None:
        direction = _chosen(state, line)[1]["direction"]
    history = state.lines.setdefault(line.identity, {"retakes": []})
    history["retakes"].append({"seed": seed, "direction": direction})
    history["chosen"] = len(history["retakes"]) + 1
    return history["chosen"]


def choose_take(state: State, line: Line, number: int | None) -> int:
    """Without a `number`, the one before the chosen take."""
    history = state.lines.get(line.identity, {"retakes": [], "chosen": 1})
    number, last = history["chosen"] - 1 if number is None else number, len(history["retakes"]) + 1
    if not 1 <= number <= last:
        raise SpeakError(f"--use-take: {line.name} is at take {history['chosen']} of {last}")
    history["chosen"] = number
    return number


def plan(
    lines: Iterable[Line], actors: dict[str, Actor], state: State, fields: dict[str, Any]
) -> None:
    """Fills in each line's parts. `fields` go into every request."""
    model = state.server.model if state.server else ""
    for line in lines:
        turn = line.turn
        line.number, retake = _chosen(state, line)
        line.direction = turn.direction if retake["direction"] is None else retake["direction"]
        whole = turn.cue or byte_length(turn.words) <= _PART_BYTES
        line.parts = []
        for text in [turn.words] if whole else split_script(turn.words, _PART_BYTES, 1):
            seed = retake["seed"]
            if seed is None:
                seed = derived_seed(state.seed, turn.role, text, line.occurrence, line.number)
            body = fields | {"input": text, "seed": seed}
            if line.direction:
                body["instructions"] = line.direction
            if turn.cue:
                body["duration_seconds"] = max(round(turn.cue[1] - turn.cue[0], 3), 0.001)
            key = digest(model, actors[turn.role].key, body)
            line.parts.append(Part(turn.role, body, key))


def _chosen(state: State, line: Line) -> tuple[int, dict[str, Any]]:
    history = state.lines.get(line.identity)
    if history is None or history["chosen"] == 1:
        return 1, {"seed": None, "direction": None}
    return history["chosen"], history["retakes"][history["chosen"] - 2]
