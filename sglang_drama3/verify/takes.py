"""Samples takes on an engine, and keeps a codec busy beside it, with no scheduler."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from sglang_drama3.codec.decoder import StreamDecoder
from sglang_drama3.engine.core import Engine
from sglang_drama3.engine.pending import PendingStep
from sglang_drama3.engine.plan import Prefill, StepPlan
from sglang_drama3.takes import Codes, Rows, Sampling


def sample_takes(engine: Engine, prompts: list[Rows], seeds: Sequence[int], frames: int) -> Rows:
    """[prompts, frames, 11], decoded together with a step of lookahead, past any end-of-speech."""
    lengths = np.array([len(rows) for rows in prompts], np.int32)
    slots = np.arange(1, len(prompts) + 1, dtype=np.int32)
    context = int(lengths.max()) + frames
    pages = np.arange(1, len(prompts) * context + 1, dtype=np.int32).reshape(-1, context)
    firsts = []
    for i, (rows, seed) in enumerate(zip(prompts, seeds, strict=True)):
        prefill = Prefill(i + 1, rows, 0, len(rows), pages[i, : len(rows)], Sampling(seed))
        firsts.append(engine.launch(StepPlan(prefills=(prefill,))).rows())
    sampled = [np.concatenate(firsts)]
    pending: deque[PendingStep] = deque()
    for frame in range(1, frames):
        positions = lengths + (frame - 1)
        pending.append(engine.launch(StepPlan(slots, positions, pages[slots - 1, positions])))
        if len(pending) > 1:
            sampled.append(pending.popleft().rows())
    return np.stack(sampled + [step.rows() for step in pending], 1)


def decode(decoder: StreamDecoder, codes: Codes) -> NDArray[np.int16]:
    stream = decoder.open()
    (samples,) = decoder.launch([(stream, codes)]).samples()
    decoder.close(stream)
    return samples


@contextmanager
def decoding(decoder: StreamDecoder, codes: Codes) -> Iterator[list[bool]]:
    """Decodes `codes` again and again on another thread.

    The list says of each time whether the samples were those of an idle device.
    """
    idle, stop = decode(decoder, codes), threading.Event()
    same: list[bool] = []

    def repeat() -> None:
        while not (same and stop.is_set()):
            same.append(np.array_equal(decode(decoder, codes), idle))

    with ThreadPoolExecutor(1) as pool:
        background = pool.submit(repeat)
        try:
            yield same
        finally:
            stop.set()
        background.result()
