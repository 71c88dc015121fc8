"""Scripts on the real scheduler, engine and codec, with the vocoder in either place."""

import base64
import json
import re
import shlex
from functools import partial

import httpx
import numpy as np
import pytest
import torch
from websockets.sync.client import connect

from sglang_drama3.codec.decoder import StreamDecoder
from sglang_drama3.prompt.builder import Clip
from tests.script.scripted import clip, write_clip
from tests.script.web import inline, say
from tests.servers import ROOT, start_server, wait_until

pytestmark = pytest.mark.slow

KEPT, STUCK = 2, 4
LONG = "The ferry leaves at 1.45 sharp. <soft>Rain. Or shine.</soft> [nods] We go. " * 4


@pytest.fixture(scope="module")
def decode(checkpoint):
    decoder = StreamDecoder(checkpoint, torch.device("cpu"), 1)

    def decode(codes):
        stream = decoder.open()
        (samples,) = decoder.launch([(stream, codes)]).samples()
        decoder.close(stream)
        return samples

    return decode


@pytest.fixture(scope="module")
def threshold(decode):
    """A loudness that makes most of this codec's frames silent, whatever their codes."""
    return float(np.quantile(loudness(decode(clip("", 100).codes)), 0.65))


@pytest.fixture(scope="module", params=["drama3.yaml", "drama3_split.yaml"])
def studio(request, checkpoint, threshold, tmp_path_factory):
    """Started with the command in the docs, and with chunks and pauses to suit a tiny model."""
    folder = tmp_path_factory.mktemp("studio")
    write_clip(folder / "anna.wav", "I am Anna.", 1)
    docs = (ROOT / "docs" / "voices-and-scripts.md").read_text()
    flag, _ = shlex.split(re.search(r"^sglang-drama3 serve (.*)", docs, re.MULTILINE)[1])
    flags = [flag, folder, "--config", ROOT / "server_configs" / request.param]
    for key, value in {
        "chunk_bytes": 80,
        "guard.silence_dbfs": round(threshold, 3),
        "guard.kept_frames": KEPT,
        "guard.stuck_frames": STUCK,
        "guard.resume_frames": 1,
        "guard.max_redraws": 1,
    }.items():
        flags.append(f"--api.script.{key}={value}")
    with start_server(checkpoint, *flags, log=folder / "server.log") as running:
        yield running


def loudness(samples):
    return 10 * np.log10(np.mean((samples.reshape(-1, 2048) / 32768) ** 2, axis=1))


def unguarded(server, text, **fields):
    return say(server.url, text, **{"seed": 1, "silence_guard": False} | fields)


def assert_same_audio(samples, expected):
    """Decoding in other pieces may round a sample the other way."""
    assert samples.shape == expected.shape
    assert np.abs(samples.astype(int) - expected).max() <= 1


def test_a_reported_seed_repeats_the_take(studio):
    once_more = partial(unguarded, studio, "Once more.", max_new_tokens=12)
    first = once_more(seed=None)
    again = once_more(seed=first.outcome["seed"], stream=True)
    other = once_more(seed=first.outcome["seed"] + 1)
    assert np.array_equal(first.codes, again.codes)
    assert (first.codes != other.codes).any(axis=1).all()


def test_long_text_is_seamless_and_reuses_the_first_chunk(studio, decode, builder):
    voice = clip("For the long text.", seed=5)
    whole, streamed = (
        unguarded(studio, LONG, references=[inline(voice)], max_new_tokens=10, stream=stream)
        for stream in (False, True)
    )
    assert np.array_equal(whole.codes, streamed.codes)
    at_once = decode(whole.codes)
    for reply in (whole, streamed):
        assert_same_audio(reply.samples, at_once)
    chunks = whole.outcome["chunks"]
    assert " ".join(chunk["text"] for chunk in chunks) == LONG.strip()
    first = Clip(chunks[0]["text"], whole.codes[:, : chunks[0]["frames"]])
    voice_rows, first_rows = builder.build("Any.", [voice], [first]).cache_points
    assert len(chunks) == 4
    assert whole.usage["cached_tokens"] >= voice_rows + 2 * first_rows
    assert streamed.usage["cached_tokens"] == voice_rows + 3 * first_rows


@pytest.mark.parametrize("voiced", [False, True])
def test_chunks_side_by_side_are_seamless(studio, decode, voiced):
    fields = {"references": [inline(clip("For the book."))] * voiced, "max_new_tokens": 10}
    whole = unguarded(studio, LONG, parallel_chunks=4, **fields)
    streamed = unguarded(studio, LONG, parallel_chunks=2, stream=True, **fields)
    assert np.array_equal(whole.codes, streamed.codes)
    assert " ".join(chunk["text"] for chunk in whole.outcome["chunks"]) == LONG.strip()
    for reply in (whole, streamed):
        assert_same_audio(reply.samples, decode(whole.codes))
    wait_until(lambda: studio.metrics()["vocoder_streams"] == 0)


