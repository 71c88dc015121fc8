"""Sends a take through every stage, so that no caller pays for a first use."""

import numpy as np

from sglang_drama3.model.config import ModelConfig
from sglang_drama3.takes import Backend, Prompt, Sampling, TakeRequest

_ROWS = 8
_FRAMES = 4


async def warm_up(backend: Backend, config: ModelConfig) -> None:
    """It has no cache point, so it leaves nothing behind but its counts."""
    rows = np.zeros((_ROWS, 1 + config.codebooks), np.int32)
    lead_in = np.zeros((config.codebooks, _FRAMES), np.int32)
    async for _ in backend.generate(TakeRequest(Prompt(rows), Sampling(), _FRAMES, True, lead_in)):
        pass
