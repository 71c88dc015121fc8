"""A field is honoured, refused by name, or reported as ignored."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_drama3.api.requests import text
from sglang_drama3.api.requests.models import SpeechRequest
from sglang_drama3.takes import Sampling
from tests.api.helpers import (
    LINE,
    SPEECH,
    VOICES,
    assert_refused,
    codes,
    data_uri,
    outcome,
    sound_file,
    speak,
    upload,
)

SHORT = {"max_new_tokens": 3, "seed": 1}


def prompt_of(scripted, **fields):
    assert (reply := speak(scripted.client, **fields)).status_code == 200, reply.text
    return scripted.backend.takes[-1].prompt.rows.tolist()


@pytest.mark.parametrize(
    ("fields", "sampling"),
    [
        ({"seed": 5}, Sampling(seed=5)),
        ({"seed": 5.0, "top_k": 30.0, "top_p": 1.0}, Sampling(seed=5, top_k=30, top_p=1)),
        ({"seed": -5, "temperature": 0, "top_k": -1}, Sampling(seed=-5, temperature=0)),
        (
            {"seed": 2**64 - 1, "top_p": 0.5, "top_k": 30, "repetition_aware": False},
            Sampling(seed=2**64 - 1, top_p=0.5, top_k=30, repetition_aware=False),
        ),
        (
            {"seed": 0, "extra_params": {"temperature": 0.7, "top_k": 0, "seed": 0}},
            Sampling(seed=0, temperature=0.7),
        ),
    ],
)
def test_sampling_reaches_the_model(scripted, fields, sampling):
    speak(scripted.client, max_new_tokens=7, **fields).raise_for_status()
    (take,) = scripted.backend.takes
    assert (take.sampling, take.max_frames) == (replace(sampling, seeded=True), 7)
    speak(scripted.client).raise_for_status()
    assert not scripted.backend.takes[-1].sampling.seeded


def test_every_spelling_of_a_reference_gives_the_same_take(client):
    spellings = [
        {"references": [{"vq_codes": codes(), "text": "Hi."}]},
        {"references": [{"ref_audio_codes": codes(), "ref_text": "Hi.", "speaker": 0}]},
        {"ref_audio_codes": codes(fill=1.0), "ref_text": "Hi.", "voice": {"id": "default"}},
        {},
    ]
    found = [outcome(client, speak(client, **SHORT, **fields)) for fields in spellings]
    rows = [each["usage"]["prompt_tokens"] for each in found]
    assert rows[0] == rows[1] == rows[2] > rows[3]
    assert found[0]["vq_codes"] == found[1]["vq_codes"] == found[2]["vq_codes"]


def test_a_speaker_field_is_the_same_as_a_tag(scripted):
    def cast(**reference):
        references = [{"vq_codes": codes(), "text": "A."}, {"vq_codes": codes(fill=2)} | reference]
        return prompt_of(scripted, input="Yes? <|speaker:15|>No.", references=references)

    assert cast(text="B.", speaker=15) == cast(text="<|speaker:15|> B.") != cast(text="B.")


def test_null_means_unset(client):
    nulls = dict.fromkeys([*SpeechRequest.model_fields, *SpeechRequest.spellings])
    reply = client.post(SPEECH, json=nulls | {"input": LINE, "max_new_tokens": 3})
    assert reply.headers["content-type"] == "audio/wav"
    assert "x-ignored-fields" not in reply.headers


def test_ignored_fields_are_reported(client):
    fields = {"user": "", "language": "Elvish", "repetition_penalty": 1.2, "token_count": -9}
    reply = speak(client, **SHORT, **fields, task_type="base")
    assert set(reply.headers["x-ignored-fields"].split(", ")) == fields.keys()
    assert "x-ignored-fields" not in speak(client, **SHORT, repetition_penalty=1.0).headers
    typed = speak(client, **SHORT, references=[{"vq_codes": codes(), "media_type": "audio/wav"}])
    assert typed.headers["x-ignored-fields"] == "references[0].media_type"


def test_an_inline_reference_wins_over_a_voice(client):
    reference = {"vq_codes": codes(), "audio": data_uri(sound_file()), "voice": "nobody"}
    reply = speak(client, **SHORT, voice="somebody", references=[reference])
    ignored = set(reply.headers["x-ignored-fields"].split(", "))
    assert ignored == {"voice", "references[0].audio", "references[0].voice"}


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"input": None}, "input"),
        ({"input": 7}, "input"),
        ({"input": "a" * 100_001}, "input"),
        ({"text": "Something else."}, "text"),
        ({"volume": 30}, "volume"),
        ({"pitch": 3}, "pitch"),
        ({"k" * 5000: 3}, "k" * 40 + "..."),
        ({f"key{number}": 1 for number in range(5000)}, "body"),
        ({"stage_params": {}}, "stage_params"),
        ({"task_type": "VoiceDesign"}, "task_type"),
        ({"x_vector_only_mode": True}, "x_vector_only_mode"),
        ({"response_format": "ogg"}, "response_format"),
        ({"stream": "yes"}, "stream"),
        ({"speed": 0.2}, "speed"),
        ({"sample_rate": 96_000}, "sample_rate"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"top_k": True}, "top_k"),
        ({"top_k": 2**70}, "top_k"),
        ({"seed": 2**64}, "seed"),
        ({"seed": 1e17}, "seed"),
        ({"seed": 1.5}, "seed"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"extra_params": {"min_p": 0.1}}, "extra_params.min_p"),
        ({"extra_params": {"top_p": 2}}, "extra_params.top_p"),
        ({"extra_params": {"seed": 1}, "seed": 2}, "extra_params.seed"),
        ({"extra_params": []}, "extra_params"),
        ({"voice": "n" * 1000}, "voice"),
        ({"voice": {"name": "anna"}}, "voice"),
        ({"ref_text": "No clip."}, "ref_text"),
        ({"ref_text": "<|im_end|>", "ref_audio_codes": codes()}, "ref_text"),
        ({"ref_audio_codes": codes(fill=1024)}, "ref_audio_codes"),
        ({"references": [{"text": "No clip."}]}, "references[0]"),
        ({"references": [{"voice": "nobody"}]}, "references[0].voice"),
        ({"references": [{"vq_codes": codes(), "speaker": 16}]}, "references[0].speaker"),
        ({"references": [{"vq_codes": codes(), "gain": 1}]}, "references[0].gain"),
        ({"references": [{"vq_codes": codes()[:9]}]}, "references[0].vq_codes"),
        ({"references": [{"vq_codes": codes(0)}]}, "references[0].vq_codes"),
        ({"references": [{"vq_codes": codes(fill=-1)}]}, "references[0].vq_codes"),
        ({"references": [{"vq_codes": codes(fill=2**40)}]}, "references[0].vq_codes"),
        ({"references": [{"vq_codes": codes(fill=1.5)}]}, "references[0].vq_codes[0][0]"),
        ({"references": [{"vq_codes": codes(5000)}] * 2}, "references[1]"),
        ({"references": [{"vq_codes": codes()}] * 40}, "references"),
        ({"ref_audio_codes": codes(), "ref_text": "<speaker:1>Hi."}, "ref_text"),
        ({"previous_takes": [{"id": "speech-gone"}]}, "previous_takes[0].id"),
        ({"previous_takes": [{"text": "Only text."}]}, "previous_takes[0]"),
        ({"previous_takes": [{"id": "a", "text": "b"}]}, "previous_takes[0]"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_mistake_is_refused_by_name(client, fields, field):
    assert_refused(speak(client, **fields), field)


@pytest.mark.parametrize(
    ("body", "field"),
    [
        (b"", "body"),
        (b"[1]", "body"),
        (b'{"input": "caf\xe9"}', "input"),
        (b'{"input": "a\\ud800"}', "input"),
        (b'{"input": "a", "ref_text": "\\udc00"}', "ref_text"),
        (b'{"\\ud800": 1}', "body"),
        (b'{"input": "a", "temperature": NaN}', "temperature"),
        (b'{"input": "a", "top_p": 1e999}', "top_p"),
        (b'{"input": "a", "seed": ' + b"9" * 5000 + b"}", "seed"),
        (b'{"input": "a", "references": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "references"),
        (b'{"input": "a", "text": ' + b"[" * 1000 + b"]" * 1000 + b"}", "text"),
        (b'{"input": %b, "text": %b}' % ((b"[" * 1000 + b"]" * 1000,) * 2), "text"),
        (b'{"input": "a", "references": [' + b"0," * 600_000 + b"0]}", "body"),
    ],
    ids=lambda value: value[:30].decode("ascii", "ignore") if isinstance(value, bytes) else "",
)
def test_a_malformed_body_is_refused_by_name(client, body, field):
    assert_refused(client.post(SPEECH, content=body), field)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it_is_read(client, encoding):
    body = json.dumps({"input": "Café.", "max_new_tokens": 3}, ensure_ascii=False)
    reply = client.post(SPEECH, content=body.encode(encoding))
    assert outcome(client, reply)["chunks"][0]["text"] == "Café."


def test_an_error_is_classed_by_type_not_by_the_callers_words(client):
    for name in ("The request queue is full.", "Drama 3 request:"):
        assert_refused(speak(client, voice=name), "voice")


@pytest.mark.parametrize(
    "nothing", ["", " \n", "\xa0", "\ufeff", "\u200b", "\0", "<|speaker:1|> ", "<|endoftext|>"]
)
def test_text_with_nothing_to_say_is_refused(client, nothing):
    assert_refused(speak(client, input=nothing), "input")


def test_a_near_miss_shows_the_right_tag(client):
    assert "<|speaker:1|>" in assert_refused(speak(client, input="<speaker:1> Hi."), "input")


def test_text_is_cleaned_and_keeps_its_joiners(client):
    dirty = "\ufeff<|speaker:1|>a\0b\u200b\r\nمی\u200cرود क्\u200dष<|endoftext|>"
    reply = speak(client, input=dirty, split_text=False, **SHORT)
    assert outcome(client, reply)["chunks"][0]["text"] == "<|speaker:1|>ab\nمی\u200cرود क्\u200dष "


def test_transcripts_are_cleaned_too(scripted):
    dirty, plain = (
        prompt_of(scripted, ref_audio_codes=codes(), ref_text=f"{mark}<|speaker:1|>Hi.")
        for mark in ("\ufeff", "")
    )
    assert dirty == plain


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.sampled_from(["<|", "endoftext", "pad", "|>", "<|pad|>", "\0", "\r", "\n", "a"]))
)
def test_cleaning_twice_changes_nothing(pieces):
    once = text.clean("".join(pieces))
    assert text.clean(once) == once


def test_long_text_is_split_unless_either_spelling_says_no(scripted):
    passage = "One more sentence for the passage. " * 20
    for fields, chunks in (({}, 3), ({"split_text": False}, 1), ({"single_chunk": True}, 1)):
        reply = speak(scripted.client, input=passage, **fields)
        assert len(outcome(scripted.client, reply)["chunks"]) == chunks


def test_a_previous_take_by_id_equals_one_by_codes(client):
    first = speak(client, max_new_tokens=5)
    take = outcome(client, first)
    forms = [{"id": take["request_id"]}, {"text": LINE, "vq_codes": take["vq_codes"]}]
    by_id, by_codes = (outcome(client, speak(client, **SHORT, previous_takes=[f])) for f in forms)
    assert by_id["vq_codes"] == by_codes["vq_codes"]
    assert by_id["usage"]["prompt_tokens"] == by_codes["usage"]["prompt_tokens"]
    assert by_id["usage"]["prompt_tokens"] > take["usage"]["prompt_tokens"] + 5


def test_a_previous_take_may_be_audio(scripted):
    audio = data_uri(sound_file())
    encoded = scripted.client.post("/v1/audio/encode", json={"audio": audio}).json()["vq_codes"]
    rows = prompt_of(scripted, previous_takes=[{"text": "Before.", "audio": audio}])
    assert rows == prompt_of(scripted, previous_takes=[{"text": "Before.", "vq_codes": encoded}])
    assert np.transpose(encoded).tolist()[0] in [row[1:] for row in rows]


def test_the_model_cards_route_takes_fishs_spellings(client):
    body = {
        "text": "<|speaker:0|>Who is it? <|speaker:1|>Me.",
        "references": [
            {"audio": data_uri(sound_file()).partition(",")[2], "text": "Hi.", "speaker": speaker}
            for speaker in (0, 1)
        ],
        "streaming": True,
        "chunk_length": 200,
    }
    reply = client.post("/v1/tts", json=body | SHORT)
    assert reply.content.startswith(b"RIFF")
    assert reply.headers["x-ignored-fields"] == "chunk_length"
    flac = client.post("/v1/tts", json=body | SHORT | {"format": "flac"})
    assert flac.content.startswith(b"fLaC")


@pytest.mark.parametrize("takes", ["An earlier line.", {"id": "speech-1"}])
def test_previous_takes_outside_a_list_are_told_what_to_send(client, takes):
    assert "vq_codes" in assert_refused(speak(client, previous_takes=takes), "previous_takes")


def test_a_voice_stored_as_another_speaker_plays_untagged_input(scripted):
    upload(scripted.client, "third", ref_text="<|speaker:3|>Hi.").raise_for_status()
    for line, speaker in ((LINE, 0), (f"<|speaker:3|>{LINE}", 3)):
        cast = prompt_of(scripted, input=line, references=[{"voice": "third", "speaker": speaker}])
        assert prompt_of(scripted, input=line, voice="third") == cast
    scripted.client.delete(f"{VOICES}/third")


def test_the_model_cards_bare_previous_takes_are_told_what_to_send(client):
    reply = client.post("/v1/tts", json={"text": LINE, "previous_takes": ["An earlier line."]})
    assert "vq_codes" in assert_refused(reply, "previous_takes[0]")
