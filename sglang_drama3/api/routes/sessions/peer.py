"""The other end of a WebSocket."""

from contextlib import AbstractContextManager
from typing import Any

from fastapi import WebSocket
from starlette.requests import ClientDisconnect

from sglang_drama3.api.http.connection import Connection


class Peer:
    """Raises `ClientDisconnect` once the caller has left, or has stopped reading for too long."""

    def __init__(self, websocket: WebSocket) -> None:
        self._websocket, self.id = websocket, str(websocket.scope["speech_id"])
        self._connection: Connection = websocket.scope["connection"]
        self._connection.limit_lead()

    async def receive(self) -> str | bytes:
        message = await self._websocket.receive()
        if message["type"] == "websocket.disconnect":
            raise ClientDisconnect
        return message["bytes"] if message.get("text") is None else message["text"]

    def keep_message(self) -> AbstractContextManager[None]:
        """Lets the last message count among the bodies that the server holds, for this block."""
        return self._websocket.scope["messages"].keep()

    async def send(self, data: str | bytes) -> None:
        """A send that is cancelled has sent nothing."""
        await self._send(
            {"type": "websocket.send", "text" if isinstance(data, str) else "bytes": data}
        )

    async def close(self, code: int) -> None:
        await self._send({"type": "websocket.close", "code": code})

    async def _send(self, message: dict[str, Any]) -> None:
        try:
            await self._connection.deliver(self._websocket.send(message))
        except RuntimeError:  # how both Starlette and uvicorn refuse a send after the close
            raise ClientDisconnect from None
