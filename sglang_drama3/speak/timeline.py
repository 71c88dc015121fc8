"""Where each take lies in an output file. Samples stay on disk until a stretch is read."""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sglang_drama3.audio.formats import WAV_HEADER_BYTES
from sglang_drama3.speak.lines import Line

# The model can end only on a whole frame of 46 ms.
_OVERRUN_TOLERANCE_S = 0.05


@dataclass(frozen=True, slots=True)
class Pauses:
    """In seconds."""

    line: float  # when another role speaks
    paragraph: float  # when the same one goes on, and after a heading
    chapter: float

    def between(self, before: Line, after: Line) -> float:
        if before.chapter != after.chapter:
            return self.chapter
        goes_on = before.turn.role == after.turn.role or before.turn.heading or after.turn.heading
        return self.paragraph if goes_on else self.line


@dataclass(frozen=True, slots=True)
class Placed:
    line: Line
    start: int  # in samples, like `stop`
    stop: int


class Track:
    """One file's lines, in order of their starts. A dub's may overlap."""

    def __init__(self, path: Path, lines: list[Line], pauses: Pauses, from_zero: bool) -> None:
        """`from_zero` keeps the time before a dub's first cue, and the whole of its last one."""
        spoken = [line for line in lines if line.takes]
        self.path, self.rate = path, spoken[0].takes[0].rate
        cues = [line.turn.cue for line in spoken if line.turn.cue]
        origin = 0 if from_zero or not cues else min(cues)[0]
        self.placed: list[Placed] = []
        for line in spoken:
            start = 0
            if line.turn.cue:
                start = round((line.turn.cue[0] - origin) * self.rate)
            elif self.placed:
                last = self.placed[-1]
                start = last.stop + round(pauses.between(last.line, line) * self.rate)
            self.placed.append(Placed(line, start, start + sum(t.samples for t in line.takes)))
        self.placed.sort(key=lambda placed: placed.start)
        self._reach = list(accumulate((placed.stop for placed in self.placed), max))
        last_cue = max(end for _, end in cues) if cues and from_zero else 0
        self.samples = max(self._reach[-1], round(last_cue * self.rate))
        self.overlaps = any(one.stop > other.start for one, other in pairwise(self.placed))

    def read(self, start: int, stop: int) -> NDArray[np.int32]:
        """The sum of the takes there. Outside the track all is silent."""
        mix = np.zeros(stop - start, np.int32)
        for index in range(bisect_right(self._reach, start), len(self.placed)):
            at = self.placed[index].start
            if at >= stop:
                break
            for take in self.placed[index].line.takes:
                low, high = max(start, at), min(stop, at + take.samples)
                if low < high:
                    offset = WAV_HEADER_BYTES + 2 * (low - at)
                    samples = np.fromfile(take.path, "<i2", high - low, offset=offset)
                    mix[low - start : high - start] += samples
                at += take.samples
        return mix

    def chapters(self, titles: list[str]) -> list[tuple[str, int, int]]:
        """Title, start and stop. Together they cover the track."""
        starts: dict[int, int] = {}
        for placed in self.placed:
            starts.setdefault(placed.line.chapter, placed.start if starts else 0)
        spans = pairwise([*starts.values(), self.samples])
        return [(titles[chapter], *span) for chapter, span in zip(starts, spans, strict=True)]


def overrun(line: Line) -> float:
    """The seconds by which a dub's line outlasts its cue."""
    if line.turn.cue is None:
        return 0.0
    excess = line.seconds - (line.turn.cue[1] - line.turn.cue[0])
    return excess if excess > _OVERRUN_TOLERANCE_S else 0.0
