"""Keys, origins, closed routes and limits."""

import asyncio
import contextlib
import json
import subprocess
import sys

import aiohttp
import httpx
import pytest

from tests.api.helpers import (
    LINE,
    LONG_TEXT,
    SPEECH,
    VOICES,
    assert_refused,
    metric,
    raw_request,
    speak,
    upload,
)
from tests.api.scripted import wait_until


def test_the_key_covers_every_route_but_health(strict):
    paths = strict.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    routes += [("get", "/openapi.json"), ("get", "/docs"), ("get", f"{VOICES}?names_only=true")]
    assert len(routes) > 12
    with httpx.Client(base_url=strict.base_url) as stranger:
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": b"Bearer \xff"}):
            for method, path in routes:
                reply = stranger.request(method, path, headers=headers)
                assert reply.status_code == (200 if path == "/health" else 401), path
        assert "healthy" in stranger.get("/health").text


def test_the_routers_query_alone_can_be_made_public(start):
    client = start(api_key="secret", public_voice_names=True).client
    assert client.get(f"{VOICES}?names_only=true").json() == {"uploaded_voice_names": []}
    assert client.post(f"{VOICES}?names_only=true").status_code == 401
    for query in ("", "?names_only=true&names_only=false"):
        assert client.get(VOICES + query).status_code == 401


@pytest.mark.parametrize(
    "path", ["/generate", "/v1/chat/completions", "/pause_generation", "/start_profile"]
)
def test_routes_past_the_limits_are_closed(client, path):
    assert_refused(client.post(path, json={}), None, 404)


@pytest.mark.parametrize(("enabled", "status"), [(False, 404), (True, 200)])
def test_an_admin_route_answers_only_when_enabled(start, enabled, status):
    server = start(admin_routes=enabled)
    server.app.post("/pause_generation")(lambda: "paused")
    assert server.client.post("/pause_generation").status_code == status


@pytest.mark.parametrize("path", ["/health", "/v1/models", VOICES, "/docs"])
def test_head_is_answered_as_get(client, path):
    head, get = client.head(path), client.get(path)
    assert (head.status_code, head.content) == (200, b"")
    assert head.headers["content-length"] == get.headers["content-length"]


def test_head_of_health_needs_no_key_and_fails_with_the_server(start):
    server = start(api_key="secret")
    assert [server.client.head(path).status_code for path in ("/health", VOICES)] == [200, 401]
    server.healthy = False
    assert server.client.head("/health").status_code == 503


def test_a_wrong_method_gets_the_common_error_shape(client):
    reply = client.get(SPEECH)
    assert_refused(reply, None, 405)
    assert reply.headers["allow"] == "POST"


def test_a_web_page_can_read_every_header(client):
    body = {"input": LINE, "max_new_tokens": 3, "language": "en"}
    reply = client.post(SPEECH, json=body, headers={"Origin": "https://any.example"})
    exposed = set(reply.headers["access-control-expose-headers"].lower().split(", "))
    assert exposed >= {name for name in reply.headers if name.startswith("x-")}


def test_origins_can_be_limited_and_a_preflight_needs_no_key(strict):
    asking = {"Origin": "https://studio.example", "Access-Control-Request-Method": "POST"}
    preflight = httpx.options(strict.base_url.join(SPEECH), headers=asking).raise_for_status()
    assert preflight.headers["access-control-allow-credentials"] == "true"
    assert strict.get(VOICES, headers={"Origin": "https://studio.example"}).status_code == 200
    assert strict.get(VOICES, headers={"Origin": "https://other.example"}).status_code == 403


def test_by_default_only_a_local_page_can_change_voices(client):
    def page(origin):
        return httpx.Client(base_url=client.base_url, headers={"Origin": origin}, timeout=300)

    with page("http://localhost:3000") as local, page("http://localhost.example") as foreign:
        upload(local, "paged").raise_for_status()
        assert_refused(upload(foreign, "paged"), None, 403)
        assert_refused(foreign.delete(f"{VOICES}/paged"), None, 403)
        assert "access-control-allow-credentials" not in foreign.get(VOICES).headers
        speak(foreign, voice="paged", max_new_tokens=3).raise_for_status()
        local.delete(f"{VOICES}/paged").raise_for_status()


@pytest.mark.parametrize(
    ("settings", "status"),
    [({}, 403), ({"api_key": "k"}, 200), ({"allowed_origins": ["*", "https://a.example"]}, 200)],
)
def test_a_key_or_its_name_lets_a_page_change_the_server(start, settings, status):
    server = start(admin_routes=True, **settings)
    server.app.post("/pause_generation")(lambda: "paused")
    server.client.headers.update({"Origin": "https://a.example", "Authorization": "Bearer k"})
    assert upload(server.client, "paged").status_code == status
    assert server.client.post("/pause_generation").status_code == status


