"""Turns a speech request into one stream of audio and an outcome."""

import asyncio
from array import array
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from sglang_drama3.codec.config import CodecConfig
from sglang_drama3.errors import RequestError
from sglang_drama3.prompt.builder import PromptBuilder, PromptTooLongError
from sglang_drama3.script.parallel import SideBySide
from sglang_drama3.script.performance import Performance
from sglang_drama3.script.plan import check_and_split
from sglang_drama3.script.settings import ScriptSettings
from sglang_drama3.script.speech import Scene, Speech
from sglang_drama3.script.studio import Studio
from sglang_drama3.takes import Backend, Codes

__all__ = ["Performance", "Performer"]

# More text than this is checked in a thread, so that running streams do not wait for it.
_INLINE_CHARS = 2000


class Performer:
    def __init__(
        self, backend: Backend, builder: PromptBuilder, codec: CodecConfig, settings: ScriptSettings
    ) -> None:
        self.studio = Studio.of(backend, builder, codec, settings)
        self._code_limits = codec.semantic_codebook_size, codec.residual_codebook_size

    def check_codes(self, rows: Sequence[Sequence[int]], field: str) -> Codes:
        """A caller's `vq_codes` as an array, if the codec could have made them."""
        books, (semantic, residual) = self.studio.builder.config.codebooks, self._code_limits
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

    async def prepare(self, speech: Speech, scene: Scene | None = None) -> Performance:
        """Checks the whole request, every chunk included. Nothing is generated yet."""
        limit = self.studio.settings.max_input_chars
        if len(speech.text) > limit:
            raise RequestError("input", f"has {len(speech.text)} characters; the limit is {limit}")
        chars = len(speech.text) + len(speech.instructions or "")
        chars += sum(len(clip.text) for clip in speech.references + speech.previous_takes)
        try:
            if chars > _INLINE_CHARS:
                texts, opening = await asyncio.to_thread(check_and_split, self.studio, speech)
            else:
                texts, opening = check_and_split(self.studio, speech)
        except PromptTooLongError:
            if not speech.instructions:
                raise
            # Release 0.1 ignored instructions, so they must not be why a request is refused.
            performance = await self.prepare(replace(speech, instructions=None), scene)
            performance.ignored = ("instructions",)
            return performance
        kind = SideBySide if min(speech.parallel_chunks, len(texts)) > 1 else Performance
        return kind(self.studio, speech, texts, opening, scene or Scene())
