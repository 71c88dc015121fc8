"""Speaks one chunk of text: as one take if all goes well, and otherwise as several.

A take can be dropped at any frame and carried on by a new one, whose prompt ends with the frames
so far. With the same seed that changes nothing, since a sample depends only on seed and position,
and so a slow reader need not hold a slot. With another seed it is a redraw.
"""

import time
from collections.abc import Iterable
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from sglang_drama3.errors import BackendError
from sglang_drama3.prompt.builder import PromptBuilder
from sglang_drama3.script.guard import SilenceGuard, Verdict
from sglang_drama3.script.lead import Lead
from sglang_drama3.script.outcome import GuardEvent, Outcome, SpokenChunk
from sglang_drama3.script.settings import ScriptSettings
from sglang_drama3.script.speech import Clip, Scene, Speech, derive_seed
from sglang_drama3.takes import (
    AudioPacket,
    Backend,
    Codes,
    FinishReason,
    Prompt,
    TakeEnd,
    TakeRequest,
)

_KINDS: dict[Verdict, Literal["silence", "babble", "empty"]] = {
    Verdict.STUCK: "silence",
    Verdict.LATE: "silence",
    Verdict.SILENT_TAIL: "silence",
    Verdict.BABBLE: "babble",
    Verdict.EMPTY: "empty",
}


@dataclass(frozen=True, slots=True)
class Studio:
    """What all requests share."""

    backend: Backend
    builder: PromptBuilder
    settings: ScriptSettings
    decoder_reach: int  # earlier frames that can change a frame's samples
    no_codes: Codes  # [codebooks, 0]

    def frame_cap(self, speech: Speech) -> int:
        return speech.max_new_tokens or self.settings.max_new_tokens


