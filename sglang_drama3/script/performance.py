"""A text's chunks, spoken one after the other."""

from sglang_drama3.prompt.text import speakers_of
from sglang_drama3.script.chunk import Chunk
from sglang_drama3.script.lead import Lead
from sglang_drama3.script.level import VoiceLevel
from sglang_drama3.script.plan import chunk_prompts
from sglang_drama3.script.rendering import Rendering
from sglang_drama3.script.speech import Clip, Scene, Speech, first_and_latest
from sglang_drama3.script.studio import Studio
from sglang_drama3.takes import Prompt


class Performance(Rendering):
    """Each chunk hears the scene's first and latest takes; with `split_turns`, its speaker's."""

    ignored: tuple[str, ...] = ()  # fields that the prompts have no room for

    def __init__(
        self,
        studio: Studio,
        speech: Speech,
        texts: list[str],
        opening: Prompt,
        scene: Scene,
        lead: Lead | None = None,
    ) -> None:
        """`opening` is the first chunk's prompt if it hears nothing of the scene."""
        super().__init__(studio, speech.sampling.seed, speech.lane, lead)
        self._speech, self._texts, self._opening, self._scene = speech, texts, opening, scene
        self._level = VoiceLevel(studio, speech)
        self.slots = min(speech.parallel_chunks, len(texts))

    async def _render(self) -> None:
        scene = self._scene
        for index, text in enumerate(self._texts):
            history = scene.takes
            if self._speech.split_turns:
                history = scene.turns.get(min(speakers_of(text)), ())
            await self._speak(self._chunk(index, scene.chunks, history))

    def _chunk(self, index: int, number: int, history: tuple[Clip, ...]) -> Chunk:
        """The chunk at `index`, which is the scene's chunk `number`."""
        studio, speech, text = self._studio, self._speech, self._texts[index]
        prompts = iter([self._opening])
        if index or history:
            prompts = chunk_prompts(studio, speech, text, history)
        return Chunk(studio, speech, text, number, prompts, self._level)

    async def _speak(self, chunk: Chunk) -> None:
        """Sends what is left of a chunk as it is made, and records the chunk however it ends."""
        try:
            await chunk.speak(self._lead, self._scene.heard)
        finally:
            self._record(chunk)

    def _record(self, chunk: Chunk) -> None:
        if take := chunk.record(self._scene, self.outcome):
            self._scene.remember(take)
            self.outcome.takes = first_and_latest(self.outcome.takes, take)
