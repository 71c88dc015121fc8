"""Turns a speech request into one stream of audio and an outcome."""

import asyncio
import math
from array import array
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from sglang_drama3.codec.config import CodecConfig
from sglang_drama3.errors import BackendError, OverloadedError, RequestError
from sglang_drama3.prompt.builder import PromptBuilder, PromptTooLongError
from sglang_drama3.script.cast import check_line
from sglang_drama3.script.chunk import ChunkSpeaker, Studio
from sglang_drama3.script.lead import Lead
from sglang_drama3.script.length import expected_frames
from sglang_drama3.script.outcome import Outcome
from sglang_drama3.script.settings import ScriptSettings
from sglang_drama3.script.speech import Scene, Speech, first_and_latest
from sglang_drama3.script.splitter import byte_length, split_script
from sglang_drama3.takes import Backend, Codes, Prompt

# More text than this is checked in a thread, so that running streams do not wait for it.
_INLINE_CHARS = 2000
# Drama 3's decoder convolutions reach 10 frames back.
_CONVOLUTION_REACH = 16


class Performer:
    def __init__(
        self, backend: Backend, builder: PromptBuilder, codec: CodecConfig, settings: ScriptSettings
    ) -> None:
        no_codes = np.empty((builder.config.codebooks, 0), np.int32)
        self._studio = Studio(backend, builder, settings, _decoder_reach(codec), no_codes)
        self._code_limits = codec.semantic_codebook_size, codec.residual_codebook_size
        self._lead_frames = math.ceil(settings.max_lead_seconds * codec.frame_rate)

    def check_codes(self, rows: Sequence[Sequence[int]], field: str) -> Codes:
        """A caller's `vq_codes` as an array, if the codec could have made them."""
        books, (semantic, residual) = self._studio.builder.config.codebooks, self._code_limits
        with suppress(TypeError, OverflowError):
            if len(rows) == books and len(rows[0]) and len(set(map(len, rows))) == 1:
                # `array` refuses floats and strings, which numpy would convert.
                codes = np.array([array("i", row) for row in rows], np.int32)
                if codes.min() >= 0 and codes[0].max() < semantic and codes[1:].max() < residual:
                    return codes
        raise RequestError(
            field,
            f"must be {books} equally long, non-empty lists of integers: the first from 0 to"
            f" {semantic - 1}, the others from 0 to {residual - 1}",
        )

    async def prepare(self, speech: Speech, scene: Scene | None = None) -> "Performance":
        """Checks the whole request, every chunk included. Nothing is generated yet."""
        limit = self._studio.settings.max_input_chars
        if len(speech.text) > limit:
            raise RequestError("input", f"has {len(speech.text)} characters; the limit is {limit}")
        clips = speech.references + speech.previous_takes
        if len(speech.text) + sum(len(clip.text) for clip in clips) > _INLINE_CHARS:
            texts, opening = await asyncio.to_thread(self._plan, speech)
        else:
            texts, opening = self._plan(speech)
        lead = Lead(self._lead_frames)
        return Performance(self._studio, speech, texts, opening, scene or Scene(), lead)

    def _plan(self, speech: Speech) -> tuple[list[str], Prompt]:
        """The chunks, and the first one's prompt."""
        builder, settings = self._studio.builder, self._studio.settings
        references, takes = speech.references, speech.previous_takes
        check_line(speech.text, "input")
        for name, clips in (("references", references), ("previous_takes", takes)):
            for index, clip in enumerate(clips):
                check_line(clip.text, f"{name}[{index}].text")
        texts = [speech.text]
        if speech.split_text:
            texts = (
                split_script(speech.text, settings.chunk_bytes, settings.chunk_speakers) or texts
            )
        opening = builder.build(texts[0], references, takes)
        for text in texts[1:]:
            # A token is a byte or more, and normalisation at most triples the bytes.
            if len(opening.rows) + 3 * byte_length(text) > builder.max_rows:
                builder.build(text, references, takes)
        return texts, opening


class Performance:
    """A checked request. `outcome` is final by the time `audio()` ends, however it ends."""

    def __init__(
        self,
        studio: Studio,
        speech: Speech,
        texts: list[str],
        opening: Prompt,
        scene: Scene,
        lead: Lead,
    ) -> None:
        self._studio, self._speech, self._texts = studio, speech, texts
        self._opening, self._scene, self._lead = opening, scene, lead
        self.outcome = Outcome(speech.sampling.seed, studio.no_codes)

    async def audio(self) -> AsyncGenerator[NDArray[np.int16], None]:
        """Yields whole frames of samples, once. Closing the generator aborts the take."""
        # A task of its own sees the takes' audio arrive even while the reader is not reading.
        speaking = asyncio.create_task(self._speak())
        outcome, read = self.outcome, [self._studio.no_codes]
        try:
            while chunk := await self._lead.get():
                read.append(chunk.codes)
                yield chunk.samples
            await speaking
            outcome.status = "completed"
        except Exception as error:
            known = isinstance(error, BackendError | OverloadedError | RequestError)
            outcome.status, outcome.error = "failed", str(error) if known else "internal error"
            raise
        finally:
            outcome.codes = np.concatenate(read, axis=1)
            if outcome.status == "running":
                outcome.status = "cancelled"
                speaking.cancel()
                speaking.add_done_callback(_ignore_result)
                await asyncio.wait([speaking])

    async def _speak(self) -> None:
        scene, outcome = self._scene, self.outcome
        try:
            for index, text in enumerate(self._texts):
                prompts = self._prompts(text) if index or scene.takes else iter([self._opening])
                speaker = ChunkSpeaker(self._studio, self._speech, text, scene, self._lead, outcome)
                if take := await speaker.speak(next(prompts), prompts):
                    scene.takes = first_and_latest(scene.takes, take)
                    outcome.takes = first_and_latest(outcome.takes, take)
        finally:
            self._lead.close()

    def _prompts(self, text: str) -> Iterator[Prompt]:
        """Each hears the caller's takes, and less of the scene than the one before.

        The first hears as much as fits beside the frames that the text should take.
        """
        builder, references = self._studio.builder, self._speech.references
        given, spoken = self._speech.previous_takes, self._scene.takes
        frames = min(self._studio.frame_cap(self._speech), expected_frames(text))
        for count in range(len(spoken), 0, -1):
            with suppress(PromptTooLongError):
                prompt = builder.build(text, references, given + spoken[:count], len(given) + 1)
                if len(prompt.rows) + frames <= builder.take_rows:
                    yield prompt
        yield builder.build(text, references, given)


def _decoder_reach(codec: CodecConfig) -> int:
    transformer = codec.quantizer_transformer
    return transformer.n_layer * (transformer.window - 1) + _CONVOLUTION_REACH


def _ignore_result(task: asyncio.Task[None]) -> None:
    """Keeps asyncio from logging a failure that came after the reader had left."""
    if not task.cancelled():
        task.exception()