def test_a_take_is_decoded_and_infilled(studio, decode):
    take = unguarded(studio, "It comes on Monday.", max_new_tokens=12)
    with httpx.Client(base_url=f"{studio.url}/v1/audio", timeout=99) as client:
        again = client.post("/decode", json={"vq_codes": take.codes.tolist(), "format": "pcm"})
        edit = {"id": take.id, "prefix_frames": 2, "suffix_frames": 4, "max_new_tokens": 5}
        edit |= {"transcript": "It comes on Friday.", "format": "pcm", "silence_guard": False}
        reply = client.post("/infill", json=edit).raise_for_status()
        outcome = client.get(f"/speech/{reply.headers['x-sglang-omni-speech-id']}").json()
    assert_same_audio(np.frombuffer(again.content, np.int16), take.samples)
    codes = np.array(outcome["vq_codes"], np.int32)
    kept = np.delete(codes, np.s_[2 : outcome["span"]["end_frame"]], axis=1)
    assert np.array_equal(kept, np.delete(take.codes, np.s_[2:4], axis=1))
    assert_same_audio(np.frombuffer(reply.content, np.int16), decode(codes))


@pytest.mark.parametrize("stream", [False, True])
def test_capped_chunks_are_reported(studio, stream):
    reply = unguarded(studio, LONG, max_new_tokens=3, stream=stream)
    assert [chunk["frames"] for chunk in reply.outcome["chunks"]] == [3] * 4
    assert reply.outcome["finish_reason"] == "length"


def test_stuck_takes_are_redrawn_without_a_seam_or_ended(studio, decode, threshold):
    line = "[sighs] Fine. [pause] Go."
    for seed in range(20):  # which seeds get stuck depends on the random weights
        whole = say(studio.url, line, seed=seed)
        marks = "".join(".#"[int(db > threshold - 0.01)] for db in loudness(whole.samples))
        assert "." * STUCK not in marks
        if ("silence", "ended") in whole.events:
            break
    assert {("silence", "redrawn"), ("silence", "ended")} <= set(whole.events)
    streamed = say(studio.url, line, seed=seed, stream=True)
    assert np.array_equal(whole.codes, streamed.codes)
    assert whole.outcome["guard"] == streamed.outcome["guard"]
    assert_same_audio(streamed.samples, decode(streamed.codes))
    wait_until(lambda: studio.metrics()["running_takes"] == 0)


def test_a_cast_is_bound_by_speaker_in_every_form(studio):
    audio = (studio.log.parent / "anna.wav").read_bytes()
    encoded = httpx.post(f"{studio.url}/v1/audio/encode", files={"audio_sample": audio}, timeout=99)
    ben, text = clip("I am Ben."), "<|speaker:0|>Who is there?<|speaker:1|>Only me."

    def dialogue(anna, speakers=(0, 1), stream=False):
        cast = [anna | {"speaker": speakers[0]}, inline(ben, speaker=speakers[1])]
        reply = unguarded(studio, text, references=cast, max_new_tokens=24, stream=stream)
        return reply.codes.tolist()

    stored = dialogue({"voice": "anna"})
    assert stored == dialogue({"voice": "anna"}, stream=True)
    assert stored == dialogue({"text": "I am Anna.", "audio": base64.b64encode(audio).decode()})
    assert stored == dialogue({"text": "I am Anna.", "vq_codes": encoded.json()["vq_codes"]})
    assert stored != dialogue({"voice": "anna"}, speakers=(1, 0))


@pytest.mark.parametrize(("codebook", "stream"), [(0, False), (9, True)])
def test_look_alike_references_share_no_cache_entry(studio, builder, codebook, stream):
    voice, twin = (clip("Look alike.", seed=10 + codebook) for _ in range(2))
    twin.codes[codebook, 5] ^= 1
    (point,) = builder.build("Hi.", [voice]).cache_points
    replies = [
        unguarded(studio, "Hi.", references=[inline(c)], max_new_tokens=2, stream=stream)
        for c in (voice, twin, voice, twin)
    ]
    assert [reply.usage["cached_tokens"] for reply in replies] == [0, 0, point, point]


def test_a_take_by_id_equals_its_text_and_codes(studio):
    first = unguarded(studio, "It comes on Monday.", max_new_tokens=6)
    audio = base64.b64encode((studio.log.parent / "anna.wav").read_bytes()).decode()
    by_id, by_codes, by_audio = (
        unguarded(studio, "On Friday.", previous_takes=[take], max_new_tokens=8, stream=stream)
        for take, stream in (
            ({"id": first.id}, True),
            ({"text": "It comes on Monday.", "vq_codes": first.outcome["vq_codes"]}, False),
            ({"text": "It comes on Monday.", "audio": audio}, False),
        )
    )
    assert np.array_equal(by_id.codes, by_codes.codes)
    frames = first.usage["completion_tokens"]
    assert by_audio.usage["prompt_tokens"] == by_id.usage["prompt_tokens"] - frames + 11


def test_websocket_sentences_sound_like_chunks_of_one_text(studio):
    sentences = [f"The ferry costs {n}.50, says Dr. Lee [sighs. twice] there." for n in range(3)]
    text = " ".join(sentences)
    config = {"voice": "anna", "seed": 1, "silence_guard": False, "max_new_tokens": 6}
    with connect(f"ws://127.0.0.1:{studio.port}/v1/audio/speech/stream") as session:
        session.send(json.dumps({"type": "session.config", "stream_audio": True} | config))
        for at in range(0, len(text), 5):
            session.send(json.dumps({"type": "input.text", "text": text[at : at + 5]}))
        session.send(json.dumps({"type": "input.done"}))
        audio = b"".join(message for message in session if isinstance(message, bytes))
    whole = say(studio.url, text, **config)
    assert [chunk["text"] for chunk in whole.outcome["chunks"]] == sentences
    assert_same_audio(np.frombuffer(audio, np.int16), whole.samples)
