"""The requests of the serving benchmark: shaped like Seed-TTS-Eval EN, or read from it."""

import base64
import io
import math
import random
import re
import shlex
import wave
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import accumulate, cycle, islice, repeat, takewhile
from pathlib import Path
from typing import Any

import numpy as np

FRAME_SECONDS = 2048 / 44100
Body = dict[str, Any]

# Seed-TTS-Eval EN: about 100 reference frames, 170 prompt rows and 94 output frames a request.
_REFERENCE_FRAMES, _TRANSCRIPT_WORDS, _TEXT_WORDS = (66, 137), (16, 30), (11, 23)
_MEDIAN_FRAMES, _FRAMES_SIGMA = 88, 0.33
_SAME_VOICE_AGAIN = 422 / 1088
# What the published measurements send.
_COMMON = {"stream": True, "response_format": "pcm", "temperature": 1.0, "top_p": 0.9, "top_k": 30}
_META_FRAME_CAP = 500
_VOCABULARY = 200_000  # words that the full-size synthetic tokenizer takes as one token each
_FEWEST_REQUESTS = 12
_LONGEST_CLIP = 1000  # frames; a long prompt is several clips
_CLIP_RATE = 24_000
_CALL_VOICES, _CALLS_BESIDE_BULK = 4, 5  # the second is calls a second
_BULK_FRAMES = 200, 400
# Two such sentences fill a chunk of the default size, and take about this long to say.
_SENTENCE_WORDS, _CHUNK_FRAMES = (17, 18), 380
_MOST_SLOTS = 256  # what our server has by default

_LINES = ("rounds", "requests", "voices", "reference_seconds")
# Each kind of load, and the options that it takes.
KINDS = {
    "streams": (*_LINES, "long_takes", "long_prompts", "long_rows", "meta"),
    "clips": _LINES,
    "whole": _LINES,
    "calls": ("seconds", "voices", "reference_seconds"),
    "beside": ("seconds", "voices", "reference_seconds"),
    "book": ("chunks", "parallel_chunks", "reference_seconds"),
}


@dataclass(frozen=True, slots=True)
class Load:
    """One measurement: `streams` clients, each sending its next request when the last one ends.

    For `calls`, `streams` is the requests a second. For `beside` it counts the bulk clients.
    """

    streams: int
    rounds: int = 6  # requests a stream, and at least 12 in all
    voices: int = 0  # a fixed cast, cached by the warm-up; 0 changes voice as Seed-TTS-Eval does
    reference_seconds: int = 0  # 0: 3 to 6 s
    long_takes: int = 0  # further clients, whose takes have `long_rows` frames
    long_prompts: int = 0  # further clients, whose prompts have about `long_rows` rows
    long_rows: int = 2000
    meta: str = ""  # a meta.lst, whose lines replace the generated requests
    requests: int = 0  # overrides `rounds`, or takes the first lines of `meta`
    kind: str = "streams"
    seconds: int = 20  # for which calls arrive
    chunks: int = 30  # of a book
    parallel_chunks: int = 1

    @classmethod
    def parse(cls, text: str) -> list["Load"]:
        """Reads `streams=1,8 voices=4`: a load for each number of streams."""
        values: dict[str, Any] = dict(word.partition("=")[::2] for word in shlex.split(text))
        kind = next((key for key in values if key in KINDS), None)
        if kind is None:
            raise ValueError(f"a load is {'=, '.join(KINDS)}= with N[,N...], and its options")
        levels = values.pop(kind)
        if strays := values.keys() - set(KINDS[kind]):
            raise ValueError(f"{kind}= takes {', '.join(KINDS[kind])}, not {min(strays)}")
        for key in values.keys() - {"meta"}:
            if not values[key].isdecimal():
                raise ValueError(f"{key} must be a whole number, not {values[key]!r}")
            values[key] = int(values[key])
            if not values[key] and key in ("seconds", "chunks", "parallel_chunks"):
                raise ValueError(f"{key} must be at least 1")
        if not re.fullmatch(r"[1-9]\d*(,[1-9]\d*)*", levels):
            raise ValueError(f"{kind} must be whole numbers from 1, such as 1,8,64")
        if "meta" in values:
            read_meta(Path(values["meta"]))  # now, rather than once a server is up
        return [cls(int(level), kind=kind, **values) for level in levels.split(",")]

    @property
    def calls_per_s(self) -> int:
        """0 for a closed loop."""
        return {"calls": self.streams, "beside": _CALLS_BESIDE_BULK}.get(self.kind, 0)

    @property
    def clients(self) -> int:
        """How many requests a server should be ready to run at once."""
        if self.calls_per_s:
            calls = math.ceil(self.calls_per_s * _MEDIAN_FRAMES * FRAME_SECONDS)
            return min(_MOST_SLOTS, calls + self.bulk_clients)
        return self.streams + self.long_takes + self.long_prompts

    @property
    def bulk_clients(self) -> int:
        return self.streams if self.kind == "beside" else 0

    @property
    def variant(self) -> str:
        """What sets this load apart from the default one, its streams aside."""
        changed = [
            field.name for field in fields(self)[1:] if getattr(self, field.name) != field.default
        ]
        words = {name: f"{name}={Path(str(getattr(self, name))).name}" for name in changed}
        return " ".join([self.kind] * bool(words.pop("kind", None)) + list(words.values()))


