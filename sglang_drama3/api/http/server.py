"""How uvicorn is set up, and the deadline on connections that have no request under way."""

import asyncio
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from sglang_drama3.api.settings import ApiSettings


def uvicorn_config(app: ASGIApp, settings: ApiSettings, **options: Any) -> uvicorn.Config:
    class Protocol(_Deadlines):
        patience_s = settings.reader_timeout_s

    return uvicorn.Config(
        app,
        http=Protocol,
        access_log=settings.access_log,
        ws_max_size=settings.max_body_bytes,
        ws_per_message_deflate=False,
        # Some clients answer pings only while they read. Sessions have time-outs of their own.
        ws_ping_timeout=None,
        **options,
    )


class _Deadlines(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    """uvicorn's only timer starts after a reply, and any byte stops it for good.

    So it would keep a caller who never finishes the headers, who goes on sending a body that was
    refused, or who never takes the end of a reply. A request under way has the gate's time-outs.
    """

    patience_s: float
    _cutoff: asyncio.TimerHandle | None = None
    _resting = False  # nothing has come since the last reply

    def connection_made(self, transport: asyncio.Transport) -> None:
        super().connection_made(transport)
        self._cut_after(self.patience_s)

    def data_received(self, data: bytes) -> None:
        resting, self._resting = self._resting, False
        super().data_received(data)
        if self._is_serving():
            self._cut_after(None)
        elif resting:
            self._cut_after(self.patience_s)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._resting = True
        if not self._is_serving():
            self._cut_after(self.timeout_keep_alive + self.patience_s)

    def connection_lost(self, exc: Exception | None) -> None:
        self._cut_after(None)
        super().connection_lost(exc)

    def _is_serving(self) -> bool:
        upgraded = self.transport.get_protocol() is not self
        return upgraded or (self.cycle is not None and not self.cycle.response_complete)

    def _cut_after(self, seconds: float | None) -> None:
        if self._cutoff is not None:
            self._cutoff.cancel()
        if seconds is not None:
            self._cutoff = self.loop.call_later(seconds, self.transport.abort)
