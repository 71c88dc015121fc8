"""Fish's protocol, message by message. tests/clients runs its real clients."""

import asyncio

import aiohttp
import msgpack
import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.api.helpers import LINE, LONG_TEXT, assert_refused, listen, metric, sound_file, upload
from tests.api.scripted import FRAME, RATE, tone, wait_until
from tests.api.sessions import heard_frames

CLIP = {"audio": sound_file(), "text": "A clip."}
CLIP_FRAMES = 11
EVERY_FIELD = {
    "text": LINE,
    "reference_id": None,
    "references": [CLIP],
    "format": "pcm",
    "sample_rate": None,
    "mp3_bitrate": 64,
    "opus_bitrate": -1000,
    "top_p": 0.7,
    "temperature": 0.6,
    "max_new_tokens": 1024,
    "prosody": {"speed": 1.0, "volume": 0, "normalize_loudness": True},
    "chunk_length": 200,
    "min_chunk_length": 50,
    "condition_on_previous_chunks": True,
    "normalize": True,
    "latency": "balanced",
    "repetition_penalty": 1.2,
    "early_stop_threshold": 1.0,
    "language": "en",
    "features": ["quality-guard"],
}


def post(client, body=None, **fields):
    body = msgpack.packb({"text": LINE} | fields) if body is None else body
    return client.post("/v1/tts", content=body, headers={"Content-Type": "application/msgpack"})


def live(client, **options):
    address = f"ws://{client.base_url.netloc.decode()}/v1/tts/live"
    return connect(address, close_timeout=0.1, **options)


def send(socket, event, **fields):
    socket.send(msgpack.packb({"event": event} | fields))


def receive(socket):
    return msgpack.unpackb(socket.recv(120))


def turn(socket, *texts, **request):
    send(socket, "start", request={"text": ""} | request)
    for text in texts:
        send(socket, "text", text=text)
        send(socket, "flush")
    send(socket, "stop")
    parts = []
    while (message := receive(socket))["event"] == "audio":
        parts.append(message["audio"])
    assert message == {"event": "finish", "reason": "stop"}
    return b"".join(parts)


def test_every_field_is_honoured_or_named_as_ignored(scripted):
    reply = post(scripted.client, **EVERY_FIELD)
    assert reply.content == tone(24).tobytes()
    assert set(reply.headers["x-ignored-fields"].split(", ")) == {
        *("chunk_length", "min_chunk_length", "condition_on_previous_chunks", "normalize"),
        *("latency", "repetition_penalty", "early_stop_threshold", "features"),
        "prosody.normalize_loudness",
    }
    [take] = scripted.backend.takes
    assert (take.sampling.temperature, take.sampling.top_p, take.stream) == (0.6, 0.7, True)
    assert heard_frames(take) == CLIP_FRAMES


def test_messagepack_gets_fishs_defaults_and_json_keeps_ours(client):
    packed, plain = post(client), client.post("/v1/tts", json={"text": LINE})
    assert listen(packed.content)[1:] == (RATE, "mp3") and "content-length" not in packed.headers
    assert listen(plain.content)[1:] == (RATE, "wav") and "content-length" in plain.headers
    assert post(client, format="opus").headers["x-sample-rate"] == "48000"


def test_prosody_sets_the_pace_and_the_level(scripted):
    reply = post(scripted.client, format="pcm", prosody={"speed": 2, "volume": -6})
    samples = np.frombuffer(reply.content, np.int16)
    assert len(samples) == 12 * FRAME
    assert samples.max() == pytest.approx(4010, rel=0.02)


@pytest.mark.parametrize(
    ("name", "low", "high"), [("mp3", 64, 192), ("opus", 24000, 64000), ("opus", 24, 64)]
)
def test_a_bitrate_sets_the_size(scripted, name, low, high):
    small, large = (
        len(post(scripted.client, format=name, **{f"{name}_bitrate": rate}).content)
        for rate in (low, high)
    )
    assert large > 1.5 * small


def test_zeros_that_fishs_clients_allow_are_taken(scripted):
    post(scripted.client, top_p=0.0, temperature=0.0, max_new_tokens=0).raise_for_status()
    [take] = scripted.backend.takes
    assert 0 < take.sampling.top_p < 1e-3 and take.max_frames > 24


