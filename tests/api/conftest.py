"""Tests that take `client` or `strict` run twice: on a scripted backend, and on the real server."""

import contextlib
import json

import httpx
import pytest

from tests.api.helpers import sine, sound_file
from tests.api.scripted import serve_scripted
from tests.servers import ROOT, start_server

BOTH = ["scripted", pytest.param("real", marks=pytest.mark.slow)]
KEY = "open-sesame"


def connect(server, **options):
    return httpx.Client(base_url=server.url, timeout=300, **options)


@pytest.fixture(scope="package")
def _shared(checkpoint, tmp_path_factory):
    with (
        serve_scripted(checkpoint, tmp_path_factory.mktemp("voices")) as server,
        connect(server) as server.client,
    ):
        yield server


@pytest.fixture
def scripted(_shared):
    """The shared scripted server with default settings, and a fresh script."""
    _shared.backend.reset()
    _shared.healthy = True
    yield _shared
    _shared.backend.script.hold_at = None


@pytest.fixture(params=BOTH)
def client(request):
    """A client of a server with default settings."""
    if request.param == "scripted":
        yield request.getfixturevalue("scripted").client
    else:
        with connect(request.getfixturevalue("server")) as real:
            yield real


@pytest.fixture
def start(checkpoint, tmp_path):
    """Starts a scripted server with settings of the test's own."""
    with contextlib.ExitStack() as stack:

        def start(**settings):
            server = stack.enter_context(serve_scripted(checkpoint, tmp_path / "store", **settings))
            server.client = stack.enter_context(connect(server))
            return server

        yield start


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    """The folder that the `strict` server may read, which also holds its voices."""
    folder = tmp_path_factory.mktemp("media") / "clips"
    folder.mkdir()
    for name, pitch in (("anna", 220), ("ben", 110)):
        (folder / f"{name}.wav").write_bytes(sound_file(sine(pitch=pitch)))
        (folder / f"{name}.txt").write_text(f"This is {name}.")
    return folder


@pytest.fixture(params=BOTH)
def strict(request):
    """A client, with the key, of a server that has low limits and every option in use."""
    return request.getfixturevalue(f"_strict_{request.param}")


# One fixture with both parameters would start the real server again for every file.
@pytest.fixture(scope="session")
def _strict_scripted(checkpoint, clips, tmp_path_factory):
    yield from _strict("scripted", checkpoint, clips, tmp_path_factory.mktemp("strict"))


@pytest.fixture(scope="session")
def _strict_real(checkpoint, clips, tmp_path_factory):
    yield from _strict("real", checkpoint, clips, tmp_path_factory.mktemp("strict"))


def _strict(kind, checkpoint, clips, folder):
    settings = {
        "api_key": KEY,
        "allowed_origins": ["https://studio.example"],
        "allowed_media_paths": [str(clips)],
        "allowed_media_domains": ["127.0.0.1"],
        "admin_routes": True,
        "default_voice": "ben",
        "voice_map": {"alloy": "anna", "narrator": "anna"},
        "max_requests": 3,
        "max_body_bytes": 1 << 20,
        "max_total_body_bytes": 1 << 20,
        "reader_timeout_s": 1.0,
        "script": {"max_lead_seconds": 2.0},
        "voices": {"dir": str(clips)},
    }
    if kind == "scripted":
        running = serve_scripted(checkpoint, folder / "store", **settings)
    else:
        config, preset = folder / "config.yaml", ROOT / "server_configs" / "drama3.yaml"
        config.write_text(f"{preset.read_text()}\napi: {json.dumps(settings)}\n")
        running = start_server(checkpoint, "--config", config, log=folder / "server.log")
    with running as server, connect(server, headers={"Authorization": f"Bearer {KEY}"}) as client:
        yield client
