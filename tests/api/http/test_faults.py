"""Callers that leave or stall, a pipeline that fails, and the metrics that show it."""

import asyncio
import contextlib
import http.client
import re

import httpx
import pytest

from sglang_drama3.api.metrics import Playback
from sglang_drama3.errors import OverloadedError
from tests.api.helpers import (
    LINE,
    LONG_TEXT,
    SPEECH,
    assert_refused,
    events,
    metric,
    outcome,
    raw_request,
    speak,
)
from tests.api.scripted import wait_until


def is_idle(client):
    return metric(client, "open_requests") == metric(client, "running_takes") == 0


def drop_takes(client):
    """Call it again and again, since a reply may be between two takes."""
    try:
        client.post("/pause_generation", json={"mode": "abort"}).raise_for_status()
    finally:
        client.post("/continue_generation", json={}).raise_for_status()


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (SPEECH, {}),
        (SPEECH, {"stream": True}),
        (SPEECH, {"stream_format": "sse", "response_format": "mp3"}),
        (f"{SPEECH}/batch", {"items": [{}], "response_format": "opus"}),
    ],
    ids=["whole", "stream", "events", "batch"],
)
def test_a_disconnect_frees_the_slot(client, path, body):
    wait_until(lambda: is_idle(client))
    cancelled = metric(client, "requests_total", finish_reason="cancelled")
    frames = metric(client, "frames_total")
    with raw_request(client, {"input": LONG_TEXT} | body, path):
        wait_until(lambda: metric(client, "frames_total") > frames)
    wait_until(lambda: is_idle(client))
    assert metric(client, "requests_total", finish_reason="cancelled") == cancelled + 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_while_queued_frees_the_place(scripted, stream):
    scripted.backend.script.hold_at = 0
    with raw_request(scripted.client, {"input": LINE, "stream": stream}):
        wait_until(lambda: scripted.backend.running == 1)
    wait_until(lambda: is_idle(scripted.client))


def test_a_reader_that_stops_is_held_back_and_then_cut_off(strict):
    timeouts, frames = metric(strict, "reader_timeouts_total"), metric(strict, "frames_total")
    with raw_request(strict, {"input": LONG_TEXT, "stream": True}) as connection:
        received = connection.recv(1000)
        speech_id = re.search(rb"speech-id: (\S+)", received)[1].decode()
        wait_until(lambda: metric(strict, "reader_timeouts_total") == timeouts + 1, 200)
        wait_until(lambda: is_idle(strict))
        with contextlib.suppress(ConnectionResetError):
            while part := connection.recv(65536):
                received += part
    assert not received.endswith(b"\r\n0\r\n\r\n")  # which would mark a complete body
    assert strict.get(f"{SPEECH}/{speech_id}").json()["status"] == "cancelled"
    assert metric(strict, "frames_total") - frames < 400  # the whole text has 6,000


def test_a_reader_that_pauses_loses_nothing(client):
    wait_until(lambda: is_idle(client))
    before = metric(client, "frames_total")
    body = {"input": LONG_TEXT[:3200], "stream": True, "seed": 1, "max_new_tokens": 24}
    with raw_request(client, body) as connection:
        reply = http.client.HTTPResponse(connection)
        reply.begin()
        # No new chunk of text starts while 10 s of audio are unread.
        wait_until(lambda: metric(client, "frames_total") - before > 215, 300)
        wait_until(lambda: metric(client, "running_takes") == 0)
        made_while_paused = metric(client, "frames_total") - before
        size = len(reply.read())
    found = outcome(client, reply)
    assert made_while_paused < found["usage"]["completion_tokens"] == size // 4096
    assert found["status"] == "completed"


def test_a_stalled_reader_of_a_whole_file_is_cut_off(start):
    server = start(reader_timeout_s=0.1)
    server.backend.script.frames = 1000
    with raw_request(server.client, {"input": LINE, "silence_guard": False}):
        wait_until(lambda: metric(server.client, "reader_timeouts_total") == 1)
        wait_until(lambda: len(server.uvicorn.server_state.connections) == 1)  # the metrics' own


@pytest.mark.parametrize("name", ["pcm", "wav", "mp3"])
def test_a_failure_midway_breaks_the_stream_and_is_recorded(scripted, name):
    scripted.backend.script.fail_at = 8
    body = {"input": LINE, "stream": True, "response_format": name}
    with (
        scripted.client.stream("POST", SPEECH, json=body) as reply,
        pytest.raises(httpx.RemoteProtocolError),
    ):
        reply.read()
    found = outcome(scripted.client, reply)
    assert (found["status"], found["finish_reason"]) == ("failed", None)
    assert found["error"] == "the vocoder died"


@pytest.mark.parametrize("fail_at", [None, 8])
def test_under_http_1_0_only_a_complete_stream_ends_cleanly(scripted, fail_at):
    scripted.backend.script.fail_at = fail_at
    ending = pytest.raises(ConnectionResetError) if fail_at else contextlib.nullcontext()
    body = {"input": LINE, "stream": True}
    with raw_request(scripted.client, body, version="1.0") as connection, ending:
        received = b"".join(iter(lambda: connection.recv(65536), b""))
        assert len(received.partition(b"\r\n\r\n")[2]) == 24 * 4096


