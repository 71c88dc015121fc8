"""The `openai` SDK, and the default requests of the programs that are built on it."""

import base64

import openai
import pytest

from tests.api.helpers import LINE, LONG_TEXT, SPEECH, events, listen, outcome, speak
from tests.api.scripted import FRAME, RATE


def sdk(client, key="unused"):
    return openai.OpenAI(base_url=str(client.base_url.join("/v1")), api_key=key, max_retries=0)


def seconds(client, reply):
    return outcome(client, reply)["usage"]["completion_tokens"] * FRAME / RATE


def test_the_sdks_default_request_gives_mp3(client):
    with sdk(client) as api:
        reply = api.audio.speech.create(model="tts-1", voice="alloy", input=LINE)
        samples, rate, container = listen(reply.content)
        assert container == "mp3"
        assert len(samples) / rate == pytest.approx(seconds(client, reply.response), abs=0.06)
        assert [model.id for model in api.models.list()]


@pytest.mark.parametrize("fields", [{}, {"stream_format": "sse"}], ids=["audio", "events"])
def test_the_sdks_body_flows_while_it_is_made(client, fields):
    with sdk(client) as api:
        create = api.audio.speech.with_streaming_response.create
        with create(model="gpt-4o-mini-tts", voice="ash", input=LONG_TEXT, **fields) as reply:
            parts = reply.iter_bytes()
            assert next(parts)
            ended = client.get(f"{SPEECH}/{reply.headers['x-sglang-omni-speech-id']}")
            assert ended.status_code == 404


def test_an_openai_voice_is_a_reference_that_later_requests_share(client):
    def prompt_rows(**fields):
        return outcome(client, speak(client, max_new_tokens=3, **fields))["usage"]["prompt_tokens"]

    assert prompt_rows(voice="alloy") == prompt_rows(voice="Alloy") > prompt_rows()


def test_the_sdk_understands_errors(strict):
    key = strict.headers["authorization"].split()[1]
    with sdk(strict, key) as api, pytest.raises(openai.BadRequestError) as refusal:
        api.audio.speech.create(model="tts-1", voice="nobody", input=LINE)
    assert refusal.value.param == "voice"
    with sdk(strict, "wrong") as api, pytest.raises(openai.AuthenticationError):
        api.audio.speech.create(model="tts-1", voice="alloy", input=LINE)


def test_pipecats_request_gives_24_khz_pcm(client):
    request = {"model": "gpt-4o-mini-tts", "voice": "alloy", "response_format": "pcm"}
    with sdk(client) as api:
        create = api.audio.speech.with_streaming_response.create
        with create(input=LINE, instructions="Be warm.", speed=1.0, **request) as reply:
            assert len(reply.read()) / 2 == pytest.approx(24000 * seconds(client, reply), abs=1)


def test_an_explicit_rate_wins_over_openais(client):
    fields = {"model": "tts-1", "response_format": "pcm", "max_new_tokens": 4}
    assert len(speak(client, sample_rate=RATE, **fields).content) == 4 * 2 * FRAME


def test_livekits_request_gives_mp3_in_events(client):
    request = {"model": "gpt-4o-mini-tts", "voice": "ash", "response_format": "mp3", "speed": 1.0}
    with sdk(client) as api:
        create = api.audio.speech.with_streaming_response.create
        with create(input=LINE, stream_format="sse", **request) as reply:
            *deltas, done = events(reply.iter_lines())
    samples, rate, _ = listen(b"".join(base64.b64decode(delta["audio"]) for delta in deltas))
    assert len(samples) / rate == pytest.approx(seconds(client, reply), abs=0.06)
    assert min(done["usage"]["input_tokens"], done["usage"]["output_tokens"]) > 0


def test_open_webuis_first_choices_give_mp3(client):
    model = client.get("/v1/audio/models").json()["models"][0]["id"]
    voice = client.get("/v1/audio/voices").json()["voices"][0]["id"]
    reply = client.post(SPEECH, json={"model": model, "voice": voice, "input": LINE})
    assert listen(reply.content)[2] == "mp3"
