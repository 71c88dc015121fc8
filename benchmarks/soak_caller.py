"""One caller of the soak, and the cast by which it can tell that it got the wrong voice."""

import asyncio
import base64
import contextlib
import io
import json
import random
import wave
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import numpy as np
from yarl import URL

SPEECH = "/v1/audio/speech"
VOICES = "/v1/audio/voices"
TRANSCRIPT = "A few words."
AUDITION: dict[str, Any] = {"input": "Who is speaking?", "temperature": 0, "max_new_tokens": 4}
AUDITION |= {"silence_guard": False, "repetition_aware": False}
_CAST_SIZE, _CANDIDATES = 6, 24
_MARGIN = 0.4
_WORDS = ("the", "light", "was", "going", "and", "nobody", "had", "come", "back", "home")


@dataclass(slots=True)
class Cast:
    """Voices of one length and transcript, with what each makes of `AUDITION` on an idle server."""

    clips: list[bytes] = field(default_factory=list)
    codes: list[list[list[int]]] = field(default_factory=list)
    takes: list[list[list[int]]] = field(default_factory=list)
    verdicts: Counter[str] = field(default_factory=Counter)

    async def gather(self, caller: "Caller") -> None:
        """Keeps only voices that the model tells apart, which random weights often do not."""
        for _ in range(_CANDIDATES):
            clip = caller.clip(caller.rng.randint(500, 25_000), caller.rng.uniform(80, 4000))
            encoded = await caller.call("POST", "/v1/audio/encode", json={"audio": b64(clip)})
            codes = encoded["vq_codes"]
            _, outcome = await caller.speak(**AUDITION, ref_audio_codes=codes, ref_text=TRANSCRIPT)
            if all(_likeness(outcome["vq_codes"], take) < 1 - _MARGIN for take in self.takes):
                self.clips.append(clip)
                self.codes.append(codes)
                self.takes.append(outcome["vq_codes"])
            if len(self.takes) == _CAST_SIZE:
                break

    def check(self, voice: int, outcome: dict[str, Any]) -> None:
        """On a GPU, rounding depends on the batch. So a take may be like none of the cast's."""
        likeness = [_likeness(outcome["vq_codes"], take) for take in self.takes]
        own = likeness.pop(voice)
        lead = own - max(likeness, default=own)
        assert lead > -_MARGIN, f"voice {voice} sounds like another of the cast"
        self.verdicts["right" if lead > _MARGIN else "unclear"] += 1


@dataclass(frozen=True, slots=True)
class Caller:
    session: aiohttp.ClientSession
    url: str
    rng: random.Random
    cast: Cast = field(default_factory=Cast)
    ffmpeg: bool = True  # whether the server has PyAV

    def format(self) -> str:
        compressed = ("mp3", "opus", "flac", "aac") if self.ffmpeg else ()
        return self.rng.choice(("pcm", "wav", "ulaw", "alaw", *compressed))

    def member(self) -> int:
        return self.rng.randrange(len(self.cast.clips))

    def text(self, sentences: int = 1) -> str:
        lines = (self.rng.choices(_WORDS, k=self.rng.randint(4, 9)) for _ in range(sentences))
        return " ".join(f"{' '.join(words).capitalize()}." for words in lines)

    def body(self, **fields: Any) -> dict[str, Any]:
        seed, frames = self.rng.getrandbits(32), self.rng.randint(4, 16)
        return {"input": self.text(), "seed": seed, "max_new_tokens": frames} | fields

    def endless_body(self, **fields: Any) -> dict[str, Any]:
        return self.body(input=self.text(200), max_new_tokens=None, **fields)

    def clip(self, level: int = 8000, pitch: float = 0) -> bytes:
        """A WAV file of noise that no other request has."""
        rate, buffer = self.rng.choice((16_000, 44_100, 48_000)), io.BytesIO()
        noise = np.random.default_rng(self.rng.getrandbits(32)).uniform(-1, 1, rate // 2)
        if pitch:
            noise = 0.1 * noise + np.sin(2 * np.pi * pitch / rate * np.arange(len(noise)))
        with wave.open(buffer, "wb") as file:
            file.setparams((1, 2, rate, 0, "NONE", ""))
            file.writeframes((level * noise).astype("<i2").tobytes())
        return buffer.getvalue()

    def reference(self) -> dict[str, Any]:
        """One of a few voices, so that the prefix cache both hits and evicts."""
        codes = np.random.default_rng(int(self.rng.paretovariate(0.5))).integers(64, size=(10, 40))
        return {"text": TRANSCRIPT, "vq_codes": codes.tolist()}

    async def call(self, method: str, path: str, status: int = 200, **options: Any) -> Any:
        async with self.session.request(method, self.url + path, **options) as reply:
            assert reply.status == status, f"{reply.status}: {(await reply.read())[:200]!r}"
            return await reply.json()

    async def speak(self, **fields: Any) -> tuple[bytes, dict[str, Any]]:
        """The audio and the outcome of a request that must succeed."""
        return await self.listen(SPEECH, json=self.body(**fields))

    async def listen(self, path: str, **options: Any) -> tuple[bytes, dict[str, Any]]:
        async with self.session.post(self.url + path, **options) as reply:
            audio = await reply.read()
            assert reply.status == 200, f"{reply.status}: {audio[:200]!r}"
        outcome = await self.call("GET", f"{SPEECH}/{reply.headers['X-SGLang-Omni-Speech-Id']}")
        assert outcome["status"] == "completed" and audio
        return audio, outcome

    async def refused(self, field: str, path: str = SPEECH, **options: Any) -> None:
        error = (await self.call("POST", path, 400, **options))["error"]
        assert error["param"] == field, error

    @contextlib.asynccontextmanager
    async def by_hand(
        self, body: bytes, length: int, path: str = SPEECH
    ) -> AsyncIterator[asyncio.StreamReader]:
        """A connection that has sent a request, and is dropped at the end of the block."""
        address = URL(self.url)
        reader, writer = await asyncio.open_connection(address.host, address.port)
        try:
            head = f"POST {path} HTTP/1.1\r\nHost: soak\r\nContent-Length: {length}\r\n\r\n"
            writer.write(head.encode() + body)
            await writer.drain()
            yield reader
        finally:
            writer.transport.abort()

    def post_by_hand(
        self, body: dict[str, Any], path: str = SPEECH
    ) -> contextlib.AbstractAsyncContextManager[asyncio.StreamReader]:
        data = json.dumps(body).encode()
        return self.by_hand(data, len(data), path)

    @contextlib.asynccontextmanager
    async def websocket(
        self, text: str, end: str = "input.done", **fields: Any
    ) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
        async with self.session.ws_connect(f"{self.url}{SPEECH}/stream") as socket:
            config = self.body(stream_audio=True, **fields) | {"input": None}
            await socket.send_json({"type": "session.config"} | config)
            await socket.send_json({"type": "input.text", "text": text})
            await socket.send_json({"type": end})
            yield socket


def _likeness(one: list[list[int]], other: list[list[int]]) -> float:
    """The share of equal codes."""
    frames = min(len(one[0]), len(other[0]))
    return float(np.mean(np.array(one)[:, :frames] == np.array(other)[:, :frames]))


def b64(data: bytes) -> str:
    return base64.b64encode(data).decode()
