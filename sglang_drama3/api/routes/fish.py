"""Fish Audio's protocol: `POST /v1/tts`, and the WebSocket `/v1/tts/live`."""

from functools import partial
from typing import Any

import msgpack
from fastapi import FastAPI, Request, WebSocket
from starlette.responses import Response

from sglang_drama3.api.http.body import is_msgpack, read_msgpack
from sglang_drama3.api.http.failures import Failure
from sglang_drama3.api.http.replies import Handled
from sglang_drama3.api.requests import fish
from sglang_drama3.api.routes import schema
from sglang_drama3.api.routes.sessions.sentence import Sentence
from sglang_drama3.api.routes.sessions.session import Session, Setup
from sglang_drama3.api.routes.speech import speak
from sglang_drama3.api.service import Service
from sglang_drama3.audio.encode import StreamEncoder
from sglang_drama3.errors import RequestError

# Pipecat holds a socket for a whole call and LiveKit pools them, with no message to keep them open.
_IDLE_SECONDS = 3600.0


def add_routes(app: FastAPI, service: Service) -> None:
    @app.post("/v1/tts", **schema.FISH)
    async def tts(request: Request) -> Response:
        """Speaks `text`. MessagePack gets Fish's defaults, and JSON those of the model card."""
        if is_msgpack(request):
            return Handled(partial(speak, service, fish.parse_packed))
        return Handled(partial(speak, service, partial(fish.parse_json, service.settings)))

    @app.websocket("/v1/tts/live")
    async def live(websocket: WebSocket) -> None:
        await _FishSession(service, websocket).serve()


class _FishSession(Session):
    """A turn runs from `start` to `finish`, and its audio is one file. Any error ends the session,
    since the protocol cannot say that a turn goes on without one of its sentences."""

    def __init__(self, service: Service, websocket: WebSocket) -> None:
        super().__init__(service, websocket, max(_IDLE_SECONDS, service.settings.reader_timeout_s))
        self._in_turn = False  # as far as the messages have come
        self._encoder: StreamEncoder | None = None  # of the turn that is being spoken

    async def serve(self) -> None:
        try:
            await super().serve()
        finally:
            if self._encoder is not None:
                self._encoder.close()

    async def take(self, message: str | bytes) -> None:
        if not isinstance(message, bytes):
            raise RequestError("body", "messages must be binary frames of MessagePack")
        fields = await read_msgpack(message)
        event = fields.get("event")
        if event not in ("start", "text", "flush", "stop"):
            raise RequestError("event", "must be start, text, flush or stop")
        if event == "start":
            if self._in_turn:
                raise RequestError("event", "the turn has started already; send stop first")
            config = fish.parse_start(fields.get("request"))
            self.configure(config)
            self._in_turn = True
            await self.add_text(config.input or "")
        elif event == "text":
            if not self._in_turn:
                raise RequestError("event", "a turn must open with start")
            if not isinstance(fields.get("text"), str):
                raise RequestError("text", "must be a string")
            await self.add_text(fields["text"])
        else:
            self.flush_text()
            self._in_turn &= event == "flush"
            self.agenda.add(self._flush if event == "flush" else self._finish)

    async def configured(self, setup: Setup) -> None:
        self._encoder = StreamEncoder(setup.output)

    async def say(self, sentence: Sentence, setup: Setup) -> None:
        assert self._encoder is not None
        await sentence.stream(self._encoder, self._send_audio)

    async def report(self, failure: Failure) -> None:
        """Fish's SDK shows the text of the first event. Other clients know only the second."""
        await self._send("error", error=failure.message, code=failure.status, param=failure.param)
        await self._send("finish", reason="error", message=failure.message)

    async def _flush(self) -> None:
        if self._encoder is not None:
            await self._send_audio(await self._encoder.pause())

    async def _finish(self) -> None:
        if self._encoder is not None:
            await self._send_audio(await self._encoder.finish())
            self._encoder.close()
            self._encoder = None
        await self._send("finish", reason="stop")

    async def _send_audio(self, data: bytes | memoryview) -> None:
        if data:
            await self._send("audio", audio=data)

    async def _send(self, event: str, **fields: Any) -> None:
        await self.peer.send(msgpack.packb({"event": event} | fields))
