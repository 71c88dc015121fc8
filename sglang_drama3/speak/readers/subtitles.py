"""SRT and WebVTT. Each cue is a line with a time."""

import html
import re
from collections import Counter
from collections.abc import Collection, Iterator

import pysubs2
import webvtt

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
    without_markup,
)

_TIME = r"(?:\d+:)?\d{1,2}:\d{1,2}[,.]\d{1,3}"
_TIMING = re.compile(rf"\s*({_TIME})\s*-->\s*({_TIME})(?:\s.*)?")
_MEANT_AS_TIMING = re.compile(r"\s*\d+:\d+[\d:;,. ]*(?:[-–—]+ ?>|→)|.*-->\s*\d+:\d")
_SRT_TIME = pysubs2.time.TIMESTAMP
_VTT_BLOCK = re.compile(r"(?:NOTE|STYLE|REGION)\b")
_FINISHED = re.compile(r"[.?!。？！।؟]\W*$")
_VOICE = re.compile(r"<v(?:\.[^\s>]+)?\s+([^<>]+)>")
_DASH = re.compile(r"^(?:[-–—]|>>) ?(?!\d)")
_SOUND = re.compile(r"\([^()]*\)|[♪♫]")
_WRITE_TIMES = "write the times as 00:00:01,000 --> 00:00:03,000"

_Cue = tuple[float, float, str]


def read(text: str, cast: Collection[str], prose: bool) -> Screenplay:
    lines = text.split("\n")
    numbers = list(_timing_lines(lines))
    if not numbers and has_speech(text.replace("WEBVTT", "")):
        raise SpeakError("has no times such as 00:00:01,000 --> 00:00:03,000; set --format")
    is_vtt = text.lstrip().startswith("WEBVTT")
    cues = _read_vtt(lines) if is_vtt else _read_srt(lines)
    if len(cues) != len(numbers):
        raise SpeakError(f"has {len(numbers)} lines of times but {len(cues)} readable cues")
    speeches = [list(_speeches(words)) for _, _, words in cues]
    roles = _names([words for speech in speeches for _, words in speech], cast)
    screenplay, role = Screenplay(), NARRATOR
    for number, (start, end, raw), speech in zip(numbers, cues, speeches, strict=True):
        if end <= start:
            raise SpeakError(f"line {number}: the cue does not end after it starts")
        said: list[tuple[str, str]] = []
        reason = "no words"
        for voice, words in speech:
            name, words = _attribute(voice, words, roles)
            if name not in cast and (cue_for := names.production_cue(name)):
                reason = cue_for
            elif words:
                # A sentence that runs over several cues keeps its voice.
                runs_on = not said and screenplay.turns and _runs_on(screenplay.turns[-1], words)
                role = NARRATOR if prose else name or (role if runs_on else NARRATOR)
                said.append((role, words))
                if not (name or prose) and names.LABEL.fullmatch(words):
                    screenplay.doubtful_lines.append(number)
        if not (said := _merge(said)):
            screenplay.skip(number, reason, raw)
        letters = sum(len(words) for _, words in said)
        each = (end - start) / max(letters, 1)
        for role, words in said:  # two speakers share the cue's time
            stop = start + each * len(words)
            screenplay.turns.append(
                Turn(role, words, number, cue=(round(start, 3), round(stop, 3)))
            )
            start = stop
    return screenplay


def _timing_lines(lines: list[str]) -> Iterator[int]:
    """Both parsers pass over a broken time, and lose its cue or read it aloud."""
    for number, line in enumerate(lines, 1):
        if _TIMING.fullmatch(line):
            yield number
        elif _MEANT_AS_TIMING.match(line):
            raise SpeakError(f"line {number}: {_WRITE_TIMES}")


def _read_srt(lines: list[str]) -> list[_Cue]:
    for number, line in enumerate(lines, 1):  # the parser takes any two times for a cue's
        if (len(_SRT_TIME.findall(line)) == 2) != bool(_TIMING.fullmatch(line)):
            raise SpeakError(f"line {number}: {_WRITE_TIMES}")
    # It drops a number that ends a cue, as that of the next, so the last cue is given one.
    text = "\n".join(map(one_line, [*lines, "", "0"]))
    text = re.sub(r"\n{3,}", "\n\n", text)  # or it takes quadratic time
    events = pysubs2.SSAFile.from_string(text, "srt", keep_html_tags=True)
    return [(cue.start / 1000, cue.end / 1000, cue.text.replace(r"\N", "\n")) for cue in events]


