"""Judges the frames of one chunk by their loudness and their first codes. It keeps no audio.

Every decision is made frame by frame, so none depends on how the vocoder groups frames.
"""

import math
from collections.abc import Sequence
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from sglang_drama3.script.hum import Voiced
from sglang_drama3.script.length import expected_frames, has_words, hinted_frames, spare_frames
from sglang_drama3.script.settings import GuardSettings
from sglang_drama3.takes import FinishReason

# Shorter gaps occur inside words, at stop consonants.
_GAP_BETWEEN_WORDS = 10
_DITHER_POWER = 4.0  # -84 dBFS: silence however quiet the voice is


class Verdict(Enum):
    STUCK = auto()  # the pause will not end by itself
    LATE = auto()  # a redraw found its words, after more silence than the listener should hear
    HUM = auto()  # loud enough, but with too few distinct codes to be speech
    BABBLE = auto()  # the take is far too long for its text
    EMPTY = auto()  # the take ended with next to no speech
    SILENT_TAIL = auto()  # the take ended while frames were held


class SilenceGuard:
    """Follows one chunk through its redraws.

    The model and the listener see different things. A redraw takes the model back to the start
    of a pause, but the frames of that pause that went out stay with the listener.
    """

    def __init__(self, settings: GuardSettings, text: str) -> None:
        self._settings, self._text = _with_longer_pauses(settings, spare_frames(text)), text
        self._silent_power = 32768.0**2 * 10 ** (settings.silence_dbfs / 10)
        expected = expected_frames(text)
        self._enough_speech = settings.babble_pause_ratio * expected
        # With room for one pause, or a short line could not be seen to be stuck.
        self.max_frames = math.ceil(settings.babble_ratio * expected) + settings.stuck_frames

        self.sampled = 0  # frames that the model continues from
        self._voiced = Voiced(settings.hum_frames, settings.hum_codes)  # the audible among those
        self._pause_start: int | None = None
        self._audible_before_pause = 0
        self._heard = 0  # frames of the pause that went out
        self._held = 0
        self._run = 0  # audible frames in a row, inside the pause
        self._hum: frozenset[int] = frozenset()  # codes that count as silence, inside the pause
        self._knows_level = False
        self._doubtful: list[tuple[float, int]] = []  # the pause's frames, until the level is known

    @property
    def empty(self) -> bool:
        """Whether there is next to no audio. A text of cues alone may rightly be silent."""
        least = self._settings.min_speech_frames
        if len(self._voiced) >= least:
            return False
        frames = len(self._voiced) if has_words(self._text) else self.sampled
        return frames < min(least, hinted_frames(self._text) or least)

    @property
    def lacks_words(self) -> bool:
        return self.empty and has_words(self._text)

    @property
    def suspect(self) -> int:
        """How many of the latest frames may yet be found to hum."""
        start = self._voiced.window_start
        return 0 if start is None else self.sampled - start

    def needs_level(self, frames: int) -> bool:
        """Whether `set_level` must come before so many more frames: one might be held."""
        return self._heard + frames > self._settings.kept_frames and not self._knows_level

    def set_level(self, power: float | None) -> None:
        """Takes the mean square of the voice's speech. If it is low, judges the pause again."""
        pause, self._doubtful, self._knows_level = self._doubtful, [], True
        if power is None:
            return
        floor = max(power / 10 ** (self._settings.silence_below_voice_db / 10), _DITHER_POWER)
        if floor >= self._silent_power:
            return
        self._silent_power = floor
        if pause and self._pause_start is not None:
            self._go_back(self._pause_start, self._audible_before_pause)
            self._pause_start, self._heard, self._run = None, 0, 0
            for frame in pause:  # all of which have gone out
                self._frame(*frame)

    def listen(
        self, samples: NDArray[np.int16], frames: int, codes: Sequence[int] | None = None
    ) -> tuple[int, Verdict | None]:
        """Takes new frames, and says how many may go out, counting from the oldest held one.

        `codes` are their first codes; without them nothing is a hum. A verdict ends the take:
        frames that were not let out are to be dropped.
        """
        signal = samples.reshape(frames, -1).astype(np.float32)
        energies, size = np.vecdot(signal, signal).tolist(), signal.shape[1]
        codes = codes or range(self.sampled, self.sampled + frames)
        loud = self._pause_start is None and min(energies) / size >= self._silent_power
        if loud and not self._voiced.may_hum_within(frames):
            self._voiced.extend(codes, self.sampled)
            self.sampled += frames
            return frames, None
        released = 0
        for energy, code in zip(energies, codes, strict=True):
            count, verdict = self._frame(energy / size, code)
            released += count
            if verdict is None and self._pause_start is None and self._voiced.may_hum_within(0):
                verdict = self._start_hum()
            if verdict:
                return released, verdict
        return released, None

    def finish(self, reason: FinishReason) -> Verdict | None:
        """Judges a take that the engine ended."""
        if reason == "stop":
            if self.empty:
                return Verdict.EMPTY
        elif self._heard + self._held >= self._settings.stuck_frames:
            return Verdict.STUCK
        elif self.sampled >= self.max_frames:
            return Verdict.BABBLE
        return Verdict.SILENT_TAIL if self._held else None

    def rewind(self, verdict: Verdict) -> None:
        """Drops the held frames, and moves `sampled` back to where the model should go on."""
        if verdict is Verdict.LATE:
            self._go_back(self.sampled - self._run, len(self._voiced) - self._run)
        elif verdict is Verdict.EMPTY:
            self._go_back(0, 0)
            self._audible_before_pause = 0
            self._pause_start = None if self._pause_start is None else 0
        elif self._pause_start is not None:
            self._go_back(self._pause_start, self._audible_before_pause)
        self._held = self._run = 0
        self._doubtful = []

    def _go_back(self, sampled: int, audible: int) -> None:
        self.sampled = sampled
        self._voiced.truncate(audible)

    def _start_hum(self) -> Verdict:
        """Makes the hum a pause that has been heard, so that a redraw's hum is held back."""
        self._audible_before_pause, self._pause_start, self._hum = self._voiced.hum()
        self._heard = self._settings.kept_frames
        return Verdict.HUM

    def _frame(self, power: float, code: int) -> tuple[int, Verdict | None]:
        self.sampled += 1
        if power >= self._silent_power and code not in self._hum:
            result = self._audible_frame(code)
        else:
            result = self._silent_frame()
        if self._pause_start is not None and not self._knows_level:
            self._doubtful.append((power, code))
        return result

    def _audible_frame(self, code: int) -> tuple[int, Verdict | None]:
        self._voiced.extend((code,), self.sampled - 1)
        if self._pause_start is None:
            return 1, None
        self._run += 1
        if self._run < self._settings.resume_frames:
            return self._pause_frame(), None
        released = self._held + 1
        if self._heard + released - self._run >= self._settings.stuck_frames:
            return 0, Verdict.LATE
        self._pause_start, self._hum, self._doubtful = None, frozenset(), []
        self._heard = self._held = self._run = 0
        return released, None

    def _silent_frame(self) -> tuple[int, Verdict | None]:
        if self._pause_start is None:
            self._pause_start, self._audible_before_pause = self.sampled - 1, len(self._voiced)
        self._run = 0
        released, length = self._pause_frame(), self.sampled - self._pause_start
        if length >= _GAP_BETWEEN_WORDS and self._audible_before_pause > self._enough_speech:
            return released, Verdict.BABBLE
        if length >= self._settings.stuck_frames:
            return released, Verdict.HUM if self._hum else Verdict.STUCK
        return released, None

    def _pause_frame(self) -> int:
        if self._heard < self._settings.kept_frames:
            self._heard += 1
            return 1
        self._held += 1
        return 0


def _with_longer_pauses(settings: GuardSettings, frames: int) -> GuardSettings:
    """A take may spend the time that its hint adds on a pause."""
    if not frames:
        return settings
    kept, stuck = settings.kept_frames + frames, settings.stuck_frames + frames
    return settings.model_copy(update={"kept_frames": kept, "stuck_frames": stuck})
