"""Speaks one chunk of text: as one take if all goes well, and otherwise as several.

A take can be dropped at any frame and carried on by a new one, whose prompt ends with the frames
so far. With the same seed that changes nothing, since a sample depends only on seed and position,
and so a slow reader need not hold a slot. With another seed it is a redraw.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal

from sglang_drama3.errors import BackendError, EmptyTakeError
from sglang_drama3.script.delay import Delay
from sglang_drama3.script.direction import NO_DIRECTION, without_direction
from sglang_drama3.script.guard import SilenceGuard, Verdict
from sglang_drama3.script.lead import Lead
from sglang_drama3.script.level import VoiceLevel
from sglang_drama3.script.outcome import GuardEvent, GuardKind, Outcome
from sglang_drama3.script.speech import Clip, Scene, Speech, take_sampling
from sglang_drama3.script.studio import Studio, cut_packet, join_packets
from sglang_drama3.takes import AudioPacket, Codes, FinishReason, Prompt, TakeEnd, TakeRequest

__all__ = ["Chunk", "ChunkSpeaker", "Studio"]

_KINDS: dict[Verdict, GuardKind] = {
    Verdict.STUCK: "silence",
    Verdict.LATE: "silence",
    Verdict.SILENT_TAIL: "silence",
    Verdict.HUM: "hum",
    Verdict.BABBLE: "babble",
    Verdict.EMPTY: "empty",
}


class Chunk:
    """`draft` may be cancelled at any point, and `speak` then carries on from the same frame."""

    def __init__(
        self,
        studio: Studio,
        speech: Speech,
        text: str,
        number: int,
        prompts: Iterator[Prompt],
        level: VoiceLevel,
    ) -> None:
        """`number` counts the scene's chunks. A take that fills the engine's context is carried on
        from the next of `prompts`, each of which is shorter."""
        self._studio, self._speech, self._number, self._level = studio, speech, number, level
        self._prompts, self._prompt = prompts, next(prompts)
        self._cap = studio.frame_cap(speech, text)
        self._words = words = without_direction(text, speech)
        self._guard = SilenceGuard(studio.settings.guard, words) if speech.silence_guard else None
        self._redraws = self._cached_rows = 0
        self._settled = 0  # `frames` at the guard's last verdict
        self._lead: Lead | None = None
        self._delay: Delay | None = None
        self._earlier: Codes | None = None
        self._sampled: list[Codes] = []  # what the model continues from
        self._held: AudioPacket | None = None
        self._events: list[GuardEvent] = []  # as if this were the reply's first chunk
        self._engine_time_s = 0.0

        self.text = text
        self.sent: list[Codes] = []  # what the listener gets
        self.frames = 0  # in `sent`
        self.finish_reason: FinishReason | None = None

    def take(self) -> Clip | None:
        """The chunk as later ones should hear it: without silence that was cut."""
        codes = self._studio.join(*self._sampled)
        return Clip(self.text, codes) if codes.size else None

    async def speak(self, lead: Lead, earlier: Codes | None) -> None:
        """Writes the audio to `lead`, as it sounds after the frames `earlier`."""
        self._lead, self._earlier = lead, earlier
        if self._guard and not self._speech.stream:
            self._delay = Delay(lead)
        if self._held:  # a draft's samples
            before = self._studio.recalled(earlier, *self.sent)
            self._held = await self._studio.decode(self._held.codes, before, self._speech.lane)
        while self.finish_reason is None:
            await lead.room()
            await self._run()
        if self._delay:
            self._delay.release(self.frames)

    async def draft(self) -> None:
        """Makes the codes alone. The samples depend on frames that do not exist yet, so they are
        good only for the guard."""
        while self.finish_reason is None:
            await self._run()

    def record(self, scene: Scene, outcome: Outcome) -> Clip | None:
        """Adds the chunk to the outcome. If it is finished, moves the scene on and gives `take`."""
        outcome.guard += [
            replace(event, chunk=len(outcome.chunks), frame=outcome.chunk_frames + event.frame)
            for event in self._events
        ]
        outcome.engine_time_s += self._engine_time_s
        outcome.add_chunk(self.text, self.frames, self.finish_reason)
        if self.finish_reason is None:
            return None
        outcome.prompt_tokens += len(self._prompt.rows)
        outcome.cached_tokens += min(self._cached_rows, len(self._prompt.rows))
        scene.chunks += 1
        scene.heard = self._studio.recalled(scene.heard, *self.sent)
        return self.take()

    def _next_take(self) -> TakeRequest:
        speech, prompt, frames = self._speech, self._prompt, self._cap - self.frames
        own = [*self.sent, self._held.codes] if self._held else self.sent
        if self._held:
            frames -= self._held.codes.shape[1]
        if self._guard:
            frames = min(frames, self._guard.max_frames - self._guard.sampled)
        if self._sampled:
            prompt = self._studio.builder.extend(prompt, self._studio.join(*self._sampled))
        sampling = take_sampling(speech.sampling, self._number, self._redraws)
        lead_in = self._studio.recalled(self._earlier, *own)
        if self._lead is None:  # a stream's listener is still on an earlier chunk
            lane = "bulk" if speech.stream else speech.lane
            return TakeRequest(prompt, sampling, frames, False, lead_in, lane)
        ahead_s = self._lead.ahead_s if speech.stream else 0.0
        return TakeRequest(prompt, sampling, frames, speech.stream, lead_in, speech.lane, ahead_s)

    async def _run(self) -> None:
        """Runs a take until it ends, the guard objects, or the reader falls behind."""
        take, guard = self._next_take(), self._guard
        room = self._studio.builder.take_rows - len(take.prompt.rows)
        cramped, frames_left = room < take.max_frames, min(take.max_frames, room)
        if frames_left < 1:  # a draft was cancelled between its last frame and its end
            return await self._end("length", cramped)
        started = time.perf_counter()
        take = replace(take, max_frames=room) if cramped else take
        async with aclosing(self._studio.backend.generate(take)) as events:
            async for event in events:
                if isinstance(event, TakeEnd):
                    self._engine_time_s += event.engine_time_s
                    self._cached_rows = event.cached_rows
                    return await self._end(event.finish_reason, cramped)
                frames = event.codes.shape[1]
                if guard and guard.needs_level(frames):
                    guard.set_level(await self._level.power())
                # Read before the new frames go in: the reader has had no chance at those.
                behind = self._lead is not None and self._lead.full
                frames_left -= frames
                verdict = self._receive(event) if frames else None
                if verdict or (behind and frames_left > 0 and self._held is None):
                    self._engine_time_s += time.perf_counter() - started
                    self.finish_reason = self._settle(verdict) if verdict else None
                    return None
        raise BackendError("the take broke off without a finish reason")

    def _receive(self, packet: AudioPacket) -> Verdict | None:
        frames, verdict = packet.codes.shape[1], None
        self._sampled.append(packet.codes)
        if self._guard:
            frames, verdict = self._guard.listen(packet.samples, frames, packet.codes[0].tolist())
        if self._held:
            packet, self._held = join_packets(self._held, packet), None
        if frames < packet.codes.shape[1]:
            packet, self._held = cut_packet(packet, frames)
        if frames:
            self.sent.append(packet.codes)
            self.frames += frames
            if self._delay and self._guard:
                self._delay.put(packet, self.frames)
                self._delay.release(self.frames - self._guard.suspect)
            elif self._lead is not None:
                self._lead.put(packet)
        return verdict

    async def _end(self, reason: FinishReason, cramped: bool) -> None:
        if reason == "length" and cramped and (roomier := next(self._prompts, None)):
            self._prompt = roomier
            return
        guard = self._guard
        if guard and reason == "stop" and guard.empty and guard.sampled:
            guard.set_level(await self._level.power())
        verdict = guard.finish(reason) if guard else None
        self.finish_reason = self._settle(verdict, reason) if verdict else reason

    def _settle(self, verdict: Verdict, reason: FinishReason = "stop") -> FinishReason | None:
        """Acts on a verdict. Returns the chunk's finish reason, or None if it goes on."""
        guard = self._guard
        assert guard
        reached = guard.sampled
        guard.rewind(verdict)
        if verdict is Verdict.HUM and not self._speech.stream:
            self._cut(max(self._settled, self.frames - (reached - guard.sampled)))
        self._settled = self.frames
        self._sampled, self._held = [self._studio.join(*self._sampled)[:, : guard.sampled]], None
        if verdict in (Verdict.LATE, Verdict.SILENT_TAIL):
            self._report(verdict, "trimmed")
            return None if verdict is Verdict.LATE else reason
        may_redraw = self._redraws < self._studio.settings.guard.max_redraws
        if verdict is not Verdict.BABBLE and may_redraw and self.frames < self._cap:
            self._report(verdict, "redrawn")
            self._redraws += 1
            return None
        self._report(verdict, "ended")
        if verdict is Verdict.EMPTY or guard.lacks_words:
            raise EmptyTakeError(self._words.replace(NO_DIRECTION, ""), self._redraws + 1)
        return "length" if verdict is Verdict.BABBLE else reason

    def _cut(self, frames: int) -> None:
        """Takes back the later frames. Nobody has heard any of a whole file yet."""
        self.sent, self.frames = [self._studio.join(*self.sent)[:, :frames]], frames
        if self._delay:
            self._delay.cut(frames)

    def _report(self, verdict: Verdict, action: Literal["redrawn", "ended", "trimmed"]) -> None:
        self._events.append(GuardEvent(_KINDS[verdict], action, 0, self.frames))


@dataclass(frozen=True, slots=True)
class ChunkSpeaker:
    """Speaks one chunk from a given prompt: its audio to `lead`, its record to `outcome`."""

    studio: Studio
    speech: Speech
    text: str
    scene: Scene
    lead: Lead
    outcome: Outcome

    async def speak(self, prompt: Prompt, shorter: Iterable[Prompt] = ()) -> Clip | None:
        studio, speech, scene = self.studio, self.speech, self.scene
        prompts, level = chain([prompt], shorter), VoiceLevel(studio, speech)
        chunk = Chunk(studio, speech, self.text, scene.chunks, prompts, level)
        try:
            await chunk.speak(self.lead, scene.heard)
        finally:
            take = chunk.record(scene, self.outcome)
        return take