def test_every_reply_has_an_id_and_echoes_the_callers(client):
    body, headers = {"input": LINE, "max_new_tokens": 3}, {"X-Request-Id": "trace-7"}
    bodies = [body, body | {"stream": True}, body | {"stream_format": "sse"}, {}]
    replies = [client.post(SPEECH, json=each, headers=headers) for each in bodies]
    assert {reply.headers["x-request-id"] for reply in replies} == {"trace-7"}
    assert len({reply.headers["x-sglang-omni-speech-id"] for reply in replies}) == 4
    long = client.get("/health", headers={"X-Request-Id": "x" * 5000})
    assert long.headers["x-request-id"] == long.headers["x-sglang-omni-speech-id"]


@pytest.mark.parametrize("path", [SPEECH, VOICES])
def test_a_large_body_is_refused_before_it_is_sent(client, path):
    with raw_request(client, b"", path, length=150_000_000) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_body_that_states_no_length_is_limited_too(strict):
    endless = (b" " * 65536 for _ in range(20))
    assert_refused(strict.post(SPEECH, content=endless), "body", 413)


def padded(size, **fields):
    return json.dumps({"input": LINE, "max_new_tokens": 3} | fields).encode().ljust(size)


def test_the_sum_of_bodies_is_limited_and_small_ones_still_pass(strict):
    large = padded(600_000)
    for _ in range(20):  # on a busy machine, the stalled caller may be cut off too soon
        wait_until(lambda: metric(strict, "open_requests") == 0)
        with raw_request(strict, padded(1_040_000), length=1_040_001):
            small = strict.post(SPEECH, content=padded(100_000))
            refusals = [strict.post(SPEECH, content=body) for body in (large, iter([large]))]
        assert small.status_code == 200
        if not any(refusal.is_success for refusal in refusals):
            break
    for refusal in refusals:
        assert "large" in assert_refused(refusal, None, 503)
        assert int(refusal.headers["retry-after"]) >= 1
    wait_until(lambda: metric(strict, "open_requests") == 0)
    assert strict.post(SPEECH, content=padded(1 << 20)).status_code == 200


def test_a_running_stream_no_longer_counts_its_body(start):
    server = start(max_body_bytes=1 << 20, max_total_body_bytes=1 << 20)
    server.backend.script.hold_at = 4
    with raw_request(server.client, padded(1 << 20, stream=True, max_new_tokens=8)):
        wait_until(lambda: server.backend.running == 1)
        assert server.client.post(SPEECH, content=padded(1 << 20)).status_code == 200


def test_a_body_that_stops_coming_is_timed_out(strict):
    with raw_request(strict, b'{"input"', length=100) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_a_full_server_refuses_at_once_and_recovers(strict):
    for _ in range(20):  # on a busy machine, the idle callers may be cut off too soon
        wait_until(lambda: metric(strict, "open_requests") == 0)
        with contextlib.ExitStack() as callers:
            for _ in range(3):
                body = {"input": LONG_TEXT[:5000], "stream": True}
                assert callers.enter_context(raw_request(strict, body)).recv(12).endswith(b"200")
            refusal, health = speak(strict, max_new_tokens=3), strict.get("/health")
        if not refusal.is_success:
            break
    assert_refused(refusal, None, 503)
    assert int(refusal.headers["retry-after"]) >= 1
    assert health.status_code == 200
    wait_until(lambda: metric(strict, "open_requests") == 0)
    assert speak(strict, max_new_tokens=3).status_code == 200


async def test_three_hundred_streams_at_once_all_finish(client):
    async def stream(seed):
        body = {"input": "Hi.", "stream": True, "max_new_tokens": 3, "seed": seed}
        async with session.post(str(client.base_url.join(SPEECH)), json=body) as reply:
            return reply.status, len(await reply.read())

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        assert set(await asyncio.gather(*map(stream, range(300)))) == {(200, 3 * 4096)}


def test_each_item_of_a_batch_takes_a_place(start):
    server = start(max_requests=3)
    server.backend.script.hold_at = 0
    with raw_request(server.client, {"items": [{"input": LINE}] * 3}, f"{SPEECH}/batch"):
        wait_until(lambda: server.backend.running == 3)
        assert speak(server.client).status_code == 503


@pytest.mark.slow
def test_the_front_end_imports_no_heavy_library():
    code = "import sys, sglang_drama3.api.app; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], check=True, capture_output=True, text=True
    )
    assert not {"torch", "sglang", "sglang_omni", "av", "soxr"} & set(loaded.stdout.split())