class ChunkSpeaker:
    """Writes a chunk's audio to `lead`, and its record to `outcome` and `scene`."""

    def __init__(
        self, studio: Studio, speech: Speech, text: str, scene: Scene, lead: Lead, outcome: Outcome
    ) -> None:
        self._studio, self._speech, self._text = studio, speech, text
        self._scene, self._lead, self._outcome = scene, lead, outcome
        self._cap = studio.frame_cap(speech)
        self._guard = SilenceGuard(studio.settings.guard, text) if speech.silence_guard else None
        self._redraws = 0
        self._cached_rows = 0
        self._sampled: list[Codes] = []  # what the model continues from
        self._sent: list[Codes] = []  # what the listener gets
        self._sent_frames = 0
        self._held: AudioPacket | None = None

    async def speak(self, prompt: Prompt, shorter: Iterable[Prompt] = ()) -> Clip | None:
        """Returns the chunk as later ones should hear it: without silence that was cut.

        A take that fills the engine's context is carried on from the next of the `shorter` prompts.
        """
        reason, shorter = None, iter(shorter)
        while reason is None:
            await self._lead.room()
            take = self._next_take(prompt)
            room = self._studio.builder.take_rows - len(take.prompt.rows)
            end = await self._run(replace(take, max_frames=min(take.max_frames, room)))
            capped = isinstance(end, TakeEnd) and end.finish_reason == "length"
            if capped and room < take.max_frames and (roomier := next(shorter, None)):
                prompt = roomier
            else:
                reason = self._settle(end) if isinstance(end, Verdict) else self._accept(end)

        self._outcome.prompt_tokens += len(prompt.rows)
        self._outcome.cached_tokens += min(self._cached_rows, len(prompt.rows))
        self._outcome.chunks.append(SpokenChunk(self._text, self._sent_frames, reason))
        self._scene.chunks += 1
        self._scene.heard = self._heard()
        codes = self._join(self._sampled)
        return Clip(self._text, codes) if codes.size else None

    def _next_take(self, prompt: Prompt) -> TakeRequest:
        sampling, frames = self._speech.sampling, self._cap - self._sent_frames
        if self._held:
            frames -= self._held.codes.shape[1]
        if self._scene.chunks or self._redraws:
            seed = derive_seed(sampling.seed, self._scene.chunks, self._redraws)
            sampling = replace(sampling, seed=seed)
        if self._sampled:
            prompt = self._studio.builder.extend(prompt, self._join(self._sampled))
        if self._guard:
            frames = min(frames, self._guard.max_frames - self._guard.sampled)
        speech = self._speech
        return TakeRequest(prompt, sampling, frames, speech.stream, self._heard(), speech.lane)

    async def _run(self, take: TakeRequest) -> TakeEnd | Verdict | None:
        """Runs a take until it ends, the guard objects, or (None) the reader falls behind."""
        started, frames_left = time.perf_counter(), take.max_frames
        async with aclosing(self._studio.backend.generate(take)) as events:
            async for event in events:
                if isinstance(event, TakeEnd):
                    self._outcome.engine_time_s += event.engine_time_s
                    self._cached_rows = event.cached_rows
                    return event
                # Read before the new frames go in: the reader has had no chance at those.
                behind = self._lead.full
                frames_left -= event.codes.shape[1]
                verdict = self._receive(event)
                if verdict or (behind and frames_left > 0 and self._held is None):
                    self._outcome.engine_time_s += time.perf_counter() - started
                    return verdict
        raise BackendError("the take broke off without a finish reason")

    def _receive(self, packet: AudioPacket) -> Verdict | None:
        frames, verdict = packet.codes.shape[1], None
        if not frames:
            return None
        self._sampled.append(packet.codes)
        if self._guard:
            frames, verdict = self._guard.listen(packet.samples, frames)
        if self._held:
            packet, self._held = _join_audio(self._held, packet), None
        if frames < packet.codes.shape[1]:
            packet, self._held = _cut_audio(packet, frames)
        if frames:
            self._sent.append(packet.codes)
            self._sent_frames += frames
            self._lead.put(packet)
        return verdict

    def _accept(self, end: TakeEnd | None) -> FinishReason | None:
        if end is None:
            return None
        verdict = self._guard.finish(end.finish_reason) if self._guard else None
        return self._settle(verdict, end.finish_reason) if verdict else end.finish_reason

    def _settle(self, verdict: Verdict, reason: FinishReason = "stop") -> FinishReason | None:
        """Acts on a verdict. Returns the chunk's finish reason, or None if it goes on."""
        assert self._guard
        self._guard.rewind(verdict)
        self._sampled, self._held = [self._join(self._sampled)[:, : self._guard.sampled]], None
        if verdict in (Verdict.LATE, Verdict.SILENT_TAIL):
            self._report(verdict, "trimmed")
            return None if verdict is Verdict.LATE else reason
        may_redraw = self._redraws < self._studio.settings.guard.max_redraws
        if verdict is not Verdict.BABBLE and may_redraw and self._sent_frames < self._cap:
            self._report(verdict, "redrawn")
            self._redraws += 1
            return None
        self._report(verdict, "ended")
        return "length" if verdict is Verdict.BABBLE else reason

    def _report(self, verdict: Verdict, action: Literal["redrawn", "ended", "trimmed"]) -> None:
        earlier = self._outcome.chunks
        frame = sum(chunk.frames for chunk in earlier) + self._sent_frames
        self._outcome.guard.append(GuardEvent(_KINDS[verdict], action, len(earlier), frame))

    def _heard(self) -> Codes | None:
        """The frames that go out before the next one sampled, if that one does."""
        earlier = self._scene.heard
        own = [*self._sent, self._held.codes] if self._held else self._sent
        if not own:
            return earlier
        heard = self._join(own if earlier is None else [earlier, *own])
        return np.ascontiguousarray(heard[:, -self._studio.decoder_reach :])

    def _join(self, parts: list[Codes]) -> Codes:
        return np.concatenate([self._studio.no_codes, *parts], axis=1)


def _join_audio(first: AudioPacket, second: AudioPacket) -> AudioPacket:
    return AudioPacket(
        np.concatenate([first.codes, second.codes], axis=1),
        np.concatenate([first.samples, second.samples]),
    )


def _cut_audio(packet: AudioPacket, frames: int) -> tuple[AudioPacket, AudioPacket]:
    cut = frames * len(packet.samples) // packet.codes.shape[1]
    return (
        AudioPacket(packet.codes[:, :frames], packet.samples[:cut]),
        AudioPacket(packet.codes[:, frames:], packet.samples[cut:]),
    )
