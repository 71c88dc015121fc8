"""What all requests share, and the decoding of frames that already exist."""

import asyncio
import math
from collections import defaultdict, deque
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from sglang_drama3.codec.config import CodecConfig
from sglang_drama3.prompt.builder import PromptBuilder
from sglang_drama3.script.length import hinted_frames
from sglang_drama3.script.settings import ScriptSettings
from sglang_drama3.script.speech import Speech
from sglang_drama3.takes import AudioPacket, Backend, Codes, Lane

# Drama 3's decoder convolutions reach 10 frames back.
_CONVOLUTION_REACH = 16
# Each holds a vocoder stream, and the vocoder has at least four more than the takes can use.
_DECODES_A_LANE = 2
# Each block pays for its own lead-in, and is held in memory whole.
_BLOCK_FRAMES = 640
_PACKET_FRAMES = 64
# A take need not end on the very frame that its hint names.
_HINT_MARGIN = 1.25


@dataclass(frozen=True, slots=True)
class Studio:
    backend: Backend
    builder: PromptBuilder
    settings: ScriptSettings
    decoder_reach: int  # earlier frames that can change a frame's samples
    no_codes: Codes  # [codebooks, 0]
    frame_rate: float = CodecConfig().frame_rate
    _decodes: dict[Lane, asyncio.Semaphore] = field(
        init=False, default_factory=lambda: defaultdict(partial(asyncio.Semaphore, _DECODES_A_LANE))
    )

    @classmethod
    def of(
        cls, backend: Backend, builder: PromptBuilder, codec: CodecConfig, settings: ScriptSettings
    ) -> "Studio":
        transformer = codec.quantizer_transformer
        reach = transformer.n_layer * (transformer.window - 1) + _CONVOLUTION_REACH
        no_codes = np.empty((builder.config.codebooks, 0), np.int32)
        return cls(backend, builder, settings, reach, no_codes, codec.frame_rate)

    def frame_cap(self, speech: Speech, text: str = "") -> int:
        """The request's own cap, or else the server's, raised to leave room for a chunk's hint."""
        hinted = math.ceil(_HINT_MARGIN * hinted_frames(text))
        return speech.max_new_tokens or max(self.settings.max_new_tokens, hinted)

    def join(self, *parts: Codes) -> Codes:
        return np.concatenate([self.no_codes, *parts], axis=1)

    def recalled(self, earlier: Codes | None, *later: Codes) -> Codes | None:
        """The last of these frames: all that can change the samples of the next one."""
        if not any(codes.size for codes in later):
            return earlier
        heard = self.join(*later) if earlier is None else self.join(earlier, *later)
        return np.ascontiguousarray(heard[:, -self.decoder_reach :])

    async def decode(self, codes: Codes, lead_in: Codes | None, lane: Lane) -> AudioPacket:
        async with self._decodes[lane]:
            return AudioPacket(codes, await self.backend.decode(codes, lead_in, lane))

    async def packets(
        self, codes: Codes, lead_in: Codes | None, lane: Lane
    ) -> AsyncGenerator[AudioPacket, None]:
        """Any number of frames, decoded at most two blocks ahead of the reader."""
        blocks: deque[asyncio.Task[AudioPacket]] = deque()
        try:
            for start in range(0, codes.shape[1], _BLOCK_FRAMES):
                block = codes[:, start : start + _BLOCK_FRAMES]
                blocks.append(asyncio.create_task(self.decode(block, lead_in, lane)))
                lead_in = self.recalled(lead_in, block)
                last = start + _BLOCK_FRAMES >= codes.shape[1]
                while len(blocks) > (0 if last else 1):
                    rest = await blocks.popleft()
                    while rest.codes.size:
                        packet, rest = cut_packet(rest, _PACKET_FRAMES)
                        yield packet
        finally:
            for task in blocks:
                abandon(task)


def join_packets(first: AudioPacket, second: AudioPacket) -> AudioPacket:
    return AudioPacket(
        np.concatenate([first.codes, second.codes], axis=1),
        np.concatenate([first.samples, second.samples]),
    )


def cut_packet(packet: AudioPacket, frames: int) -> tuple[AudioPacket, AudioPacket]:
    cut = frames * len(packet.samples) // packet.codes.shape[1]
    return (
        AudioPacket(packet.codes[:, :frames], packet.samples[:cut]),
        AudioPacket(packet.codes[:, frames:], packet.samples[cut:]),
    )


def abandon(task: "asyncio.Task[object]") -> None:
    """Cancels a task, and keeps asyncio from logging a failure that nobody waits for."""
    task.cancel()
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