def test_item_n_of_a_list_plays_speaker_n(start):
    server, text = start(), "<|speaker:0|> One. <|speaker:1|> Two."
    for name in ("anna", "ben"):
        upload(server.client, name, ref_text=f"This is {name}.").raise_for_status()
    cast = [{"voice": "ben", "speaker": 0}, {"voice": "anna", "speaker": 1}]
    post(server.client, text=text, reference_id=["ben", "anna"])
    post(server.client, text=text, references=cast)
    post(server.client, text=text, references=[[CLIP], [CLIP]])
    post(server.client, text=text, references=[CLIP | {"speaker": n} for n in (0, 1)])
    prompts = [take.prompt.rows.tolist() for take in server.backend.takes]
    assert prompts[0] == prompts[1] != prompts[2] == prompts[3]


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"text": b"bytes"}, "input"),
        ({"reference_id": "nobody"}, "voice"),
        ({"reference_id": [1]}, "reference_id"),
        ({"references": [[CLIP], CLIP]}, "references"),
        ({"references": [{"audio": b"noise", "text": "Hi."}]}, "references[0].audio"),
        ({"prosody": {"volume": 90}}, "prosody.volume"),
        ({"prosody": {"speed": 2}, "speed": 1}, "prosody.speed"),
        ({"prosody": 3}, "prosody"),
        ({"format": "opus", "opus_bitrate": 1}, "opus_bitrate"),
        ({"temperature": float("nan")}, "temperature"),
        ({"seed": msgpack.ExtType(1, b"")}, "seed"),
        ({"sample_rte": 8000}, "sample_rte"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named_where_fishs_sdk_looks(scripted, fields, field):
    reply = post(scripted.client, **fields)
    assert assert_refused(reply, field) == reply.json()["message"]
    with live(scripted.client) as socket:
        send(socket, "start", request=fields)
        assert receive(socket)["param"] == field
        assert receive(socket)["reason"] == "error"


def test_messagepack_has_the_bounds_of_json(scripted):
    assert "values" in assert_refused(post(scripted.client, b"\xdd\x7f\xff\xff\xff"), "body")
    assert_refused(post(scripted.client, text="a" * 100_001), "input")


def test_both_routes_need_the_key_and_are_counted(strict):
    wrong = {"Authorization": "Bearer wrong"}
    assert strict.post("/v1/tts", headers=wrong).status_code == 401
    with pytest.raises(InvalidStatus, match="401"):
        live(strict, additional_headers=wrong)
    before = metric(strict, "delivered_frames_total")
    pcm = post(strict, format="pcm").content
    with live(strict, additional_headers={"Authorization": strict.headers["authorization"]}) as ws:
        pcm += turn(ws, LINE, format="pcm")
    assert metric(strict, "delivered_frames_total") - before == len(pcm) / 2 / FRAME > 0


@pytest.mark.parametrize("name", ["wav", "mp3", "opus"])
def test_each_turn_of_a_socket_is_one_file(scripted, name):
    with live(scripted.client) as socket:
        for count in (3, 1):
            samples, rate, _ = listen(turn(socket, *[LINE] * count, format=name))
            assert len(samples) / rate == pytest.approx(count * 24 * FRAME / RATE, abs=0.06)


def test_a_turn_may_be_empty_or_have_its_text_in_the_start(scripted):
    with live(scripted.client) as socket:
        assert turn(socket, " ", format="pcm") == b""
        assert turn(socket, **EVERY_FIELD) == tone(24).tobytes()


def test_a_flush_gives_every_sample_and_leaves_the_turn_open(scripted):
    with live(scripted.client) as socket:
        send(socket, "start", request={"format": "pcm", "sample_rate": 22050})
        for _ in range(2):
            send(socket, "text", text="no full stop")
            send(socket, "flush")
            sizes = []
            while sum(sizes) < 24 * FRAME:
                sizes.append(len(receive(socket)["audio"]))
            assert sum(sizes) == 24 * FRAME and not any(size % 2 for size in sizes)


def test_a_caller_who_names_no_voice_gets_the_same_one_on_its_next_socket(scripted):
    prompts = []
    for _ in range(2):
        with live(scripted.client) as socket:
            turn(socket, LINE, format="pcm")
        prompts.append(scripted.backend.takes[-1].prompt.rows)
    assert np.array_equal(*prompts) and heard_frames(scripted.backend.takes[-1])


def test_closing_the_socket_aborts_even_after_stop(client):
    before = metric(client, "requests_total", finish_reason="cancelled")
    with live(client) as socket:
        send(socket, "start", request={"text": LONG_TEXT, "format": "pcm"})
        send(socket, "stop")
        assert receive(socket)["event"] == "audio"
    wait_until(lambda: metric(client, "open_requests") == metric(client, "running_takes") == 0)
    assert metric(client, "requests_total", finish_reason="cancelled") == before + 1


async def test_a_pooled_socket_stays_open_though_it_neither_sends_nor_answers_pings(start):
    server = start(reader_timeout_s=0.5)
    config = server.uvicorn.config
    config.ws_ping_interval /= 100
    config.ws_ping_timeout = config.ws_ping_timeout and config.ws_ping_timeout / 100
    async with aiohttp.ClientSession() as client:
        socket = await client.ws_connect(f"{server.url}/v1/tts/live")
        await asyncio.sleep(1)  # aiohttp, which LiveKit uses, answers only while it reads
        await socket.send_bytes(msgpack.packb({"event": "start", "request": {"text": "Hi. Go."}}))
        assert msgpack.unpackb(await socket.receive_bytes())["event"] == "audio"


@pytest.mark.parametrize(
    ("messages", "field"),
    [
        (["{}"], "body"),
        ([b"\xc1"], "body"),
        ([{"event": []}], "event"),
        ([{"event": "text", "text": "Hi."}], "event"),
        ([{"event": "start"}], "request"),
        ([{"event": "start", "request": {}}] * 2, "event"),
        ([{"event": "start", "request": {}}, {"event": "text", "text": 1}], "text"),
    ],
)
def test_a_bad_message_ends_the_session_with_its_cause(scripted, messages, field):
    with live(scripted.client) as socket:
        for message in messages:
            socket.send(msgpack.packb(message) if isinstance(message, dict) else message)
        error, finish = receive(socket), receive(socket)
        assert (error["param"], finish["event"], finish["reason"]) == (field, "finish", "error")
        with pytest.raises(ConnectionClosed):
            receive(socket)


def test_a_failure_midway_is_no_normal_finish(scripted):
    scripted.backend.script.fail_at = 8
    with live(scripted.client) as socket:
        send(socket, "start", request={"text": LINE, "format": "pcm", "references": [CLIP]})
        send(socket, "stop")
        while (message := receive(socket))["event"] != "finish":
            pass
    assert message["reason"] == "error" and "vocoder" in message["message"]
