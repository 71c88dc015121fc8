"""Judges the frames of one chunk by their loudness. It keeps counts only, and no audio.

Every decision is made frame by frame, so none depends on how the vocoder groups frames.
"""

import math
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from sglang_drama3.script.length import expected_frames, has_words
from sglang_drama3.script.settings import GuardSettings
from sglang_drama3.takes import FinishReason

# Shorter gaps occur inside words, at stop consonants.
_GAP_BETWEEN_WORDS = 10


class Verdict(Enum):
    STUCK = auto()  # the pause will not end by itself
    LATE = auto()  # a redraw found its words, after more silence than the listener should hear
    BABBLE = auto()  # the take is far too long for its text
    EMPTY = auto()  # the take ended with next to no speech
    SILENT_TAIL = auto()  # the take ended while frames were held


class SilenceGuard:
    """Follows one chunk through its redraws.

    The model and the listener see different things. A redraw takes the model back to the start
    of a pause, but the frames of that pause that went out stay with the listener.
    """

    def __init__(self, settings: GuardSettings, text: str) -> None:
        self._settings, self._text = settings, text
        self._silent_power = 32768.0**2 * 10 ** (settings.silence_dbfs / 10)
        expected = expected_frames(text)
        self._enough_speech = settings.babble_pause_ratio * expected
        # With room for one pause, or a short line could not be seen to be stuck.
        self.max_frames = math.ceil(settings.babble_ratio * expected) + settings.stuck_frames

        self.sampled = 0  # frames that the model continues from
        self._audible = 0  # among those
        self._pause_start: int | None = None
        self._audible_before_pause = 0
        self._heard = 0  # frames of the pause that went out
        self._held = 0
        self._run = 0  # audible frames in a row, inside the pause

    def listen(self, samples: NDArray[np.int16], frames: int) -> tuple[int, Verdict | None]:
        """Takes new frames, and says how many may go out, counting from the oldest held one.

        A verdict ends the take: frames that were not let out are to be dropped.
        """
        signal = samples.reshape(frames, -1).astype(np.float32)
        floor = self._silent_power * signal.shape[1]
        energies = np.vecdot(signal, signal).tolist()
        if self._pause_start is None and min(energies) >= floor:
            self.sampled += frames
            self._audible += frames
            return frames, None
        released = 0
        for energy in energies:
            self.sampled += 1
            count, verdict = self._audible_frame() if energy >= floor else self._silent_frame()
            released += count
            if verdict:
                return released, verdict
        return released, None

    def finish(self, reason: FinishReason) -> Verdict | None:
        """Judges a take that the engine ended."""
        if reason == "stop":
            # A text of cues alone, such as `[pause]`, may rightly be silent.
            frames = self._audible if has_words(self._text) else self.sampled
            if frames < self._settings.min_speech_frames:
                return Verdict.EMPTY
        elif self._heard + self._held >= self._settings.stuck_frames:
            return Verdict.STUCK
        elif self.sampled >= self.max_frames:
            return Verdict.BABBLE
        return Verdict.SILENT_TAIL if self._held else None

    def rewind(self, verdict: Verdict) -> None:
        """Drops the held frames, and moves `sampled` back to where the model should go on."""
        if verdict is Verdict.LATE:
            self.sampled -= self._run
            self._audible -= self._run
        elif verdict is Verdict.EMPTY:
            self.sampled = self._audible = self._audible_before_pause = 0
            self._pause_start = None if self._pause_start is None else 0
        elif self._pause_start is not None:
            self.sampled, self._audible = self._pause_start, self._audible_before_pause
        self._held = self._run = 0

    def _audible_frame(self) -> tuple[int, Verdict | None]:
        self._audible += 1
        if self._pause_start is None:
            return 1, None
        self._run += 1
        if self._run < self._settings.resume_frames:
            return self._pause_frame(), None
        released = self._held + 1
        if self._heard + released - self._run >= self._settings.stuck_frames:
            return 0, Verdict.LATE
        self._pause_start = None
        self._heard = self._held = self._run = 0
        return released, None

    def _silent_frame(self) -> tuple[int, Verdict | None]:
        if self._pause_start is None:
            self._pause_start, self._audible_before_pause = self.sampled - 1, self._audible
        self._run = 0
        released, length = self._pause_frame(), self.sampled - self._pause_start
        if length >= _GAP_BETWEEN_WORDS and self._audible_before_pause > self._enough_speech:
            return released, Verdict.BABBLE
        return released, Verdict.STUCK if length >= self._settings.stuck_frames else None

    def _pause_frame(self) -> int:
        if self._heard < self._settings.kept_frames:
            self._heard += 1
            return 1
        self._held += 1
        return 0
