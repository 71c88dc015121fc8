"""Speaks a new span between frames that are kept."""

from dataclasses import replace

from sglang_drama3.script.cast import check_line
from sglang_drama3.script.chunk import ChunkSpeaker
from sglang_drama3.script.rendering import Rendering
from sglang_drama3.script.speech import Clip, Scene, Speech
from sglang_drama3.script.studio import Studio
from sglang_drama3.takes import Codes

MAX_SPAN_FRAMES = 1024


class Infill(Rendering):
    """The whole take, decoded again. Its outcome has one chunk, and the new frames in `span`."""

    def __init__(self, studio: Studio, speech: Speech, before: Codes, after: Codes) -> None:
        """`speech.text` is the whole revised text. Checks it, and blocks."""
        super().__init__(studio, speech.sampling.seed, speech.lane)
        check_line(speech.text, "transcript")
        self._prompt = studio.builder.build_infill(speech.text, before, after)
        self._before, self._after = before, after
        self._speech = replace(
            speech,
            max_new_tokens=min(studio.frame_cap(speech, speech.text), MAX_SPAN_FRAMES),
            references=(Clip(speech.text, studio.join(before, after)),),  # for the guard's level
        )

    async def _render(self) -> None:
        studio, outcome, text = self._studio, self.outcome, self._speech.text
        scene = Scene(heard=studio.recalled(None, self._before))
        outcome.chunk_frames = start = self._before.shape[1]
        speaker = ChunkSpeaker(studio, self._speech, text, scene, self._lead, outcome)
        try:
            await self.replay(self._before, None)
            await speaker.speak(self._prompt)
        finally:
            end = outcome.chunk_frames
            reason = outcome.chunks.pop().finish_reason if outcome.chunks else None
            outcome.span, outcome.chunk_frames = (start, end), 0
            outcome.add_chunk(text, end + self._after.shape[1], reason)
        await self.replay(self._after, scene.heard)

    def _complete(self) -> None:
        self.outcome.takes = (Clip(self._speech.text, self.outcome.codes),)