@dataclass(frozen=True, slots=True)
class MetaLine:
    transcript: str
    clip: Path
    text: str


def read_meta(path: Path) -> list[MetaLine]:
    """Reads `id|transcript|clip|text` lines. Like upstream's client, skips shorter lines."""
    rows = [line.strip().split("|") for line in path.read_text("utf-8-sig").splitlines()]
    lines = [MetaLine(row[1], path.parent / row[2], row[3]) for row in rows if len(row) >= 4]
    if not lines:
        raise ValueError(f"{path} has no line of the form id|transcript|clip|text")
    return lines


def meta_request(line: MetaLine, codes: list[list[int]]) -> Body:
    reference = {"text": line.transcript, "vq_codes": codes}
    return _request(line.text, [reference], _META_FRAME_CAP)


def _request(text: str, references: list[Body], frames: int) -> Body:
    return {"input": text, "references": references, "max_new_tokens": frames} | _COMMON


class Workload:
    """Seeded random requests. Synthetic weights never stop, so each request sets its length."""

    def __init__(self, load: Load, codebook_sizes: Sequence[int], seed: int) -> None:
        self._load, self._sizes = load, codebook_sizes
        # Each load has voices of its own, so none finds them cached by an earlier one.
        self._random = random.Random(f"{seed}/{load.streams} {load.variant}".strip())
        voices = load.voices or (_CALL_VOICES if load.calls_per_s else 0)
        self._cast = [self._voice() for _ in range(voices)]
        self.send_times: list[float] = []  # of `measured`, in seconds; none in a closed loop
        if load.calls_per_s:
            times = accumulate(map(self._random.expovariate, repeat(load.calls_per_s)))
            self.send_times = [0.0, *takewhile(lambda at: at < load.seconds, times)]
            self.measured = self._short(len(self.send_times))
            self.warm_up = self._short(voices)
        elif load.kind == "book":
            self.measured = [self._book() for _ in range(load.streams)]
            self.warm_up = self._short(load.streams)
        else:
            self.measured = self._short(
                load.requests or max(_FEWEST_REQUESTS, load.rounds * load.streams)
            )
            self.warm_up = self._short(max(load.streams, voices))

    def bulk(self) -> Iterator[Body]:
        """Whole files of some 14 s each, in one voice."""
        voice = self._voice()
        while True:
            frames = self._random.randint(*_BULK_FRAMES)
            yield _request(self._words(_TEXT_WORDS), [voice], frames) | {"stream": False}

    def long_takes(self) -> Iterator[Body]:
        while True:
            yield _request(self._words(_TEXT_WORDS), [self._voice()], self._load.long_rows)

    def long_prompts(self) -> Iterator[Body]:
        clips = max(1, math.ceil(self._load.long_rows / _LONGEST_CLIP))
        frames = max(1, self._load.long_rows // clips - 50)  # the rest is text
        while True:
            yield self._line([self._voice(frames) for _ in range(clips)])

    def _short(self, count: int) -> list[Body]:
        if self._cast:
            return [self._line([voice]) for voice in islice(cycle(self._cast), count)]
        requests, voice = [], self._voice()
        for _ in range(count):
            if self._random.random() > _SAME_VOICE_AGAIN:
                voice = self._voice()
            requests.append(self._line([voice]))
        return requests

    def _line(self, references: list[Body]) -> Body:
        frames = round(self._random.lognormvariate(math.log(_MEDIAN_FRAMES), _FRAMES_SIGMA))
        body = _request(self._words(_TEXT_WORDS), references, frames)
        if "ref_audio" in references[0]:
            del body["references"]
            body |= references[0]
        return body | {"stream": self._load.kind != "whole"}

    def _book(self) -> Body:
        load = self._load
        text = " ".join(f"So {self._words(_SENTENCE_WORDS)}." for _ in range(2 * load.chunks))
        body = _request(text, [self._voice()], _CHUNK_FRAMES)
        return body | {"stream": False, "parallel_chunks": load.parallel_chunks}

    def _words(self, bounds: tuple[int, int]) -> str:
        count = self._random.randint(*bounds)
        return " ".join(f"w{self._random.randrange(1, _VOCABULARY)}" for _ in range(count))

    def _voice(self, frames: int = 0) -> Body:
        fixed = frames or round(self._load.reference_seconds / FRAME_SECONDS)
        count = fixed or self._random.randint(*_REFERENCE_FRAMES)
        if self._load.kind in ("clips", "whole"):
            return {"ref_audio": self._clip(count), "ref_text": self._words(_TRANSCRIPT_WORDS)}
        codes = [[self._random.randrange(size) for _ in range(count)] for size in self._sizes]
        return {"text": self._words(_TRANSCRIPT_WORDS), "vq_codes": codes}

    def _clip(self, frames: int) -> str:
        """A WAV file as a data URI. Noise costs the encoder what speech does."""
        noise = np.random.default_rng(self._random.getrandbits(64))
        samples = noise.integers(-6000, 6000, round(frames * FRAME_SECONDS * _CLIP_RATE), np.int16)
        file = io.BytesIO()
        with wave.open(file, "wb") as writer:
            writer.setnchannels(1)
            writer.setsampwidth(samples.itemsize)
            writer.setframerate(_CLIP_RATE)
            writer.writeframes(samples.tobytes())
        return f"data:audio/wav;base64,{base64.b64encode(file.getvalue()).decode()}"