@pytest.mark.slow
@pytest.mark.parametrize("strict", ["real"], indirect=True)
@pytest.mark.parametrize("stream_format", ["audio", "sse"])
def test_a_take_that_the_engine_drops_fails_visibly(strict, stream_format):
    body = {"input": LONG_TEXT, "stream_format": stream_format}
    with (
        strict.stream("POST", SPEECH, json=body) as reply,
        pytest.raises(httpx.RemoteProtocolError),
    ):
        for _ in reply.iter_raw():
            drop_takes(strict)
    assert outcome(strict, reply)["status"] == "failed"
    assert speak(strict, max_new_tokens=3).status_code == 200


@pytest.mark.slow
@pytest.mark.parametrize("strict", ["real"], indirect=True)
def test_under_http_1_0_a_take_that_the_engine_drops_resets_the_connection(strict):
    body = {"input": LONG_TEXT, "stream": True}
    with raw_request(strict, body, version="1.0") as connection:
        assert connection.recv(12).endswith(b"200")
        with pytest.raises(ConnectionResetError):
            while connection.recv(65536):
                drop_takes(strict)
    with raw_request(strict, body | {"input": LINE, "max_new_tokens": 3}, version="1.0") as whole:
        received = b"".join(iter(lambda: whole.recv(65536), b""))
    assert len(received.partition(b"\r\n\r\n")[2]) == 3 * 4096


def test_a_failure_midway_sends_an_error_event_and_breaks_the_body(scripted):
    scripted.backend.script.fail_at = 8
    lines = []
    with (
        scripted.client.stream("POST", SPEECH, json={"input": LINE, "stream_format": "sse"}) as sse,
        pytest.raises(httpx.RemoteProtocolError),
    ):
        lines.extend(sse.iter_lines())
    assert [event["type"] for event in events(lines)] == ["speech.audio.delta"] * 2 + ["error"]


@pytest.mark.parametrize(
    ("error", "status"), [(None, 500), (OverloadedError("full"), 503), (KeyError("private"), 500)]
)
@pytest.mark.parametrize(
    ("fields", "frame"), [({}, 8), ({"stream": True}, 0), ({"stream_format": "sse"}, 0)]
)
def test_a_failure_before_any_byte_has_its_status(scripted, error, status, fields, frame):
    scripted.backend.script.fail_at, scripted.backend.script.error = frame, error
    reply = speak(scripted.client, **fields)
    assert "private" not in assert_refused(reply, None, status)
    assert ("retry-after" in reply.headers) == (status == 503)
    assert outcome(scripted.client, reply)["status"] == "failed"


def test_an_unhealthy_server_says_so_and_finishes_open_streams(scripted):
    scripted.backend.script.hold_at = 4
    with scripted.client.stream("POST", SPEECH, json={"input": LINE, "stream": True}) as reply:
        scripted.healthy = False
        health = scripted.client.get("/health")
        assert (health.status_code, "healthy" in health.text) == (503, False)
        assert_refused(speak(scripted.client), None, 503)
        scripted.backend.script.hold_at = None
        assert len(reply.read()) == 24 * 4096


async def test_running_streams_get_turns_during_a_burst(start):
    service, order = start().app.state.service, []

    async def arrive():
        await service.wait_turn()
        order.append("new")

    async def stream():
        for _ in range(20):
            order.append("chunk")
            await asyncio.sleep(0)

    await asyncio.gather(*(arrive() for _ in range(10)), stream())
    assert "new new" not in " ".join(order)


def test_metrics_count_what_happened(client):
    series = [
        ("requests_total", {"finish_reason": "length"}),
        ("delivered_frames_total", {}),
        ("first_audio_seconds_count", {}),
        ("worst_underrun_seconds_count", {}),
        ("real_time_factor_count", {}),
    ]
    wait_until(lambda: is_idle(client))
    before = [metric(client, name, **labels) for name, labels in series]
    speak(client, stream=True, max_new_tokens=4)
    speak(client, max_new_tokens=5)
    speak(client, speed=9)
    after = [metric(client, name, **labels) for name, labels in series]
    assert [new - old for new, old in zip(after, before, strict=True)] == [2, 9, 1, 1, 2]
    assert metric(client, "http_errors_total", status="400") >= 1
    assert (metric(client, "queued_takes"), metric(client, "pipeline_up")) == (0, 1)


@pytest.mark.slow
def test_metrics_show_the_engines_cache_and_pools(server):
    assert server.metrics().keys() >= {
        "cache_hits_total",
        "cached_rows_total",
        "free_slots",
        "slots",
        "used_snapshots",
    }


def test_metrics_count_underruns_and_guard_events(start):
    server = start()
    script = server.backend.script
    script.frames, script.chunk_frames, script.pause_s = 3, 1, 0.1  # a frame plays for 46 ms
    speak(server.client, stream=True, silence_guard=False)
    assert metric(server.client, "underruns_total") >= 1
    script.frames = 0
    assert speak(server.client).status_code == 500
    assert metric(server.client, "guard_events_total", kind="empty", action="redrawn") == 6


def test_a_listener_runs_dry_only_when_the_audio_has_played(monkeypatch):
    arrivals = iter([0.1, 0.5, 1.6, 1.7])
    playback = Playback(since=0.0)
    with monkeypatch.context() as patch:
        patch.setattr("sglang_drama3.api.metrics.perf_counter", lambda: next(arrivals))
        for _ in range(4):
            playback.hear(0.5)
    assert (playback.first_audio_s, playback.underruns) == (0.1, 1)
    assert playback.worst_gap_s == pytest.approx(0.5)


def test_metrics_outlive_the_pipeline(start):
    server = start()
    server.backend.script.fail_at = 0
    assert (metric(server.client, "pipeline_up"), metric(server.client, "open_requests")) == (0, 0)
