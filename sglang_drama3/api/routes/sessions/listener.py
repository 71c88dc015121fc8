"""How far a session's audio is ahead of its listener."""

import time


class Listener:
    """Is taken to play a turn's audio without a break, from its first packet on."""

    def __init__(self) -> None:
        self._runs_out = 0.0

    @property
    def ahead_s(self) -> float:
        return max(0.0, self._runs_out - time.monotonic())

    def receive(self, seconds: float) -> None:
        self._runs_out = max(self._runs_out, time.monotonic()) + seconds

    def end_turn(self) -> None:
        """The rest may never be played, so the next turn is urgent."""
        self._runs_out = 0.0
