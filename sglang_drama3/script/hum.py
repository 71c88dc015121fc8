"""Finds a stall that is loud enough to pass for speech, by how few first codes it has."""

from collections.abc import Sequence
from itertools import accumulate


class Voiced:
    """The first code and the position of each audible frame of a take.

    Silent frames stay out, or speech would seem to hum after a long pause of one code.
    """

    def __init__(self, window: int, few: int) -> None:
        self._window, self._few = window, few
        self._codes: list[int] = []
        self._positions: list[int] = []
        self._clear_until = window - 1  # no window that ends by this frame can hum

    def __len__(self) -> int:
        return len(self._codes)

    @property
    def window_start(self) -> int | None:
        """The position before which no hum can be found to start. None without audible frames."""
        return self._positions[max(0, len(self) - self._window)] if self._positions else None

    def extend(self, codes: Sequence[int], position: int) -> None:
        self._codes += codes
        self._positions += range(position, position + len(codes))

    def truncate(self, frames: int) -> None:
        del self._codes[frames:], self._positions[frames:]
        self._clear_until = self._window - 1

    def may_hum_within(self, frames: int) -> bool:
        """Whether the window could have few codes after up to so many more frames."""
        end = len(self._codes) + frames
        if end <= self._clear_until:
            return False
        surplus = len(set(self._codes[end - self._window :])) - self._few
        if surplus > 0:  # each further frame pushes at most one code out
            self._clear_until = end + surplus - 1
        return surplus <= 0

    def hum(self) -> tuple[int, int, frozenset[int]]:
        """The audible frames before the window's hum, its position, and its codes.

        The window may open with the last of the speech, which a redraw must not say again.
        """
        start = len(self._codes) - self._window
        late = set(self._codes[start + self._window // 2 :])
        speech = [0, *accumulate(-1 if code in late else 1 for code in self._codes[start:-1])]
        start += speech.index(max(speech))
        return start, self._positions[start], frozenset(self._codes[start:])
