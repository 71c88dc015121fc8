"""`input.cancel`."""

import random
import socket as sockets

import numpy as np
import pytest
from websockets.sync.client import connect

from benchmarks import cancel as benchmark
from sglang_drama3.api.metrics import Playback
from sglang_drama3.api.routes.sessions.history import History
from sglang_drama3.script.speech import Speech
from tests.api.helpers import LONG_TEXT, SPEECH, codes, metric
from tests.api.scripted import FRAME, RATE, wait_until
from tests.api.sessions import address, heard_frames, of, receive, send, sentences, session, until

VOICE = {"ref_audio_codes": codes(8), "ref_text": "Hi."}


def cancel(socket):
    """All that comes up to the answer, which is last."""
    send(socket, "input.cancel")
    return until(socket, "audio.cancelled")


def say(socket, text):
    send(socket, "input.text", text=text)
    send(socket, "input.commit")
    return until(socket, "input.committed")


def interrupt(server, socket, text, frames):
    """Cancels once exactly `frames` of `text` have been made."""
    server.backend.script.hold_at, made = frames, server.backend.frames_made
    send(socket, "input.text", text=text)
    wait_until(lambda: server.backend.running and server.backend.frames_made == made + frames)
    server.client.get("/health")  # the loop has had time to send them
    messages = cancel(socket)
    server.backend.script.hold_at = None
    return messages


def test_a_cancel_stops_the_take_drops_the_text_and_keeps_the_session(client):
    with session(client, stream_audio=True) as socket:
        send(socket, "input.text", text=f"{LONG_TEXT} And an unfinished [tail")
        send(socket, "input.commit")
        send(socket, "input.text", text="Another unfinished")
        until(socket, "audio")
        assert cancel(socket)[-1]["reason"] == "client_cancel"
        wait_until(lambda: metric(client, "running_takes") == 0)
        start, *_, done, committed = messages = say(socket, "Go on.")
    assert (start["type"], sentences(messages)) == ("audio.start", ["Go on."])
    assert (done["error"], committed["segment_sentences"]) == (False, 1)


def test_the_answer_says_how_much_went_out(scripted):
    with session(scripted.client, stream_audio=True) as socket:
        say(socket, "One.")
        start, *audio, answer = interrupt(scripted, socket, "Two. Three. ", 8)
        assert scripted.backend.running == 0
        following = say(socket, "Four.")[0]
    assert (answer["id"], answer["sentence_index"]) == (start["id"], 1)
    assert answer["total_bytes"] == sum(len(part["data"]) for part in audio) == 8 * 2 * FRAME
    assert answer["start_seconds"] == pytest.approx(24 * FRAME / RATE, abs=1e-4)
    assert answer["end_seconds"] == pytest.approx(32 * FRAME / RATE, abs=1e-4)
    assert (following["sentence_index"], following["start_seconds"]) == (2, answer["end_seconds"])
    outcome = scripted.client.get(f"{SPEECH}/{answer['id']}").json()
    assert (outcome["status"], outcome["usage"]["completion_tokens"]) == ("cancelled", 8)


def test_a_cancel_is_answered_while_nothing_is_spoken(scripted):
    with session(scripted.client) as socket:
        for text in ("", "Half a", ""):
            send(socket, "input.text", text=text)
            [answer] = cancel(socket)
            assert (answer["sentence_index"], answer["total_bytes"]) == (None, 0)
        assert sentences(say(socket, "Whole.")) == ["Whole."]


def test_a_cancel_after_the_last_input_ends_the_session(scripted):
    scripted.backend.script.hold_at = 0
    with session(scripted.client) as socket:
        send(socket, "input.text", text="One. Two.")
        send(socket, "input.done")
        send(socket, "input.cancel")
        kinds = [message["type"] for message in until(socket, "session.done")]
    assert kinds == ["audio.cancelled", "session.done"]


