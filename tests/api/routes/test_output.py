"""Formats, rates and speed; whole, streamed and as events."""

import base64
import io
import threading

import numpy as np
import psutil
import pytest
import soundfile
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_drama3.audio import encode
from sglang_drama3.audio.effects import Resampler, Stretcher
from sglang_drama3.audio.formats import FORMATS, wav_header
from tests.api.conftest import connect
from tests.api.helpers import (
    LINE,
    SPEECH,
    assert_refused,
    events,
    listen,
    outcome,
    pitch,
    speak,
)
from tests.api.scripted import FRAME, PITCH, RATE, tone

CONTAINERS = {"wav": "wav", "mp3": "mp3", "opus": "ogg", "flac": "flac", "aac": "aac"}


def pcm(reply):
    return np.frombuffer(reply.content, "<i2").astype(float)


def test_whole_wav_has_a_44_byte_header_and_the_benchmarks_headers(client):
    reply = speak(client, model="fishaudio/drama-3", response_format="wav", max_new_tokens=2048)
    frames = int(reply.headers["x-completion-tokens"])
    assert reply.headers["content-type"] == "audio/wav"
    assert len(reply.content) == int(reply.headers["content-length"]) == 44 + 2 * FRAME * frames
    info = soundfile.info(io.BytesIO(reply.content))
    assert (info.samplerate, info.channels, info.frames) == (RATE, 1, FRAME * frames)
    assert reply.headers["x-finish-reason"] == "stop"
    assert int(reply.headers["x-prompt-tokens"]) > 0
    assert float(reply.headers["x-engine-time"]) > 0


def test_a_stream_is_raw_pcm_and_leaves_an_outcome(client):
    reply = speak(client, stream=True, max_new_tokens=6)
    described = ("content-type", "x-sample-rate", "x-channels", "x-bit-depth")
    assert [reply.headers[name] for name in described] == ["audio/pcm", "44100", "1", "16"]
    assert len(reply.content) == 6 * 2 * FRAME
    found = outcome(client, reply)
    assert (found["status"], found["finish_reason"]) == ("completed", "length")
    assert found["usage"].keys() >= {"prompt_tokens", "cached_tokens", "engine_time_s"}
    assert np.shape(found["vq_codes"]) == (10, found["usage"]["completion_tokens"]) == (10, 6)


def test_the_reported_seed_repeats_an_unseeded_take(client):
    first = speak(client, max_new_tokens=4)
    again = speak(client, max_new_tokens=4, seed=int(first.headers["x-seed"]))
    other = speak(client, max_new_tokens=4)
    takes = [outcome(client, reply)["vq_codes"] for reply in (first, again, other)]
    assert takes[0] == takes[1] != takes[2]


def test_an_unknown_outcome_is_404(client):
    assert_refused(client.get(f"{SPEECH}/speech-none"), "speech_id", 404)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", CONTAINERS)
def test_every_format_plays(client, name, stream):
    reply = speak(client, response_format=name, stream=stream, max_new_tokens=8)
    samples, rate, container = listen(reply.content)
    assert (container, reply.headers["content-type"]) == (
        CONTAINERS[name],
        FORMATS[name].media_type,
    )
    assert rate == int(reply.headers["x-sample-rate"])
    assert 0 <= len(samples) / rate - 8 * FRAME / RATE + 1e-4 < 0.06  # the codec's own padding
    assert ("content-length" in reply.headers) != stream


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("stream_format", ["audio", "sse"])
def test_every_format_flows_before_the_take_ends(scripted, name, stream_format):
    scripted.backend.script.hold_at = 8
    body = {"input": LINE, "response_format": name, "stream_format": stream_format}
    with scripted.client.stream("POST", SPEECH, json=body, timeout=20) as reply:
        parts, received = reply.iter_raw(), 0
        while received < 1000:  # more than any container's header
            received += len(next(parts))
        assert scripted.backend.running == 1


@pytest.mark.parametrize("name", ["pcm", "wav", "flac"])
@pytest.mark.parametrize("stream", [False, True])
def test_lossless_formats_hold_the_models_samples(scripted, name, stream):
    content = speak(scripted.client, response_format=name, stream=stream).content
    samples = np.frombuffer(content, "<i2") if name == "pcm" else listen(content)[0] * 32768
    assert np.array_equal(samples, tone(24))


