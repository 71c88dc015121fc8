import base64

import pytest

from tests.api.helpers import LINE, SPEECH, assert_refused, b64, listen, sine, sound_file, speak
from tests.api.scripted import FRAME

BATCH = f"{SPEECH}/batch"


def test_items_override_the_defaults_and_fail_alone(client):
    items = [
        {"input": LINE},
        {"input": LINE, "sample_rte": 8000},
        {"text": "Two.", "format": "flac", "extra_params": {"max_new_tokens": 5}, "user": "Ann"},
        "Just text.",
        {"input": LINE, "stream": True},
    ]
    defaults = {"response_format": "pcm", "max_new_tokens": 3, "seed": 1}
    reply = client.post(BATCH, json=defaults | {"items": items})
    body = reply.json()
    results = body["results"]
    assert (body["total"], body["succeeded"], body["failed"]) == (5, 2, 3)
    assert [result["index"] for result in results] == list(range(5))
    assert reply.headers["x-ignored-fields"] == "user"

    first, third = (base64.b64decode(results[index]["audio_data"]) for index in (0, 2))
    assert (len(first), results[0]["media_type"]) == (3 * 2 * FRAME, "audio/pcm")
    assert (len(listen(third)[0]), results[2]["format"]) == (5 * FRAME, "flac")
    assert (results[0]["status"], results[0]["finish_reason"]) == ("success", "length")
    failed = [result["error"]["param"] for result in results if result["status"] == "error"]
    assert failed == ["items.1.sample_rte", "items.3", "items.4.stream"]

    alone = speak(client, **defaults).headers["x-sglang-omni-speech-id"]
    takes = [client.get(f"{SPEECH}/{name}").json() for name in (results[0]["id"], alone)]
    assert takes[0]["vq_codes"] == takes[1]["vq_codes"]


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({}, "items"),
        ({"items": []}, "items"),
        ({"items": [{"input": LINE}] * 33}, "items"),
        ({"items": [{"input": "a" * 90_000}] * 3}, "items"),
        ({"items": [{"input": LINE}], "stream": True}, "stream"),
        ({"items": [{"input": LINE}], "speed": 9}, "speed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_batch_is_refused_whole(client, body, field):
    assert_refused(client.post(BATCH, json=body), field)


def test_a_shared_clip_is_encoded_once_and_long_audio_survives_base64(scripted):
    scripted.backend.script.frames, scripted.backend.script.chunk_frames = 400, 32
    defaults = {"ref_audio": b64(sound_file(sine(pitch=321))), "silence_guard": False}
    reply = scripted.client.post(BATCH, json=defaults | {"items": [{"input": LINE}] * 3})
    audio = {
        base64.b64decode(item["audio_data"], validate=True) for item in reply.json()["results"]
    }
    assert audio == {speak(scripted.client, **defaults).content}
    assert len(scripted.backend.clips) == 1


def test_an_item_that_fails_midway_returns_no_audio(scripted):
    scripted.backend.script.fail_at = 8
    items = [{"input": LINE, "max_new_tokens": 4}, {"input": LINE}]
    good, bad = scripted.client.post(BATCH, json={"items": items}).json()["results"]
    assert (good["status"], bad["status"], bad["error"]["code"]) == ("success", "error", 500)
    assert "audio_data" not in bad
