"""How `max_requests` counts the two lanes."""

from contextlib import ExitStack

from tests.api.helpers import LINE, SPEECH, VOICES, metric, raw_request, speak
from tests.api.sessions import session
from tests.servers import wait_until

BATCH = f"{SPEECH}/batch"
TWO_CHUNKS = {"input": f"{LINE} " * 15, "parallel_chunks": 2, "ref_audio_codes": [[1]] * 10}


def test_bulk_that_fills_the_server_locks_no_live_caller_out(start):
    server = start(max_requests=4)
    client, backend = server.client, server.backend
    held, backend.script.hold_at = backend.script, 0
    with (
        raw_request(client, {"items": [{"input": LINE}] * 2}, BATCH),
        raw_request(client, TWO_CHUNKS),
    ):
        wait_until(lambda: backend.running == 4)
        backend.reset()  # later takes are not held
        for bulk in ({}, {"stream": True, "priority": "bulk"}):
            assert speak(client, **bulk).status_code == 503
        assert client.post(BATCH, json={"items": [{"input": LINE}]}).status_code == 503
        assert client.post(VOICES, json={}).status_code == 503

        for live in ({"stream": True}, {"priority": "live"}, {"stream": True} | TWO_CHUNKS):
            assert speak(client, **live).status_code == 200
        urgent = client.post(BATCH, json={"priority": "live", "items": [{"input": LINE}]})
        assert urgent.json()["succeeded"] == 1
        with ExitStack() as calls:
            for _ in range(4):
                calls.enter_context(session(client))
            assert speak(client, stream=True).status_code == 503
        held.hold_at = None
    wait_until(lambda: metric(client, "open_requests") == 0)