def test_events_carry_the_stream_and_its_usage(client):
    fields = {"seed": 3, "max_new_tokens": 6}
    reply = speak(client, stream_format="sse", **fields)
    *deltas, done = events(reply.text.splitlines())
    assert reply.headers["content-type"] == "text/event-stream"
    assert {delta["type"] for delta in deltas} == {"speech.audio.delta"}
    audio = b"".join(base64.b64decode(delta["audio"]) for delta in deltas)
    raw = speak(client, stream=True, **fields).content
    difference = np.frombuffer(audio, "<i2").astype(int) - np.frombuffer(raw, "<i2")
    assert np.abs(difference).max() <= 1  # the vocoder's chunks follow the clock, and round apart
    assert (done["type"], done["finish_reason"]) == ("speech.audio.done", "length")
    assert done["usage"]["output_tokens"] == 6


@pytest.mark.parametrize(
    ("fields", "media_type", "flows"),
    [
        ({}, "audio/wav", False),
        ({"response_format": "PCM"}, "audio/pcm", False),
        ({"stream_format": "audio"}, "audio/wav", True),
        ({"stream_format": "audio", "response_format": "pcm"}, "audio/pcm", True),
        ({"stream_format": "audio", "stream": False}, "audio/wav", False),
        ({"model": "tts-1", "stream": False}, "audio/mpeg", False),
        ({"model": "openai/gpt-4o-mini-tts-2025-03-20"}, "audio/mpeg", True),
    ],
)
def test_what_a_request_gets_by_default(client, fields, media_type, flows):
    reply = speak(client, max_new_tokens=4, **fields)
    assert reply.headers["content-type"] == media_type
    assert ("content-length" not in reply.headers) == flows
    assert reply.headers["x-sample-rate"] == "44100"


@pytest.mark.parametrize("rate", [8000, 24000, 48000])
def test_a_stream_at_another_rate_equals_the_take_resampled_at_once(client, rate):
    fields = {"stream": True, "seed": 3, "max_new_tokens": 8}
    reply = speak(client, sample_rate=rate, **fields)
    assert reply.headers["x-sample-rate"] == str(rate)
    expected = soxr.resample(pcm(speak(client, **fields)), RATE, rate).clip(-32768, 32767)
    assert len(expected) == round(8 * FRAME * rate / RATE)
    assert np.abs(pcm(reply) - expected).max() < 3  # either take may round a sample apart


@pytest.mark.parametrize("rate", [8000, 12345, 24000, 48000])
def test_resampling_leaves_no_seams(scripted, rate):
    scripted.backend.script.chunk_frames = 1
    samples = np.frombuffer(speak(scripted.client, stream=True, sample_rate=rate).content, "<i2")
    ideal = 8000 * np.sin(2 * np.pi * PITCH / rate * np.arange(len(samples)))
    assert np.abs(samples - ideal)[200:-200].max() < 4


@pytest.mark.parametrize("name", ["mp3", "opus", "aac"])
def test_lossy_formats_take_each_of_their_rates_and_name_them(scripted, name):
    scripted.backend.script.frames = 6
    for rate in FORMATS[name].rates:
        reply = speak(scripted.client, response_format=name, sample_rate=rate)
        assert pitch(*listen(reply.content)[:2]) == pytest.approx(PITCH, abs=4)
    refusal = speak(scripted.client, response_format=name, sample_rate=12345)
    assert "24000" in assert_refused(refusal, "sample_rate")


@pytest.mark.parametrize("law", ["ulaw", "alaw"])
@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"model": "tts-1"}])
def test_telephony_is_a_byte_a_sample_at_8_khz(scripted, law, fields):
    reply = speak(scripted.client, response_format=law, **fields)
    assert reply.headers["x-sample-rate"] == "8000"
    raw = {"samplerate": 8000, "channels": 1, "format": "RAW", "subtype": law.upper()}
    samples, _ = soundfile.read(io.BytesIO(reply.content), dtype="int16", **raw)
    assert len(samples) == len(reply.content) == round(24 * FRAME * 8000 / RATE)
    assert np.abs(samples - soxr.resample(tone(24).astype(float), RATE, 8000)).max() < 140


def test_telephony_takes_no_other_rate(scripted):
    reply = speak(scripted.client, response_format="ulaw", sample_rate=16000)
    assert "8000" in assert_refused(reply, "sample_rate")


@pytest.mark.parametrize("speed", [0.5, 1.5])
def test_speed_changes_the_length_and_not_the_spectrum(client, speed):
    def centroid(samples):
        power = np.abs(np.fft.rfft(samples - samples.mean())) ** 2
        return np.average(np.fft.rfftfreq(len(samples)), weights=power)

    fields = {"stream": True, "seed": 3, "max_new_tokens": 16}
    plain, paced = pcm(speak(client, **fields)), pcm(speak(client, speed=speed, **fields))
    assert len(paced) / RATE == pytest.approx(len(plain) / RATE / speed, abs=0.06)
    assert centroid(paced) == pytest.approx(centroid(plain), rel=0.05)


