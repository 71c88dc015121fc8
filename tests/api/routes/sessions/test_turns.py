"""What a session is told between turns, and what it says of its audio."""

import time

import pytest

from tests.api.helpers import SPEECH, codes, speak
from tests.api.sessions import heard_frames, of, receive, send, sentences, session, spoken, until


def voice(frames, **fields):
    return {"vq_codes": codes(frames), "text": "Hi."} | fields


def test_a_finished_sentence_is_spoken_without_a_next_word(scripted):
    with session(scripted.client) as socket:
        send(socket, "input.text", text="Hello there.")
        assert sentences(until(socket, "audio.done")) == ["Hello there."]


def test_a_pause_cuts_nothing_while_an_earlier_sentence_is_spoken(scripted):
    scripted.backend.script.hold_at = 0
    with session(scripted.client) as socket:
        send(socket, "input.text", text="One. See example.")
        time.sleep(0.3)
        send(socket, "input.text", text="com now.")
        send(socket, "no such message")
        until(socket, "error")  # so the text before it has been read
        scripted.backend.script.hold_at = None
        messages = until(socket, "audio.done") + until(socket, "audio.done")
    assert sentences(messages) == ["One.", "See example.com now."]


def test_a_line_end_may_span_two_fragments(scripted):
    text = "A line that is\r\nwrapped here.\r\n\r\nA heading\r\n\r\nThe end."
    whole, by_character = (spoken(scripted.client, parts) for parts in ([text], text))
    assert sentences(whole) == sentences(by_character)
    assert len(sentences(whole)) == 3


def test_a_new_config_holds_for_the_text_after_it(scripted):
    with session(scripted.client, references=[voice(8)]) as socket:
        send(socket, "input.text", text="One. Two")
        send(socket, "session.config", references=[voice(8)], sample_rate=8000)
        send(socket, "input.text", text="Three.")
        send(socket, "session.config", references=[voice(5)])
        send(socket, "input.text", text="Four.")
        send(socket, "input.done")
        messages = until(socket, "session.done")
    assert [(m["type"], m["sample_rate"]) for m in messages if "sample_rate" in m] == [
        *[("audio.start", 44100)] * 2,
        *[("session.configured", 8000), ("audio.start", 8000)],
        *[("session.configured", 44100), ("audio.start", 44100)],
    ]
    # The same voice keeps its history, and another starts afresh.
    assert list(map(heard_frames, scripted.backend.takes)) == [8, 8 + 24, 8 + 48, 5]


@pytest.mark.parametrize(("field", "value"), [("voice", "nobody"), ("speed", 99)])
def test_a_refused_config_leaves_the_one_before(scripted, field, value):
    with session(scripted.client, sample_rate=8000) as socket:
        send(socket, "session.config", split_granularity="none", **{field: value})
        assert receive(socket)["param"] == field
        send(socket, "input.text", text="One. Two.")
        send(socket, "input.done")
        starts = of("audio.start", until(socket, "session.done"))
    assert [start["sample_rate"] for start in starts] == [8000, 8000]


def test_a_config_outlasts_a_cancel(scripted):
    scripted.backend.script.hold_at = 0
    with session(scripted.client) as socket:
        send(socket, "input.text", text="One. Two.")
        send(socket, "session.config", sample_rate=8000)
        send(socket, "input.cancel")
        assert receive(socket)["type"] == "audio.cancelled"
        assert receive(socket)["sample_rate"] == 8000


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("config", "bytes_a_second"),
    [({}, 88200), ({"speed": 0.5, "sample_rate": 24000}, 48000), ({"format": "ulaw"}, 8000)],
)
def test_timings_count_the_audio_of_the_whole_session(scripted, stream, config, bytes_a_second):
    messages = spoken(scripted.client, ["One. Two. Three."], stream_audio=stream, **config)
    seconds = 0
    for message in messages:
        seconds += len(message.get("data", b"")) / bytes_a_second
        if message["type"] == "audio.start":
            start = message
            assert start["start_seconds"] == pytest.approx(seconds, abs=1e-3)
        elif message["type"] == "audio.done":
            times = {"start_seconds": start["start_seconds"], "end_seconds": message["end_seconds"]}
            assert message["end_seconds"] == pytest.approx(seconds, abs=1e-3)
            chunk = pytest.approx({"text": start["sentence_text"]} | times, abs=1e-5)
            assert message["chunks"] == [chunk]
    assert seconds > 3


@pytest.mark.parametrize(
    "fields",
    [
        {"language": "French"},
        {"instructions": "Be [very] warm."},
        {"voice_description": "An old sailor."},
        {"token_count": 40},
        {"duration_seconds": 2},
        {"epsilon_cutoff": 0.001},
        {"priority": "bulk"},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_control_gives_the_same_take_as_over_http(scripted, fields):
    for extra in ({}, fields):
        speak(scripted.client, input="Hello there.", stream=True, seed=1, **extra)
    spoken(scripted.client, ["Hello", " there."], stream_audio=True, seed=1, **fields)
    plain, over_http, live = (
        (take.prompt.rows.tolist(), take.sampling, take.lane) for take in scripted.backend.takes
    )
    assert live == over_http != plain


def test_a_duration_is_that_of_the_whole_turn(scripted):
    messages = spoken(scripted.client, ["This is one of many sentences. "] * 20, token_count=900)
    [done] = of("audio.done", messages)
    chunks = scripted.client.get(f"{SPEECH}/{done['id']}").json()["chunks"]
    shares = [int(chunk["text"].rpartition(" ")[2].rstrip("]")) for chunk in chunks]
    assert len(shares) > 1 and sum(shares) == 900


@pytest.mark.parametrize("granularity", ["sentence", "none"])
def test_markdown_loses_its_marks_however_it_arrives(scripted, granularity):
    text = "# Plan\n\n[sighs] See **the** [map](https://example.com/a.b) now."
    messages = spoken(scripted.client, text, text_format="markdown", split_granularity=granularity)
    assert " ".join(sentences(messages)).split() == ["Plan", "[sighs]", "See", "the", "map", "now."]


def test_with_split_turns_a_speaker_hears_only_its_own_voice(scripted):
    cast = [voice(8, speaker=0), voice(5, speaker=1)]
    text = "<|speaker:0|> One. <|speaker:1|> Two. <|speaker:0|> Three."
    spoken(scripted.client, [text], references=cast, split_turns=True)
    assert list(map(heard_frames, scripted.backend.takes)) == [8, 5, 8 + 24]
