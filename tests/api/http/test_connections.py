"""Callers that hold a connection without finishing a request, and what we use of uvicorn."""

import contextlib
import re
import socket
import tomllib
from importlib.metadata import version

import httpx
import pytest
from packaging.requirements import Requirement
from starlette.requests import Request
from starlette.websockets import WebSocket
from uvicorn.protocols.http.auto import AutoHTTPProtocol
from websockets.sync.client import connect

from sglang_drama3.api.http.server import _Deadlines
from tests.api.helpers import speak
from tests.api.scripted import serve_scripted, wait_until
from tests.servers import ROOT

PATIENCE_S = 0.3
HEALTH = b"GET /health HTTP/1.1\r\nHost: test\r\n\r\n"


@pytest.fixture(scope="module")
def impatient(checkpoint, tmp_path_factory):
    store = tmp_path_factory.mktemp("voices")
    with serve_scripted(checkpoint, store, reader_timeout_s=PATIENCE_S) as server:
        yield server


def until_closed(connection, drip):
    """Sends `drip` again and again, and returns what came before the server hung up."""
    connection.settimeout(PATIENCE_S / 6)
    received = b""
    with contextlib.suppress(ConnectionError):
        for _ in range(600):
            connection.sendall(drip)
            with contextlib.suppress(TimeoutError):
                if not (data := connection.recv(1 << 16)):
                    break
                received += data
        else:
            pytest.fail("the connection is still held")
    return received


@pytest.mark.parametrize(
    ("opening", "drip", "statuses"),
    [
        (b"", b"", []),
        (b"POST /v1/audio/speech HTTP/1.1\r\nHost: test\r\n", b"", []),
        (b"POST /v1/audio/speech HTTP/1.1\r\nX-Slow: ", b"a", []),
        (HEALTH + b"GET /health HTTP/1.1\r\nX-Slow: ", b"a", [b"200"]),
        (b"POST /v1/tts HTTP/1.1\r\nHost: a\r\nContent-Length: 9999\r\n\r\n", b" ", [b"408"]),
        (b"POST /v1/tts HTTP/1.1\r\nHost: a\r\nContent-Length: 999999999\r\n\r\n", b" ", [b"413"]),
    ],
    ids=["silent", "half", "slow headers", "second request", "slow body", "refused body"],
)
def test_an_unfinished_request_is_cut_off(impatient, opening, drip, statuses):
    with socket.create_connection(("127.0.0.1", impatient.port)) as connection:
        connection.sendall(opening)
        assert re.findall(rb"HTTP/1.1 (\d+)", until_closed(connection, drip)) == statuses


def test_replies_sessions_and_pooled_connections_outlast_the_deadline(impatient):
    address = "127.0.0.1", impatient.port
    with (
        socket.create_connection(address, 60) as pooled,
        connect(f"ws://127.0.0.1:{impatient.port}/v1/tts/live") as session,  # it may stay idle
    ):
        pooled.sendall(HEALTH)
        wait_until(lambda: pooled.recv(1000).endswith(b"}"))
        impatient.backend.script.pause_s = PATIENCE_S / 3
        with httpx.Client(base_url=impatient.url, timeout=60) as client:
            assert speak(client).status_code == 200
        assert session.ping().wait(60)
        pooled.sendall(HEALTH)
        assert pooled.recv(12) == b"HTTP/1.1 200"


def test_uvicorn_lets_us_reach_the_transport_of_requests_and_websockets(start):
    server, protocols = start(), []

    def record(scope):
        protocols.append(scope["connection"].transport.get_protocol())

    @server.app.get("/v1/probe")
    async def probe(request: Request):
        record(request.scope)

    @server.app.websocket("/v1/probe")
    async def probe_socket(socket: WebSocket):
        record(socket.scope)
        await socket.accept()

    server.client.get("/v1/probe").raise_for_status()
    with connect(f"ws://127.0.0.1:{server.port}/v1/probe"):
        pass
    http, messages = protocols
    assert http.cycle.response_complete and http.timeout_keep_alive and http.loop is server.loop
    assert type(messages).__name__ == "LimitedMessages"


def test_our_protocol_overrides_what_it_means_to_and_shadows_nothing():
    theirs = set(dir(AutoHTTPProtocol)) | set(AutoHTTPProtocol.__init__.__code__.co_names)
    ours = {name for name in vars(_Deadlines) if not name.startswith("__")}
    overridden = {"connection_made", "data_received", "on_response_complete", "connection_lost"}
    assert ours & theirs == overridden


@pytest.mark.parametrize(
    "name", ["uvicorn", "fastapi", "starlette", "python-multipart", "pydantic"]
)
def test_a_wheel_bounds_the_libraries_whose_insides_we_use(name):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (bounds,) = (r.specifier for r in map(Requirement, project["dependencies"]) if r.name == name)
    assert version(name) in bounds and "0" not in bounds and "999" not in bounds
