"""The serving benchmark's HTTP client: sends requests and times their chunks."""

import asyncio
import base64
import json
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks.serving_workload import FRAME_SECONDS, Body

FRAME_BYTES = 4096
HEAD_START_S = 2.0  # in which bulk fills the server, before the first call
HTTP_ERRORS = (aiohttp.ClientError, TimeoutError)
_JSON = {"Content-Type": "application/json"}


@dataclass(slots=True)
class Stream:
    """What the client saw of one request. Times are seconds since it was sent."""

    arrivals: list[float] = field(default_factory=list)  # of each HTTP chunk's first byte
    sizes: list[int] = field(default_factory=list)  # in bytes
    latency_s: float = 0.0
    error: str | None = None
    speech_id: str | None = None
    worker: str | None = None
    outcome: dict[str, Any] = field(default_factory=dict)
    frame_bytes: float = FRAME_BYTES  # fewer at a lower sample rate

    @property
    def frames(self) -> float:
        return sum(self.sizes) / self.frame_bytes

    @property
    def underrun_s(self) -> float:
        """The longest silence heard by a player that starts at the first byte."""
        longest, buffered_until = 0.0, self.arrivals[0]
        for arrival, size in zip(self.arrivals, self.sizes, strict=True):
            longest = max(longest, arrival - buffered_until)
            buffered_until = max(buffered_until, arrival) + size / self.frame_bytes * FRAME_SECONDS
        return longest


class Client:
    """A pool of connections to one server. Use it with `async with`."""

    def __init__(self, url: str, api_key: str | None, timeout_s: float) -> None:
        self._api = f"{url.rstrip('/')}/v1"
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=timeout_s, sock_read=timeout_s),
        )

    async def __aenter__(self) -> "Client":
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._session.close()

    async def speak(self, body: str) -> Stream:
        stream, start, url = Stream(), time.perf_counter(), f"{self._api}/audio/speech"
        try:
            async with self._session.post(url, data=body, headers=_JSON) as reply:
                if reply.status != 200:
                    stream.error = f"HTTP {reply.status}: {(await reply.text())[:300]}"
                    return stream
                stream.speech_id = reply.headers.get("X-SGLang-Omni-Speech-Id")
                stream.worker = reply.headers.get("X-SGLang-Omni-Worker")
                if rate := reply.headers.get("X-Sample-Rate"):
                    stream.frame_bytes = round(2 * int(rate) * FRAME_SECONDS, 6)
                inside_chunk = False
                async for data, chunk_ended in reply.content.iter_chunks():
                    if inside_chunk:
                        stream.sizes[-1] += len(data)
                    elif data:
                        stream.arrivals.append(time.perf_counter() - start)
                        stream.sizes.append(len(data))
                    inside_chunk = (inside_chunk or bool(data)) and not chunk_ended
        except HTTP_ERRORS as error:
            stream.error = repr(error)
        stream.latency_s = time.perf_counter() - start
        if not stream.sizes:
            stream.error = stream.error or "no audio"
        return stream

    async def closed_loop(
        self, requests: Sequence[Body], streams: int, beside: Sequence[Iterator[Body]] = ()
    ) -> tuple[list[Stream], float, list[list[Stream]]]:
        """Sends `requests` over `streams` clients. Each of `beside` feeds one more until they end.

        Returns their streams, the seconds that they took, and the streams of each further client.
        """
        waiting = iter([json.dumps(body) for body in requests])

        async def client() -> list[Stream]:
            return [await self.speak(body) for body in waiting]

        async def work() -> list[Stream]:
            clients = await asyncio.gather(*(client() for _ in range(streams)))
            return [stream for served in clients for stream in served]

        return await self._timed(work, beside)

    async def open_loop(
        self, requests: Sequence[Body], times: Sequence[float], beside: Sequence[Iterator[Body]]
    ) -> tuple[list[Stream], float, list[list[Stream]]]:
        """Like `closed_loop`, but each request leaves at its time, however the others fare."""
        bodies = [json.dumps(body) for body in requests]

        async def send(body: str, at: float) -> Stream:
            await asyncio.sleep(at)
            return await self.speak(body)

        return await self._timed(
            lambda: asyncio.gather(*map(send, bodies, times)), beside, HEAD_START_S * bool(beside)
        )

    async def _timed(
        self,
        work: Callable[[], Awaitable[list[Stream]]],
        beside: Sequence[Iterator[Body]],
        head_start_s: float = 0.0,
    ) -> tuple[list[Stream], float, list[list[Stream]]]:
        finished = asyncio.Event()

        async def further_client(bodies: Iterator[Body]) -> list[Stream]:
            results = [await self.speak(json.dumps(next(bodies)))]
            while not finished.is_set() and not results[-1].error:
                results.append(await self.speak(json.dumps(next(bodies))))
            return results

        further = [asyncio.create_task(further_client(bodies)) for bodies in beside]
        await asyncio.sleep(head_start_s)
        start = time.perf_counter()
        results = await work()
        seconds = time.perf_counter() - start
        finished.set()
        return results, seconds, await asyncio.gather(*further)

    async def fetch_outcomes(self, streams: Sequence[Stream]) -> None:
        """Runs after the timed part, so it adds no load. An outcome that is gone stays empty."""
        with suppress(*HTTP_ERRORS):
            for stream in streams:
                if stream.speech_id and not stream.error:
                    route = {"X-SGLang-Omni-Route-Worker": stream.worker} if stream.worker else {}
                    stream.outcome = await self._get(f"audio/speech/{stream.speech_id}", route)
                    stream.outcome.pop("vq_codes", None)

    async def backend(self) -> str | None:
        """What the server calls itself, which tells ours from the built-in."""
        models = (await self._get("models", {})).get("data")
        return models[0].get("owned_by") if models else None

    async def encode(self, clip: Path) -> list[list[int]]:
        body = {"audio": base64.b64encode(clip.read_bytes()).decode()}
        async with self._session.post(f"{self._api}/audio/encode", json=body) as reply:
            if reply.status in (404, 405):
                raise RuntimeError("this server cannot encode clips: put first one of ours")
            if reply.status != 200:
                raise RuntimeError(f"cannot encode {clip}: {(await reply.text())[:300]}")
            return (await reply.json())["vq_codes"]

    async def _get(self, path: str, headers: dict[str, str]) -> dict[str, Any]:
        async with self._session.get(f"{self._api}/{path}", headers=headers) as reply:
            return await reply.json() if reply.status == 200 else {}
