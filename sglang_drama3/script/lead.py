"""The audio that is made but not yet read."""

import asyncio
import math
import time
from collections import deque

from sglang_drama3.takes import AudioPacket


class Lead:
    """A queue with one writer and one reader, which tells the writer when to hold back."""

    def __init__(self, max_frames: int) -> None:
        self._max_frames = max_frames
        self._packets: deque[AudioPacket] = deque()
        self._frames = 0
        self._closed = False
        self._total_frames = 0
        self._starts_at = -math.inf  # when the listener plays the first frame, at the earliest
        self.frame_seconds = 0.0  # as the listener plays them
        self._written, self._read = asyncio.Event(), asyncio.Event()

    @property
    def full(self) -> bool:
        return self._frames > self._max_frames

    @property
    def ahead_s(self) -> float:
        """The least that the listener has yet to hear."""
        played_s = time.monotonic() - self._starts_at
        return max(0.0, self._total_frames * self.frame_seconds - played_s)

    def follow(self, ahead_s: float) -> None:
        self._starts_at = time.monotonic() + ahead_s

    def put(self, packet: AudioPacket) -> None:
        if not self._total_frames:
            self._starts_at = max(self._starts_at, time.monotonic())
        self._packets.append(packet)
        frames = packet.codes.shape[1]
        self._frames += frames
        self._total_frames += frames
        self._written.set()

    def close(self) -> None:
        self._closed = True
        self._written.set()

    async def room(self) -> None:
        """Waits until a third is left: enough to play through a new prefill, and little enough
        that a packet of ordinary length then fits without a break."""
        while 3 * self._frames > self._max_frames:
            self._read.clear()
            await self._read.wait()

    async def get(self) -> AudioPacket | None:
        """The next packet, or None once the queue is closed and empty."""
        while not self._packets:
            if self._closed:
                return None
            self._written.clear()
            await self._written.wait()
        packet = self._packets.popleft()
        self._frames -= packet.codes.shape[1]
        self._read.set()
        return packet
