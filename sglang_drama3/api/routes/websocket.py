"""`/v1/audio/speech/stream`: text comes in fragments, and audio goes out sentence by sentence."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from itertools import islice
from typing import Any, Literal

import orjson
from fastapi import FastAPI, WebSocket, WebSocketDisconnect
from starlette.requests import ClientDisconnect

from sglang_drama3.api.http.body import parse_object
from sglang_drama3.api.http.connection import Connection
from sglang_drama3.api.http.failures import Failure, short
from sglang_drama3.api.requests import conventions, text
from sglang_drama3.api.requests.models import SessionConfig
from sglang_drama3.api.service import Service, speech_of
from sglang_drama3.audio.effects import Samples
from sglang_drama3.audio.encode import FileEncoder, StreamEncoder
from sglang_drama3.errors import RequestError
from sglang_drama3.script.performer import Performance
from sglang_drama3.script.sentences import SentenceSplitter
from sglang_drama3.script.speech import Scene

_CONFIG_SECONDS = 10.0
_IDLE_CHECK_SECONDS = 1.0  # also how long a quiet session may stay once the server is stopping
_FEED_CHARS = 2000  # split between two turns of the event loop
_STEP_CHARS = 8  # what a queued step counts for, so that empty ones are bounded too
_MAX_IGNORED = 32
_CLOSE_CODES = {500: 1011, 503: 1013}

_Step = tuple[Literal["say", "commit", "done"], str]
_Send = Callable[[bytes | memoryview], Awaitable[None]]


def add_routes(app: FastAPI, service: Service) -> None:
    @app.websocket("/v1/audio/speech/stream")
    async def session(websocket: WebSocket) -> None:
        await websocket.accept()
        peer = _Peer(websocket)
        with contextlib.suppress(ClientDisconnect, WebSocketDisconnect):
            try:
                with service.admit():
                    config = await _read_config(peer)
                    opened = _Session(service, peer, config)
                    await opened.configure(config)
                    del config  # its clips may be large, and a session lasts
                    await opened.run()
                code = 1000
            except (ClientDisconnect, WebSocketDisconnect):
                raise
            except Exception as error:
                # A normal close for a caller's mistake, or the router blames the worker.
                code = _CLOSE_CODES.get((await peer.send_error(error)).status, 1000)
            await peer.close(code)


class _Peer:
    def __init__(self, websocket: WebSocket) -> None:
        self._websocket, self.id = websocket, str(websocket.scope["speech_id"])
        self._connection: Connection = websocket.scope["connection"]
        self._connection.limit_lead()

    async def receive(self) -> dict[str, Any]:
        message = await self._websocket.receive()
        if message["type"] == "websocket.disconnect":
            raise ClientDisconnect
        if message.get("text") is None:
            raise RequestError("body", "messages must be text frames of JSON")
        return parse_object(message["text"].encode())

    async def send(self, kind: str, **fields: Any) -> None:
        await self._send(
            {"type": "websocket.send", "text": orjson.dumps({"type": kind} | fields).decode()}
        )

    async def send_audio(self, data: bytes) -> None:
        await self._send({"type": "websocket.send", "bytes": data})

    async def send_error(self, error: Exception) -> Failure:
        failure = Failure.of(error)
        detail = failure.detail()
        await self.send("error", error_type=detail.pop("type"), **detail)
        return failure

    async def close(self, code: int) -> None:
        await self._send({"type": "websocket.close", "code": code})

    async def _send(self, message: dict[str, Any]) -> None:
        try:
            await self._connection.deliver(self._websocket.send(message))
        except RuntimeError:  # how both Starlette and uvicorn refuse a send after the close
            raise ClientDisconnect from None


async def _read_config(peer: _Peer) -> SessionConfig:
    try:
        async with asyncio.timeout(_CONFIG_SECONDS):
            message = await peer.receive()
    except TimeoutError:
        raise Failure(408, "session.config did not arrive in time") from None
    if message.pop("type", None) != "session.config":
        raise RequestError("type", "the first message must be session.config")
    if (nested := message.pop("session", None)) is not None:
        if not isinstance(nested, dict):
            raise RequestError("session", "must be a JSON object")
        if message:
            raise RequestError(short(next(iter(message))), "belongs inside session")
        message = nested
    config = SessionConfig.parse(message)
    if config.input is not None:
        raise RequestError("input", "comes in input.text messages, after session.config")
    for name in config.model_fields_set & {"stream", "stream_format"}:
        raise RequestError(name, "is for HTTP; a session takes stream_audio")
    return config


class _Session:
    """One task listens while another speaks, so text and a hang-up are heard at any time."""

    def __init__(self, service: Service, peer: _Peer, config: SessionConfig) -> None:
        self._service, self._peer = service, peer
        self._output = conventions.output(config, service.codec.sample_rate, "pcm")
        self._splitter = SentenceSplitter(
            service.settings.script.chunk_bytes, clauses=config.split_granularity == "clause"
        )
        self._unsplit = ""  # with `split_text: false`, the text since the last commit
        self._steps: asyncio.Queue[_Step] = asyncio.Queue()
        self._waiting_chars = 0
        self._active_at = time.monotonic()
        self._scene = Scene()
        self._sentences = 0
        self._ignored: set[str] = set()  # fields of input messages

    async def configure(self, config: SessionConfig) -> None:
        cast = await self._service.casting.resolve(config)
        self._speech = speech_of(config, "", cast, stream=bool(config.stream_audio))
        # Checks the cast now, rather than at every sentence.
        await self._service.performer.prepare(replace(self._speech, text="."))
        await self._peer.send(
            "session.configured",
            session_id=self._peer.id,
            response_format=self._output.format.name,
            sample_rate=self._output.rate,
            stream_audio=self._speech.stream,
            split_granularity=config.split_granularity or "sentence",
            seed=self._speech.sampling.seed,
            ignored_fields=config.ignored() + cast.ignored,
        )

    async def run(self) -> None:
        tasks = [asyncio.create_task(self._listen()), asyncio.create_task(self._speak())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            results = await asyncio.gather(*tasks, return_exceptions=True)
        for result in results:
            if isinstance(result, Exception):
                raise result

    async def _listen(self) -> None:
        done = False
        while True:
            message = None  # the last may be large, and stops counting once the next is asked for
            try:
                message = await self._peer.receive()
                self._active_at = time.monotonic()
                if done:
                    raise RequestError("type", "nothing may follow input.done")
                done = await self._take(message)
            except RequestError as error:
                await self._peer.send_error(error)
            await asyncio.sleep(0)  # queued messages arrive without ever yielding

    async def _take(self, message: dict[str, Any]) -> bool:
        kind = message.pop("type", None)
        if kind not in ("input.text", "input.commit", "input.done"):
            raise RequestError("type", "must be input.text, input.commit or input.done")
        fragment = message.pop("text", None)
        if kind != "input.text":
            if fragment:
                raise RequestError("text", f"is not a field of {kind}; send it in input.text")
            fragment = ""
        if not isinstance(fragment, str):
            raise RequestError("text", "must be a string")
        # SGLang-Omni takes any other field here, and a refusal would leave a hole in the speech.
        for name in islice(message, _MAX_IGNORED - len(self._ignored)):
            self._ignored.add(short(name))
        # Going on without this text would leave a hole in the speech, so the session ends.
        limit = 3 * self._service.settings.script.max_input_chars
        if self._waiting_chars + len(self._unsplit) + len(fragment) > limit:
            raise Failure(413, f"text: more than {limit} characters wait to be spoken", "text")
        if kind != "input.text":
            self._queue([*self._splitter.flush(), self._unsplit])
            self._unsplit = ""
            self._put(("done" if kind == "input.done" else "commit", ""))
        elif not self._speech.split_text:
            self._unsplit += fragment
        else:
            for start in range(0, len(fragment), _FEED_CHARS):
                self._queue(self._splitter.feed(text.clean(fragment[start : start + _FEED_CHARS])))
                await asyncio.sleep(0)
        return kind == "input.done"

    def _queue(self, sentences: list[str]) -> None:
        for sentence in map(text.clean, sentences):  # again: a token may span two fragments
            if text.has_speech(sentence):
                self._put(("say", sentence))

    def _put(self, step: _Step) -> None:
        self._waiting_chars += len(step[1]) + _STEP_CHARS
        self._steps.put_nowait(step)

    async def _next_step(self) -> _Step:
        self._active_at = time.monotonic()
        timeout_s = self._service.settings.reader_timeout_s
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(timeout_s, _IDLE_CHECK_SECONDS)):
                    step = await self._steps.get()
                self._waiting_chars -= len(step[1]) + _STEP_CHARS
                return step
            idle_s = time.monotonic() - self._active_at
            if idle_s >= _IDLE_CHECK_SECONDS and not self._service.accepting:
                raise Failure(503, "the server is stopping; open a new session")
            if idle_s >= timeout_s:
                raise Failure(408, f"the session was idle for {timeout_s:g} s")

    async def _speak(self) -> None:
        segments = committed = 0
        while True:
            action, sentence = await self._next_step()
            if action == "say":
                await self._say(sentence)
                continue
            totals: dict[str, Any] = {
                "session_id": self._peer.id,
                "total_sentences": self._sentences,
                "ignored_fields": sorted(self._ignored),
            }
            if action == "done":
                await self._peer.send("session.done", **totals)
                return
            await self._peer.send(
                "input.committed",
                segment_index=segments,
                segment_sentences=self._sentences - committed,
                **totals,
            )
            segments, committed = segments + 1, self._sentences

    async def _say(self, sentence: str) -> None:
        since, index, finish_reason = time.perf_counter(), self._sentences, None
        self._sentences += 1
        speech_id, sent, started = f"{self._peer.id}-{index}", 0, False

        async def send(data: bytes | memoryview) -> None:
            nonlocal sent, started
            if not started:
                started = True
                await self._peer.send(
                    "audio.start",
                    id=speech_id,
                    sentence_index=index,
                    sentence_text=sentence,
                    format=self._output.format.name,
                    sample_rate=self._output.rate,
                )
            if data:
                await self._peer.send_audio(bytes(data))
                sent += len(data)

        try:
            speech = replace(self._speech, text=sentence)
            performance = await self._service.performer.prepare(speech, self._scene)
            await send(await self._perform(speech_id, performance, send, since))
            finish_reason = performance.outcome.finish_reason
        except (ClientDisconnect, WebSocketDisconnect):
            raise
        except Exception as error:
            await self._peer.send_error(error)
        await self._peer.send(
            "audio.done",
            id=speech_id,
            sentence_index=index,
            total_bytes=sent,
            error=finish_reason is None,
            finish_reason=finish_reason,
        )

    async def _perform(
        self, speech_id: str, performance: Performance, send: _Send, since: float
    ) -> bytes | memoryview:
        """Returns what is still to be sent: a stream's tail, or the whole file."""
        play, output = self._service.play, self._output
        if not self._speech.stream:
            with contextlib.closing(FileEncoder(output)) as file:
                await play(speech_id, performance, output, file.write, since, False)
                await file.finish()
                return b"".join([block async for block in file.blocks()])
        with contextlib.closing(StreamEncoder(output)) as encoder:

            async def write(samples: Samples) -> None:
                await send(await encoder.write(samples))

            await play(speech_id, performance, output, write, since, True)
            return await encoder.finish()
