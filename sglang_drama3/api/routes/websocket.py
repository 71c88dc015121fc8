"""`/v1/audio/speech/stream`: text comes in fragments, and audio goes out sentence by sentence."""

import asyncio
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

import orjson
from fastapi import FastAPI, WebSocket

from sglang_drama3.api.http.body import parse_object
from sglang_drama3.api.http.failures import Failure, short
from sglang_drama3.api.requests import conventions
from sglang_drama3.api.requests.models import SessionConfig
from sglang_drama3.api.routes.sessions.sentence import Sentence
from sglang_drama3.api.routes.sessions.session import HANG_UPS, Session, Setup
from sglang_drama3.api.service import Service
from sglang_drama3.audio.encode import StreamEncoder
from sglang_drama3.errors import RequestError

_CONFIG_SECONDS = 10.0
_MAX_IGNORED = 32
_DIGITS = 6  # of a time in seconds
_INPUTS = ("input.text", "input.commit", "input.cancel", "input.done")


def add_routes(app: FastAPI, service: Service) -> None:
    @app.websocket("/v1/audio/speech/stream")
    async def session(websocket: WebSocket) -> None:
        await _OmniSession(service, websocket).serve()


@dataclass(slots=True)
class _Progress:
    """How much of a sentence has gone out."""

    id: str | None = None
    index: int | None = None
    start_seconds: float = 0.0
    total_bytes: int = 0
    started: bool = False


class _OmniSession(Session):
    """SGLang-Omni's protocol, with `input.cancel` as vLLM-Omni proposes it."""

    def __init__(self, service: Service, websocket: WebSocket) -> None:
        super().__init__(service, websocket, service.settings.reader_timeout_s)
        self._opened = self._input_done = False
        self._segments = self._committed = 0
        self._seconds = 0.0  # of all the audio that has been sent
        self._speaking: _Progress | None = None
        self._ignored: set[str] = set()  # fields of input messages

    async def first_message(self) -> str | bytes:
        try:
            async with asyncio.timeout(_CONFIG_SECONDS):
                return await self.peer.receive()
        except TimeoutError:
            raise Failure(408, "session.config did not arrive in time") from None

    async def take(self, message: str | bytes) -> None:
        try:
            if not isinstance(message, str):
                raise RequestError("body", "messages must be text frames of JSON")
            await self._take(parse_object(message.encode()))
        except RequestError as error:
            if not self._opened:
                raise
            await self.report(Failure.of(error))

    async def configured(self, setup: Setup) -> None:
        await self._send(
            "session.configured",
            session_id=self.peer.id,
            response_format=setup.output.format.name,
            sample_rate=setup.output.rate,
            stream_audio=setup.speech.stream,
            split_granularity=setup.cutting.granularity,
            seed=setup.speech.sampling.seed,
            ignored_fields=setup.ignored,
        )

    async def refuse_config(self, error: Exception) -> None:
        await self.report(Failure.of(error))

    async def report(self, failure: Failure) -> None:
        detail = failure.detail()
        await self._send("error", error_type=detail.pop("type"), **detail)

    async def say(self, sentence: Sentence, setup: Setup) -> None:
        self._speaking = progress = _Progress(sentence.id, self.sentences - 1, self._seconds)

        async def send(data: bytes | memoryview) -> None:
            if not progress.started:
                progress.started = True
                await self._send(
                    "audio.start",
                    id=progress.id,
                    sentence_index=progress.index,
                    sentence_text=sentence.text,
                    format=setup.output.format.name,
                    sample_rate=setup.output.rate,
                    start_seconds=round(progress.start_seconds, _DIGITS),
                )
            if data:
                await self.peer.send(bytes(data))
                progress.total_bytes += len(data)

        result: dict[str, Any] = {"error": True, "finish_reason": None, "chunks": []}
        try:
            if setup.speech.stream:
                with closing(StreamEncoder(setup.output)) as encoder:
                    outcome = await sentence.stream(encoder, send)
                    await send(await encoder.finish())
            else:
                outcome = await sentence.send_file(send)
            chunks = outcome.timings(progress.start_seconds)
            result = {"error": False, "finish_reason": outcome.finish_reason, "chunks": chunks}
        except HANG_UPS:
            raise
        except Exception as error:
            await self.report(Failure.of(error))
        finally:
            self._seconds += sentence.seconds
        await self._send("audio.done", **self._describe(progress), **result)
        self._speaking = None

    async def _take(self, message: dict[str, Any]) -> None:
        kind = message.pop("type", None)
        if self._input_done and kind != "input.cancel":
            raise RequestError("type", "only input.cancel may follow input.done")
        if kind == "session.config":
            self.configure(conventions.assume(_parse_config(message), self.service.settings))
            self._opened = True
            return
        if not self._opened:
            raise RequestError("type", "the first message must be session.config")
        if kind not in _INPUTS:
            raise RequestError("type", f"must be session.config or one of {', '.join(_INPUTS)}")
        fragment = message.pop("text", None)
        if kind != "input.text" and fragment:
            raise RequestError("text", f"is not a field of {kind}; send it in input.text")
        # SGLang-Omni takes any other field here, and a refusal would leave a hole in the speech.
        for name in islice(message, _MAX_IGNORED - len(self._ignored)):
            self._ignored.add(short(name))
        if kind == "input.text":
            if not isinstance(fragment, str):
                raise RequestError("text", "must be a string")
            await self.add_text(fragment)
        elif kind == "input.cancel":
            await self._cancel()
        else:
            self.flush_text()
            self._input_done = done = kind == "input.done"
            self.agenda.add(self._finish if done else self._commit, lasting=done)

    async def _cancel(self) -> None:
        async with self.cancelled():
            progress = self._speaking or _Progress(start_seconds=self._seconds)
            self._speaking, self._committed = None, self.sentences
            await self._send("audio.cancelled", **self._describe(progress), reason="client_cancel")

    async def _commit(self) -> None:
        self.listener.end_turn()
        await self._send(
            "input.committed",
            segment_index=self._segments,
            segment_sentences=self.sentences - self._committed,
            **self._totals(),
        )
        self._segments, self._committed = self._segments + 1, self.sentences

    async def _finish(self) -> None:
        await self._send("session.done", **self._totals())
        self.finished = True

    def _describe(self, progress: _Progress) -> dict[str, Any]:
        return {
            "id": progress.id,
            "sentence_index": progress.index,
            "total_bytes": progress.total_bytes,
            "start_seconds": round(progress.start_seconds, _DIGITS),
            "end_seconds": round(self._seconds, _DIGITS),
        }

    def _totals(self) -> dict[str, Any]:
        return {
            "session_id": self.peer.id,
            "total_sentences": self.sentences,
            "ignored_fields": sorted(self._ignored),
        }

    async def _send(self, kind: str, **fields: Any) -> None:
        await self.peer.send(orjson.dumps({"type": kind} | fields).decode())


def _parse_config(message: dict[str, Any]) -> SessionConfig:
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
