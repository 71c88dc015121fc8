"""Any field of any route may hold any value: the caller gets audio or a refusal, never a 500."""

import contextlib
import logging
import random

import msgpack
import orjson
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from sglang_drama3.api.requests.edits import DecodeRequest, InfillRequest
from sglang_drama3.api.requests.fish import FishRequest
from sglang_drama3.api.requests.models import SessionConfig, SpeechRequest
from sglang_drama3.api.requests.voices import NewVoice
from tests.api.helpers import SPEECH, VOICES, codes, sound_file

CASES = 40
_PLAIN = [None, True, 0, -1, 3, 2**63, 0.5, 1e-300, 1e308, "", " ", "\0", "[", "<|speaker:1|>"]
_NESTED = [[], [[]], [None], ["a", 1], [{}], [[{}]], {}, {"id": []}, {"speed": "a"}, [[2**40]] * 10]
_BINARY = [b"", b"\xff", sound_file(), float("nan"), msgpack.ExtType(1, b""), msgpack.Timestamp(0)]
ODD = [*_PLAIN, *_NESTED, *_BINARY, [{"audio": b"a", "text": b"a"}]]
TAKE = {"vq_codes": codes(), "format": "pcm"}
LINE = {"text": "Hi.", "format": "pcm"}


def odd_bodies(model, good):
    rng, names = random.Random(0), sorted({*model.model_fields, *model.spellings})
    return [good | {rng.choice(names): rng.choice(ODD)} for _ in range(CASES)]


@pytest.fixture
def server(scripted, caplog):
    scripted.backend.script.frames = 4
    yield scripted
    assert [r.getMessage() for r in caplog.get_records("call") if r.levelno >= logging.ERROR] == []


@pytest.mark.parametrize(
    ("path", "model", "good"),
    [
        (SPEECH, SpeechRequest, LINE),
        (f"{SPEECH}/batch", SpeechRequest, {"items": [LINE]}),
        ("/v1/tts", FishRequest, LINE),
        ("/v1/audio/decode", DecodeRequest, TAKE),
        ("/v1/audio/infill", InfillRequest, TAKE | {"transcript": "Hi.", "prefix_frames": 2}),
        (VOICES, NewVoice, {"name": "odd", "take_id": "gone"}),
    ],
)
def test_requests(server, path, model, good):
    headers = {"content-type": "application/msgpack"}
    for body in odd_bodies(model, good):
        reply = server.client.post(path, content=msgpack.packb(body), headers=headers)
        assert reply.status_code in (200, 400), (body, reply.text)


def converse(server, path, messages, is_last):
    """The server must answer, whether or not it goes on."""
    with connect(f"ws://127.0.0.1:{server.port}{path}") as socket:
        with contextlib.suppress(ConnectionClosed):
            for message in messages:
                socket.send(message)
        while not is_last(socket.recv(60)):
            pass


def test_sessions(server):
    def is_last(message):
        return isinstance(message, str) and orjson.loads(message)["type"] in ends

    ends = "error", "session.done"
    for config in odd_bodies(SessionConfig, {"type": "session.config"}):
        messages = config, {"type": "input.text", "text": "Hi."}, {"type": "input.done"}
        packed = [orjson.dumps(message, default=repr).decode() for message in messages]
        converse(server, f"{SPEECH}/stream", packed, is_last)


def test_fishs_sessions(server):
    for request in odd_bodies(FishRequest, LINE):
        messages = {"event": "start", "request": request}, {"event": "stop"}
        converse(server, "/v1/tts/live", map(msgpack.packb, messages), lambda m: b"finish" in m)
