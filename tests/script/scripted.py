"""A stand-in for the pipeline whose takes follow a script, and helpers to perform with it."""

import asyncio
import zlib
from contextlib import aclosing
from dataclasses import dataclass

import numpy as np
import soundfile

from sglang_drama3.codec.config import CodecConfig
from sglang_drama3.script.performer import Performer
from sglang_drama3.script.settings import ScriptSettings
from sglang_drama3.script.speech import Clip, Speech
from sglang_drama3.takes import AudioPacket, TakeEnd

SAMPLES = 2048
SILENT_CODES = 200  # c0 below this is room tone: many codes, and never digital zero
HUM, QUIET = range(400, 424), range(424, 512)
# Of each mark in a pattern: its first codes, and its RMS, which is -55, -21, -36 and -50 dBFS.
_MARKS = {
    ".": (range(SILENT_CODES), 60),
    "#": (range(SILENT_CODES, 400), 3000),
    "~": (HUM, 520),
    "q": (QUIET, 100),
}
_MARK_OF = [mark for mark, (codes, _) in _MARKS.items() for _ in codes]
MEMORY = 40  # earlier frames that shape a frame's samples
_NOISE = np.random.default_rng(0).standard_normal(SAMPLES + 1009)


def decode(codes, lead_in=None):
    """A causal codec: any gap or slip in the frames before one changes its samples."""
    skip = 0 if lead_in is None else lead_in.shape[1]
    codes = codes if lead_in is None else np.concatenate([lead_in, codes], axis=1)
    sums = codes.sum(axis=0)
    frames = [np.empty(0, np.int16)]
    for at in range(skip, codes.shape[1]):
        offset = sums[max(0, at - MEMORY) : at + 1].sum() % 1009
        rms = _MARKS[_MARK_OF[codes[0, at]]][1]
        frames.append((_NOISE[offset : offset + SAMPLES] * rms).astype(np.int16))
    return np.concatenate(frames)


def pattern(codes):
    """A mark for each frame: `#` for speech, `q` for quiet speech, `~` for hum, `.` for silence."""
    return "".join(_MARK_OF[code] for code in codes[0])


class ScriptedBackend:
    """Like the engine, it samples from (seed, position) alone.

    `script(take)` gives the pattern of a whole chunk, from its first frame to end-of-speech, so a
    take that carries on after n frames starts at character n. A list gives one pattern a seed,
    in the order that seeds first appear; its last one repeats.
    """

    def __init__(self, builder, script, sizes=(2, 8, 16)):
        self._config, self._script, self._sizes = builder.config, script, sizes
        self._take_rows = builder.take_rows
        self.takes, self.seeds, self.decodes = [], [], []
        self.running = self.most_running = self.frames = self.encoded = 0

    async def generate(self, take):
        self.takes.append(take)
        assert 0 < take.max_frames <= self._take_rows - len(take.prompt.rows)
        seed, rows = take.sampling.seed, take.prompt.rows
        if seed not in self.seeds:
            self.seeds.append(seed)
        if callable(self._script):
            whole = self._script(take)
        else:
            whole = self._script[min(self.seeds.index(seed), len(self._script) - 1)]
        audio = (rows[:, 0] >= self._config.semantic_start) & (
            rows[:, 0] <= self._config.semantic_end
        )
        rest = whole[len(rows) - 1 - np.flatnonzero(~audio)[-1] :]
        marks = rest[: take.max_frames]
        codes = np.empty((10, len(marks)), np.int32)
        for at, mark in enumerate(marks):
            noise, choices = zlib.crc32(f"{seed}/{len(rows) + at}".encode()), _MARKS[mark][0]
            codes[0, at] = choices[noise % len(choices)]
            codes[1:, at] = [noise >> shift & 63 for shift in range(2, 20, 2)]
        samples = decode(codes, take.lead_in)
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            start = step = 0
            while start < len(marks):
                await self.step(take, start)
                end = min(len(marks), start + self._sizes[min(step, len(self._sizes) - 1)])
                self.frames += end - start
                yield AudioPacket(codes[:, start:end], samples[start * SAMPLES : end * SAMPLES])
                start, step = end, step + 1
            reason = "length" if len(marks) == take.max_frames else "stop"
            yield TakeEnd(reason, max(take.prompt.cache_points, default=0), 0.25)
        finally:
            self.running -= 1

    async def step(self, take, frames):
        """Comes before each packet. A test may override it to set the pace of each take."""
        await asyncio.sleep(0)

    async def decode(self, codes, lead_in=None, lane="bulk"):
        self.decodes.append((codes.shape[1], lane))
        await asyncio.sleep(0)
        return decode(codes, lead_in)

    async def encode(self, samples):
        self.encoded += 1
        await asyncio.sleep(0.001)
        rng = np.random.default_rng(zlib.crc32(samples.tobytes()))
        return rng.integers(64, size=(10, -(-len(samples) // SAMPLES)), dtype=np.int32)


@dataclass
class Result:
    samples: np.ndarray
    outcome: object
    backend: ScriptedBackend

    @property
    def pattern(self):
        return pattern(self.outcome.codes)

    @property
    def events(self):
        return [(event.kind, event.action) for event in self.outcome.guard]


def make_performer(builder, backend, **settings):
    codec = CodecConfig(semantic_codebook_size=512, residual_codebook_size=128)
    return Performer(backend, builder, codec, ScriptSettings(**settings))


async def collect(performance):
    async with aclosing(performance.audio()) as audio:
        return np.concatenate([np.empty(0, np.int16), *[samples async for samples in audio]])


async def settle():
    """Lets every task run until it waits for something."""
    for _ in range(300):
        await asyncio.sleep(0)


async def perform(builder, script, text, sizes=(2, 8, 16), settings=None, **fields):
    """Performs a request, and checks what must hold for every one."""
    given = isinstance(script, ScriptedBackend)
    backend = script if given else ScriptedBackend(builder, script, sizes)
    performer = make_performer(builder, backend, **(settings or {}))
    performance = await performer.prepare(Speech(text, **fields))
    samples, outcome = await collect(performance), performance.outcome
    assert backend.running == 0
    assert outcome.status == "completed"
    assert np.array_equal(samples, decode(outcome.codes))
    assert sum(chunk.frames for chunk in outcome.chunks) == outcome.completion_tokens
    return Result(samples, outcome, backend)


def clip(text, frames=20, seed=0, mark="#"):
    codes = np.random.default_rng(seed).integers(64, size=(10, frames), dtype=np.int32)
    codes[0] += _MARKS[mark][0].start
    return Clip(text, codes)


def write_clip(path, transcript, seed, seconds=0.5):
    """A clip of noise, with its transcript beside it."""
    samples = np.random.default_rng(seed).uniform(-0.3, 0.3, int(44100 * seconds))
    soundfile.write(path, samples, 44100)
    path.with_suffix(".txt").write_text(transcript)
    return path
