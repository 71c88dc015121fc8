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
_VOICE = re.compile(r"<v(?:\.[^\s>]+)?\s+([^<>]+)>")
_DASH = re.compile(r"^(?:[-–—]|>>) ?(?!\d)")
_SOUND = re.compile(r"\([^()]*\)|[♪♫]")

_Cue = tuple[float, float, str]


def read(text: str, cast: Collection[str], prose: bool) -> Screenplay:
    lines = text.split("\n")
    numbers = list(_timing_lines(lines))
    if not numbers and has_speech(text.replace("WEBVTT", "")):
        raise SpeakError("has no times such as 00:00:01,000 --> 00:00:03,000; set --format")
    is_vtt = text.lstrip().startswith("WEBVTT")
    cues = _read_vtt(lines) if is_vtt else _read_srt(lines)
    if len(cues) != len(numbers):
        raise SpeakError(
            f"has {len(numbers)} lines of times but {len(cues)} readable cues; put one blank line"
            " before each cue, and hours in each time of an SRT file"
        )
    speeches = [list(_speeches(words)) for _, _, words in cues]
    labels = (names.LABEL.fullmatch(words) for speech in speeches for _, words in speech)
    uses = Counter(role_key(label["name"]) for label in labels if label)
    screenplay = Screenplay()
    for number, (start, end, raw), speech in zip(numbers, cues, speeches, strict=True):
        if end <= start:
            raise SpeakError(f"line {number}: the cue does not end after it starts")
        said = [_attribute(role, words, cast, uses) for role, words in speech]
        said = _merge([(NARRATOR if prose else role, words) for role, words in said])
        if not said:
            screenplay.skip(number, "no words", raw)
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
            raise SpeakError(f"line {number}: write the times as 00:00:01,000 --> 00:00:03,000")


def _read_srt(lines: list[str]) -> list[_Cue]:
    text = re.sub(r"\n{3,}", "\n\n", "\n".join(map(one_line, lines)))  # or it takes quadratic time
    events = pysubs2.SSAFile.from_string(text, "srt", keep_html_tags=True)
    return [(cue.start / 1000, cue.end / 1000, cue.text.replace(r"\N", "\n")) for cue in events]


def _read_vtt(lines: list[str]) -> list[_Cue]:
    tidy: list[str] = []
    for line in map(str.strip, lines):
        if _TIMING.fullmatch(line):  # a cue's id goes, and a missing blank line comes
            if len(tidy) > 2 and not tidy[-2] and not _TIMING.fullmatch(tidy[-1]):
                tidy.pop()
            tidy += ["", line.replace(",", ".")]
        elif line or tidy:
            tidy.append(line)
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


def _attribute(role: str, words: str, cast: Collection[str], uses: Counter[str]) -> tuple[str, str]:
    if not role and (label := names.LABEL.fullmatch(words)):
        name = label["name"]
        # One word before a colon is not enough here: subtitles are full of "Look: ...".
        likely = name.isupper() or role_key(name) in cast or uses[role_key(name)] > 1
        if likely and names.is_name(name, cast, uses):
            role = role_key(name)
            words = " ".join([*names.cues(label["directions"]), label["words"]])
    if not has_speech(heard(_SOUND.sub("", words))):  # a caption such as [door slams]
        return NARRATOR, ""
    return role or NARRATOR, one_line(names.with_cues(re.sub("[♪♫]", "", words).strip()))


def _merge(said: list[tuple[str, str]]) -> list[tuple[str, str]]:
    merged: list[tuple[str, str]] = []
    for role, words in said:
        if words and merged and merged[-1][0] == role:
            merged[-1] = role, f"{merged[-1][1]} {words}"
        elif words:
            merged.append((role, words))
    return merged