def _read_vtt(lines: list[str]) -> list[_Cue]:
    """The parser gets only the cues, without blank lines inside, after which it drops words."""
    tidy, in_cue = ["WEBVTT"], False
    padded = ["", *map(str.strip, lines), ""]
    for above, line, below in zip(padded, padded[1:], padded[2:], strict=False):
        if _TIMING.fullmatch(line):
            tidy += ["", line.replace(",", ".")]
            in_cue = True
        elif not above and _VTT_BLOCK.match(line):
            in_cue = False
        elif line and in_cue:
            is_id = _TIMING.fullmatch(below) and (not above or line.isdecimal())
            tidy += [] if is_id else [line.replace("-->", "--&gt;")]
    try:
        captions = webvtt.from_string("\n".join(tidy)).captions
    except (webvtt.errors.MalformedFileError, webvtt.errors.MalformedCaptionError) as error:
        raise SpeakError(f"is not readable WebVTT: {error}") from error
    return [(_seconds(cue.start), _seconds(cue.end), cue.raw_text) for cue in captions]


def _seconds(time: str) -> float:
    hours, minutes, seconds = map(float, time.split(":"))
    return 3600 * hours + 60 * minutes + seconds


def _speeches(cue: str) -> Iterator[tuple[str, str]]:
    """Each speaker's part of a cue, with the name in its `<v>` tag or none."""
    opening, *voiced = _VOICE.split(cue)
    for name, text in zip(["", *voiced[::2]], [opening, *voiced[1::2]], strict=True):
        parts: list[list[str]] = []
        rows = without_markup(text).replace(r"\h", " ").split("\n")
        for line in filter(None, map(one_line, rows)):
            label = names.LABEL.fullmatch(line)
            if not parts or _DASH.match(line) or (label and label["name"].isupper()):
                parts.append([])
            parts[-1].append(_DASH.sub("", line))
        yield from ((role_key(html.unescape(name)), " ".join(part)) for part in parts)


def _names(speeches: list[str], cast: Collection[str]) -> set[str]:
    """Subtitles are full of "Look: ...", so small letters make names only where many have one."""
    found = [label["name"] for label in map(names.LABEL.fullmatch, speeches) if label]
    uses = Counter(map(role_key, found))
    share = sum(not name.isupper() for name in found) / max(len(speeches), 1)

    def is_likely(name: str) -> bool:
        needed = 0.25 if uses[role_key(name)] > 1 else 0.5
        return name.isupper() or role_key(name) in cast or share > needed

    return {role_key(it) for it in set(found) if is_likely(it) and names.is_name(it, cast, uses)}


def _attribute(role: str, words: str, roles: set[str]) -> tuple[str, str]:
    """The role, if the speech names one, and the words, if it has any."""
    if not role and (label := names.LABEL.fullmatch(words)) and role_key(label["name"]) in roles:
        role = role_key(label["name"])
        words = " ".join([*names.cues(label["directions"]), label["words"]])
    if not has_speech(heard(_SOUND.sub("", words))):  # a caption such as [door slams]
        return role, ""
    return role, one_line(names.with_cues(re.sub("[♪♫]", "", words).strip()))


def _runs_on(before: Turn, words: str) -> bool:
    if before.words.endswith(("...", "…", "-", "—")):  # broken off, unless it is taken up
        return words.startswith(("...", "…")) or words[0].islower()
    return not _FINISHED.search(heard(before.words)[-5:])


def _merge(said: list[tuple[str, str]]) -> list[tuple[str, str]]:
    merged: list[tuple[str, str]] = []
    for role, words in said:
        if merged and merged[-1][0] == role:
            merged[-1] = role, f"{merged[-1][1]} {words}"
        else:
            merged.append((role, words))
    return merged
