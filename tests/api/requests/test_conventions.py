"""G.711, and the setting that gives every request OpenAI's defaults."""

import base64
import io

import pytest
import soundfile

from tests.api.helpers import LINE, SPEECH, assert_refused, listen, pitch, speak
from tests.api.scripted import FRAME, MODEL_NAME, PITCH, RATE
from tests.api.sessions import of, spoken

SECONDS = 24 * FRAME / RATE


@pytest.mark.parametrize(
    ("name", "law"), [("ulaw", "ULAW"), ("ulaw_8000", "ULAW"), ("alaw", "ALAW")]
)
def test_g711_is_a_byte_a_sample_at_8_khz_whole_and_streamed(scripted, name, law):
    whole = speak(scripted.client, response_format=name)
    assert (whole.headers["x-sample-rate"], whole.headers["x-bit-depth"]) == ("8000", "8")
    layout = {"format": "RAW", "subtype": law, "samplerate": 8000, "channels": 1}
    samples, _ = soundfile.read(io.BytesIO(whole.content), **layout)
    assert len(samples) == round(8000 * SECONDS)
    assert pitch(samples, 8000) == pytest.approx(PITCH, abs=2)
    assert speak(scripted.client, response_format=name, stream=True).content == whole.content
    messages = spoken(scripted.client, [LINE], response_format=name, stream_audio=True)
    assert b"".join(part["data"] for part in of("audio", messages)) == whole.content


def test_g711_has_one_rate(scripted):
    assert_refused(speak(scripted.client, response_format="ulaw", sample_rate=16000), "sample_rate")
    reply = speak(scripted.client, response_format="alaw", model="tts-1")
    assert reply.headers["x-sample-rate"] == "8000"


def test_the_setting_gives_openais_defaults_to_any_model_name_on_every_route(start):
    client = start(openai_conventions=True).client
    assert listen(speak(client, model=MODEL_NAME).content)[2] == "mp3"
    assert listen(client.post("/v1/tts", json={"text": LINE}).content)[2] == "mp3"
    pcm = speak(client, model=MODEL_NAME, response_format="pcm").content
    assert len(pcm) == 2 * round(24000 * SECONDS)
    batch = client.post(f"{SPEECH}/batch", json={"items": [{"input": LINE, "format": "wav"}]})
    assert listen(base64.b64decode(batch.json()["results"][0]["audio_data"]))[1] == 24000
    assert of("audio.start", spoken(client, [LINE]))[0]["sample_rate"] == 24000
    explicit = speak(client, response_format="pcm", sample_rate=RATE)
    assert len(explicit.content) == 24 * 2 * FRAME