@pytest.mark.parametrize("speed", [0.25, 0.86, 1.5, 4])
def test_speed_keeps_the_pitch_and_leaves_no_seams(scripted, speed):
    scripted.backend.script.frames, scripted.backend.script.chunk_frames = 48, 1
    content = speak(scripted.client, stream=True, speed=speed).content
    samples = np.frombuffer(content, "<i2").astype(float)
    assert len(samples) * speed / (48 * FRAME) == pytest.approx(1, abs=0.03)
    assert pitch(samples, RATE) == pytest.approx(PITCH, abs=3)
    steepest = 8000 * 2 * np.pi * PITCH / RATE
    assert np.abs(np.diff(samples[:-4096])).max() < 1.1 * steepest


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(
    cuts=st.lists(st.integers(0, 20_000), max_size=6),
    rate=st.integers(8000, 48_000),
    speed=st.floats(0.25, 4),
)
def test_effects_do_not_depend_on_chunking(cuts, rate, speed):
    noise = np.random.default_rng(0).integers(-8000, 8000, 20_000, dtype=np.int16)
    for make, rounding in ((lambda: Stretcher(RATE, speed), 0), (lambda: Resampler(RATE, rate), 1)):
        effect = make()
        parts = [effect.process(part, False) for part in np.split(noise, sorted(cuts))]
        chunked = np.concatenate([*parts, effect.process(noise[:0], True)])
        assert np.abs(chunked - make().process(noise, True)).max() <= rounding


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_take_with_no_audio_is_an_empty_reply(scripted, name, stream):
    scripted.backend.script.frames = 0
    fields = {"response_format": name, "stream": stream, "silence_guard": False}
    reply = speak(scripted.client, speed=1.5, **fields)
    assert reply.status_code == 200
    assert outcome(scripted.client, reply)["usage"]["completion_tokens"] == 0


def test_a_long_file_is_built_on_disk(start, monkeypatch):
    scripted = start(script={"max_lead_seconds": 60})
    monkeypatch.setattr(encode, "_MEMORY_BYTES", 2 << 20)
    scripted.backend.script.frames, scripted.backend.script.chunk_frames = 1000, 32
    for name in ("wav", "flac"):
        content = speak(scripted.client, silence_guard=False, response_format=name).content
        assert np.array_equal(soundfile.read(io.BytesIO(content), dtype="int16")[0], tone(1000))


def test_a_wav_too_long_for_its_header_says_unknown():
    assert wav_header(RATE, 5 << 30) == wav_header(RATE, None)


def test_encoding_does_not_block_other_requests(scripted, monkeypatch):
    entered, released = threading.Event(), threading.Event()
    write = encode._Compressor.write

    def held_write(*arguments):
        entered.set()
        assert released.wait(60)
        write(*arguments)

    monkeypatch.setattr(encode._Compressor, "write", held_write)
    speaking = threading.Thread(target=speak, args=[scripted.client], kwargs={"format": "mp3"})
    speaking.start()
    assert entered.wait(60)
    try:
        assert scripted.client.post(SPEECH, json={"input": LINE}, timeout=20).status_code == 200
    finally:
        released.set()
        speaking.join()


@pytest.mark.slow
def test_the_real_server_encodes_outside_its_event_loops_thread(server):
    def cpu_seconds():
        threads = psutil.Process(server.process.pid).threads()
        loop = sum(t.user_time + t.system_time for t in threads if t.id == server.process.pid)
        return np.array([loop, sum(t.user_time + t.system_time for t in threads) - loop])

    item = {"input": LINE, "format": "opus", "speed": 0.25, "max_new_tokens": 16}
    batch = {"items": [item | {"seed": seed} for seed in range(8)]}
    before = cpu_seconds()
    with connect(server) as client:
        assert client.post(f"{SPEECH}/batch", json=batch).json()["failed"] == 0
    loop, workers = cpu_seconds() - before
    assert workers > loop


async def test_plain_pcm_is_not_copied():
    samples = tone(2)
    encoder = encode.StreamEncoder(encode.Output(FORMATS["pcm"], RATE, RATE))
    assert np.shares_memory(np.frombuffer(await encoder.write(samples), np.int16), samples)
