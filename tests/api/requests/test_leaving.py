"""No clip is encoded for a caller who has left."""

import asyncio
import contextlib
import json

import httpx
import msgpack
import pytest
from websockets.sync.client import connect

from tests.api.helpers import SPEECH, VOICES, b64, metric, raw_request, sine, sound_file
from tests.api.scripted import serve_scripted, wait_until

ENCODE = "/v1/audio/encode"
CLIP = sound_file()
SPOKEN = {"input": "Hi.", "ref_audio": b64(CLIP)}
REQUESTS = {
    SPEECH: {"json": SPOKEN},
    "/v1/tts": {"json": SPOKEN},
    f"{SPEECH}/batch": {"json": {"items": [SPOKEN]}},
    "/v1/audio/infill": {"json": {"audio": b64(CLIP), "transcript": "Hi.", "prefix_frames": 2}},
    ENCODE: {"json": {"audio": b64(CLIP)}},
    VOICES: {"data": {"name": "a", "consent": "yes"}, "files": {"audio_sample": CLIP}},
}
SESSIONS = {
    f"{SPEECH}/stream": json.dumps({"type": "session.config", "ref_audio": b64(CLIP)}),
    "/v1/tts/live": msgpack.packb({"event": "start", "request": {"references": [{"audio": CLIP}]}}),
}


@pytest.fixture(scope="module")
def stuck(checkpoint, tmp_path_factory):
    """A server whose encodes never end. It lists their tasks."""

    async def encode(samples):
        server.encodes.append(asyncio.current_task())
        await asyncio.Event().wait()

    with (
        serve_scripted(checkpoint, tmp_path_factory.mktemp("voices")) as server,
        httpx.Client(base_url=server.url, timeout=60) as server.client,
    ):
        server.backend.encode, server.encodes = encode, []
        yield server


@contextlib.contextmanager
def caller(server, path):
    if path in SESSIONS:
        with connect(f"ws://127.0.0.1:{server.port}{path}") as session:
            session.send(SESSIONS[path])
            yield
    else:
        request = server.client.build_request("POST", path, **REQUESTS[path])
        with raw_request(server.client, request.read(), path, kind=request.headers["content-type"]):
            yield


@pytest.mark.parametrize("path", [*REQUESTS, *SESSIONS])
def test_an_encode_ends_when_the_last_caller_who_wants_it_leaves(stuck, path):
    stuck.encodes.clear()
    with caller(stuck, path):
        wait_until(lambda: stuck.encodes)
        with caller(stuck, ENCODE):
            wait_until(lambda: metric(stuck.client, "open_requests") == 2)
        wait_until(lambda: metric(stuck.client, "open_requests") == 1)
        (encode,) = stuck.encodes
        assert not encode.done()
    wait_until(encode.cancelled, 10)


@pytest.mark.slow
def test_the_vocoder_drops_the_encodes_of_callers_who_left(server):
    done = server.metrics()["encodes_total"]
    with httpx.Client(base_url=server.url) as client, contextlib.ExitStack() as callers:
        for pitch in range(200, 216):
            clip = sound_file(sine(50, 4000, pitch), 4000)
            callers.enter_context(raw_request(client, {"audio": b64(clip)}, ENCODE))
        wait_until(lambda: server.metrics()["pending_encodes"] > 6)
    wait_until(lambda: server.metrics()["pending_encodes"] == 0)
    assert server.metrics()["encodes_total"] - done < 16