def test_a_cancel_is_heard_while_the_caller_reads_nothing(scripted):
    scripted.backend.script.frames = 2000
    narrow = sockets.socket()
    narrow.setsockopt(sockets.SOL_SOCKET, sockets.SO_RCVBUF, 4096)
    narrow.connect(("127.0.0.1", scripted.port))
    before = metric(scripted.client, "requests_total", finish_reason="cancelled")
    with connect(address(scripted.client), sock=narrow, max_queue=1) as socket:
        send(socket, "session.config", stream_audio=True, silence_guard=False)
        send(socket, "input.text", text=LONG_TEXT)
        wait_until(lambda: scripted.backend.takes and not scripted.backend.running)  # far ahead
        send(socket, "input.cancel")
        wait_until(
            lambda: metric(scripted.client, "requests_total", finish_reason="cancelled") > before
        )
        *_, answer = messages = until(socket, "audio.cancelled")
    sent = sum(len(part["data"]) for part in of("audio", messages))
    assert answer["total_bytes"] == sent < scripted.backend.frames_made * FRAME
    assert answer["end_seconds"] == pytest.approx(sent / 2 / RATE, abs=1e-4)


@pytest.mark.parametrize("stream", [False, True])
def test_a_broken_off_sentence_is_no_history(scripted, stream):
    with session(scripted.client, stream_audio=stream, **VOICE) as socket:
        say(socket, "One.")
        interrupt(scripted, socket, "Two. Three. ", 8)
        say(socket, "Two.")
    _, broken, repeated = scripted.backend.takes
    assert heard_frames(repeated) == 8 + 24
    assert np.array_equal(repeated.prompt.rows, broken.prompt.rows)


@pytest.mark.parametrize(("stream", "sent"), [(True, 8), (False, 0)])
def test_what_was_sent_of_a_first_sentence_holds_an_invented_voice(scripted, stream, sent):
    with session(scripted.client, stream_audio=stream) as socket:
        interrupt(scripted, socket, "Well this is a rather long opening. And", 8)
        say(socket, "Two. Three.")
    assert list(map(heard_frames, scripted.backend.takes)) == [0, sent, 24]


def test_only_a_turns_first_sentence_is_urgent(scripted):
    scripted.backend.script.frames = 400  # 19 s, which the listener cannot have played yet
    waits = metric(scripted.client, "first_audio_seconds_count")
    with session(scripted.client, stream_audio=True, silence_guard=False) as socket:
        say(socket, "One. Two.")
        send(socket, "input.text", text="Three. And")
        until(socket, "audio.done")
        cancel(socket)
        say(socket, "Four.")
    assert [take.ahead_s > 0 for take in scripted.backend.takes] == [False, True, False, False]
    assert metric(scripted.client, "first_audio_seconds_count") == waits + 3


def test_a_gap_between_two_sentences_is_an_underrun(monkeypatch):
    monkeypatch.setattr("sglang_drama3.api.metrics.perf_counter", iter([5.0, 6.5]).__next__)
    playback = Playback(since=5.0, ahead_s=1.0)
    playback.hear(0.5)
    assert (playback.first_audio_s, playback.underruns, playback.worst_gap_s) == (None, 1, 0.5)


def test_words_that_cannot_have_been_sent_are_left_out():
    history = History(Speech(""))
    history.break_off("[warmly] Well this is a rather long opening.", np.ones((10, 48), np.int32))
    assert [take.text for take in history.draft().takes] == ["[warmly] Well this"]


def test_the_speaker_outlasts_a_cancel(scripted):
    with session(scripted.client, stream_audio=True) as socket:
        interrupt(scripted, socket, "<|speaker:1|> One. Two. <|speaker:0|> Never said. ", 4)
        assert sentences(say(socket, "Three.")) == ["<|speaker:1|> Three."]


@pytest.mark.parametrize("config", [{"stream_audio": True}, {"response_format": "flac"}])
def test_no_audio_of_a_turn_follows_its_cancel_wherever_that_falls(scripted, config):
    scripted.backend.script.frames, rng = 8, random.Random(1)
    with session(scripted.client, **config) as socket:
        for turn in range(20):
            send(socket, "input.text", text=f"Turn {turn} now. " * 6)
            messages = [receive(socket) for _ in range(rng.randrange(8))]
            *messages, answer = messages + cancel(socket)
            assert not messages or messages[0]["type"] == "audio.start"
            assert set(sentences(messages)) <= {f"Turn {turn} now."}
            counted = sum(end["total_bytes"] for end in [*of("audio.done", messages), answer])
            assert counted == sum(len(part["data"]) for part in of("audio", messages))
            assert scripted.backend.running == 0


def test_the_benchmark_times_each_situation(scripted, capsys):
    scripted.backend.script.pause_s = 0.02
    benchmark.main([scripted.url, "--sessions", "2", "--turns", "2"])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert len(rows) == 4 and all(float(row[3]) > 0 for row in rows)
