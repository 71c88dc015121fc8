"""One stream of audio, and the record of how it was made."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing

import numpy as np
from numpy.typing import NDArray

from sglang_drama3.errors import BackendError, OverloadedError, RequestError
from sglang_drama3.script.lead import Lead
from sglang_drama3.script.outcome import Outcome
from sglang_drama3.script.studio import Studio, abandon
from sglang_drama3.takes import Codes, Lane


class Rendering(ABC):
    """A checked request. `outcome` is final by the time `audio()` ends, however it ends."""

    slots = 1  # takes that it may run at once

    def __init__(self, studio: Studio, seed: int, lane: Lane, lead: Lead | None = None) -> None:
        self._studio, self.lane = studio, lane
        self._lead = lead or Lead(math.ceil(studio.settings.max_lead_seconds * studio.frame_rate))
        self.outcome = Outcome(seed, studio.no_codes)
        self.play_at(1.0)

    def play_at(self, speed: float) -> None:
        """Timings, and the listener's lead, are in seconds of the delivered audio."""
        seconds = 1 / (self._studio.frame_rate * speed)
        self.outcome.frame_seconds = self._lead.frame_seconds = seconds

    def follow(self, ahead_s: float) -> None:
        """The listener has this much earlier audio to play, so the first take is less urgent."""
        self._lead.follow(ahead_s)

    async def audio(self) -> AsyncGenerator[NDArray[np.int16], None]:
        """Yields whole frames of samples, once. Closing the generator aborts the takes."""
        # A task of its own sees the takes' audio arrive even while the reader is not reading.
        working = asyncio.create_task(self._run())
        outcome, read = self.outcome, []
        try:
            while packet := await self._lead.get():
                read.append(packet.codes)
                yield packet.samples
            await working
            outcome.status = "completed"
        except Exception as error:
            known = isinstance(error, BackendError | OverloadedError | RequestError)
            outcome.status, outcome.error = "failed", str(error) if known else "internal error"
            raise
        finally:
            outcome.codes = self._studio.join(*read)
            if outcome.status == "running":
                outcome.status = "cancelled"
                abandon(working)
                await asyncio.wait([working])
            if outcome.status == "completed":
                self._complete()
            else:
                outcome.drop_unheard()

    async def replay(self, codes: Codes, earlier: Codes | None) -> None:
        """Sends frames that already exist, as they sound after `earlier`."""
        async with aclosing(self._studio.packets(codes, earlier, self.lane)) as packets:
            async for packet in packets:
                await self._lead.room()
                self._lead.put(packet)

    @abstractmethod
    async def _render(self) -> None:
        """Writes all the audio to the lead."""

    def _complete(self) -> None:  # noqa: B027
        """Comes once the last packet has been read, and the outcome has its codes."""

    async def _run(self) -> None:
        try:
            await self._render()
        finally:
            self._lead.close()


class Replay(Rendering):
    """A caller's codes, decoded."""

    def __init__(self, studio: Studio, codes: Codes, lane: Lane) -> None:
        super().__init__(studio, 0, lane)
        self._codes = codes

    async def _render(self) -> None:
        self.outcome.add_chunk("", self._codes.shape[1], "stop")
        await self.replay(self._codes, None)
