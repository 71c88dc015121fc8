"""Renders a text's chunks side by side, and delivers them in order.

A frame's samples depend on the 48 s of frames before it, so a chunk that runs ahead cannot be
heard as it is decoded. It is kept as a *draft*, of codes alone, and decoded again when its turn
comes. That gives the seams of one long decode, and holds no audio for a slow reader.
"""

import asyncio
from collections import deque
from dataclasses import dataclass
from itertools import takewhile

from sglang_drama3.prompt.text import speakers_of
from sglang_drama3.script.chunk import Chunk
from sglang_drama3.script.direction import without_direction
from sglang_drama3.script.length import has_words
from sglang_drama3.script.performance import Performance
from sglang_drama3.script.speech import Clip, Scene, Speech
from sglang_drama3.script.studio import Studio, abandon
from sglang_drama3.takes import Prompt

# Chunks begun and not delivered, for each slot. Above 1, one long chunk leaves no slot idle.
_WINDOW = 2


@dataclass(slots=True)
class _Job:
    chunk: Chunk
    draft: asyncio.Task[None] | None  # None if it was first in line from the start

    @property
    def finished(self) -> bool:
        return self.chunk.finish_reason is not None


class SideBySide(Performance):
    """A speaker with no reference gets a voice from the first chunk in which they speak, their
    *anchor*. Later chunks wait for it and hear it, so no prompt depends on timing."""

    def __init__(
        self, studio: Studio, speech: Speech, texts: list[str], opening: Prompt, scene: Scene
    ) -> None:
        super().__init__(studio, speech, texts, opening, scene)
        self._first_number = 0
        self._jobs: deque[_Job] = deque()
        self._begun = 0
        self._stopped = False
        clips = speech.references + speech.previous_takes
        self._cast = {speaker for clip in clips for speaker in speakers_of(clip.text)}
        self._anchors: dict[int, Clip] = {}
        self._next_anchor: Chunk | None = None

    async def _render(self) -> None:
        self._first_number = self._scene.chunks
        self._anchors = {speaker: takes[0] for speaker, takes in self._scene.turns.items()}
        try:
            self._begin_more()
            while self._jobs:
                await self._deliver(self._jobs[0])
                self._begin_more()
        finally:
            self._stopped = True
            if drafts := [job.draft for job in self._jobs if job.draft]:
                for draft in drafts:
                    abandon(draft)
                await asyncio.wait(drafts)

    def _begin_more(self) -> None:
        free = self.slots - sum(not job.finished for job in self._jobs)
        while free and len(self._jobs) < _WINDOW * self.slots and self._begun < len(self._texts):
            if self._stopped or not self._anchor_is_ready():
                return
            text, free = self._texts[self._begun], free - 1
            uncast = speakers_of(text) - self._cast
            number = self._first_number + self._begun
            chunk = self._chunk(self._begun, number, self._history(uncast))
            if uncast - self._anchors.keys() and has_words(without_direction(text, self._speech)):
                self._next_anchor = chunk
            draft = asyncio.create_task(self._draft(chunk)) if self._jobs else None
            self._jobs.append(_Job(chunk, draft))
            self._begun += 1

    def _anchor_is_ready(self) -> bool:
        if anchor := self._next_anchor:
            if anchor.finish_reason is None:
                return False
            if take := anchor.take():
                self._anchors = dict.fromkeys(speakers_of(take.text), take) | self._anchors
            self._next_anchor = None
        return True

    def _history(self, uncast: set[int]) -> tuple[Clip, ...]:
        anchors = {id(take): take for n, take in sorted(self._anchors.items()) if n in uncast}
        return tuple(anchors.values())

    async def _draft(self, chunk: Chunk) -> None:
        await chunk.draft()
        self._begin_more()

    async def _deliver(self, job: _Job) -> None:
        """Sends the first chunk in line, and the finished drafts right behind it."""
        if job.draft and not self._speech.stream:
            await asyncio.wait([job.draft])
        if job.draft and job.finished:
            # As one stretch, since every decode pays for its lead-in.
            chunks = [each.chunk for each in takewhile(lambda each: each.finished, self._jobs)]
            earlier = self._scene.heard
            for chunk in chunks:
                self._record(chunk)
            codes = self._studio.join(*(part for chunk in chunks for part in chunk.sent))
            await self.replay(codes, earlier)
            for _ in chunks:
                self._jobs.popleft()
            return
        if job.draft:
            try:
                await self._catch_up(job.chunk, job.draft)
            except BaseException:
                self._record(job.chunk)
                raise
        await self._speak(job.chunk)
        self._jobs.popleft()

    async def _catch_up(self, chunk: Chunk, draft: asyncio.Task[None]) -> None:
        """Sends what a draft has made and stops it, so that its rest can be spoken live."""
        studio, earlier = self._studio, self._scene.heard
        made = studio.join(*chunk.sent)
        if self._speech.stream:
            await self.replay(made, earlier)
        draft.cancel()
        await asyncio.wait([draft])
        if not draft.cancelled():
            draft.result()
        rest = studio.join(*chunk.sent)[:, made.shape[1] :]
        await self.replay(rest, studio.recalled(earlier, made))
