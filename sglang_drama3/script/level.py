"""How loud a request's voice is. Speech follows the level of its reference."""

import asyncio

import numpy as np

from sglang_drama3.script.speech import Speech
from sglang_drama3.script.studio import Studio

_MEASURED_FRAMES = 256
_SPEECH_PERCENTILE = 90  # of a clip's frames, so that its pauses do not count


class VoiceLevel:
    """Measured only when a take seems silent, since it costs a decode of each clip."""

    def __init__(self, studio: Studio, speech: Speech) -> None:
        self._studio, self._lane = studio, speech.lane
        decodes = hasattr(studio.backend, "decode")  # a backend written for 0.1 does not
        self._clips = speech.references + speech.previous_takes if decodes else ()
        self._powers: list[float] = []
        self._measuring = asyncio.Lock()

    async def power(self) -> float | None:
        """The mean square of the quietest clip's speech, or None without clips."""
        async with self._measuring:
            for clip in self._clips[len(self._powers) :]:
                codes = clip.codes[:, :_MEASURED_FRAMES]
                packet = await self._studio.decode(codes, None, self._lane)
                signal = packet.samples.reshape(codes.shape[1], -1).astype(np.float32)
                powers = np.vecdot(signal, signal) / signal.shape[1]
                self._powers.append(float(np.percentile(powers, _SPEECH_PERCENTILE)))
        return min(self._powers, default=None)
