"""What a run says about its script and its result."""

import textwrap
from collections import Counter

from sglang_drama3.codec.config import CodecConfig
from sglang_drama3.script.length import expected_frames
from sglang_drama3.speak.actors import Actor
from sglang_drama3.speak.casting import Cast
from sglang_drama3.speak.console import counted, duration, print_lines, say
from sglang_drama3.speak.lines import Line
from sglang_drama3.speak.timeline import overrun
from sglang_drama3.speak.work import Screenplay, heard, shorten

FAILED, CUT = 1, 3  # exit codes; 2 is argparse's


def report_script(screenplay: Screenplay, cast: Cast, in_full: bool) -> None:
    for note in screenplay.notes:
        say(f"note: {note}")
    for role in sorted(cast.keys() - screenplay.roles.keys()):
        say(f"note: {role.upper()} is cast but has no lines")
    if lines := screenplay.doubtful_lines:
        numbers = textwrap.shorten(", ".join(map(str, lines)), 60, placeholder=" ...")
        say(
            f"note: line {numbers}: read aloud in full. If a name opens the line, cast that name"
            " and put a colon right after it"
        )
    if in_full:
        for skipped in sorted(screenplay.skipped, key=lambda skipped: skipped.line):
            say(f"skipped: line {skipped.line}, {skipped.reason}: {shorten(skipped.text)}")
    elif screenplay.skipped:
        reasons = Counter(skipped.reason for skipped in screenplay.skipped)
        summary = ", ".join(f"{reason} ({count})" for reason, count in reasons.items())
        say(f"note: not spoken: {summary}. --dry-run lists them")


def report_plan(lines: list[Line], titles: list[str], actors: dict[str, Actor]) -> None:
    """Standard output gets the script as the model hears it, and nothing else."""
    print_lines(f"{line.turn.role.upper()}: {_directed(line)}{line.turn.words}" for line in lines)
    counts = Counter(line.turn.role for line in lines)
    for role, actor in actors.items():
        say(f"voice: {role.upper()}, {counted(counts[role], 'line')}: {actor.label}")
    if len(titles) > 1:
        starts = {line.chapter: line.turn.line for line in reversed(lines)}
        for chapter, title in enumerate(titles):
            say(f"chapter: line {starts[chapter]}: {title}")
    seconds = sum(expected_frames(line.turn.words) for line in lines) / CodecConfig().frame_rate
    kept = sum(bool(line.takes) for line in lines)
    say(f"{counted(len(lines), 'line')}, about {duration(seconds)} of speech; {kept} already kept")


def report_lines(lines: list[Line]) -> int:
    """Lists each line that is not as it should be, and returns the exit code."""
    for line in lines:
        if excess := overrun(line):
            say(f"warning: {line.name} overruns its cue by {excess:.2f} s: {_words(line)}")
    cut, failed = [line for line in lines if line.cut], [line for line in lines if line.error]
    for line in cut:
        words = shorten(heard(line.cut[0]))
        say(f"warning: {line.name} was cut off, so words may be missing: {words}")
    for line in failed:
        say(f"error: {line.name} failed ({_words(line)}): {line.error}")
    if cut:
        say(f"{counted(len(cut), 'line')} cut off; --retake-cut tries again with new seeds")
    if failed:
        say(f"{counted(len(failed), 'line')} failed; run this again, or --retake with a new seed")
    return FAILED if failed else CUT if cut else 0


def _directed(line: Line) -> str:
    return f"[{line.direction}] " if line.direction else ""


def _words(line: Line) -> str:
    return shorten(line.turn.words, 50)
