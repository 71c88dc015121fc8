import asyncio
import json
import threading

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.frames import Frame, Opcode
from websockets.sync.client import connect

from tests.api.helpers import LONG_TEXT, SPEECH, b64, codes, listen, metric, raw_request, sound_file
from tests.api.scripted import FRAME, tone, wait_until
from tests.api.sessions import address, heard_frames, of, receive, send, session, spoken, until

ROOM = 1 << 20


def test_a_session_follows_sglang_omnis_protocol(client):
    config = {"stream_audio": True, "max_new_tokens": 4, "user": "anna"}
    with session(client, session=config) as socket:
        assert socket.configured["response_format"] == "pcm"
        assert socket.configured["ignored_fields"] == ["user"]
        send(socket, "input.text", text="First one. And the")
        start, *audio, done = until(socket, "audio.done")
        assert (start["sentence_text"], start["sample_rate"]) == ("First one.", 44100)
        assert sum(len(part["data"]) for part in audio) == done["total_bytes"] == 4 * 2 * FRAME
        assert (done["id"], done["sentence_index"], done["error"]) == (start["id"], 0, False)
        assert client.get(f"{SPEECH}/{done['id']}").json()["finish_reason"] == "length"

        send(socket, "input.text", text=" rest")
        send(socket, "input.commit")
        start, *_, committed = until(socket, "input.committed")
        assert start["sentence_text"] == "And the rest"
        assert (committed["segment_index"], committed["segment_sentences"]) == (0, 2)
        send(socket, "input.done")
        assert receive(socket)["total_sentences"] == 2
        with pytest.raises(ConnectionClosed):
            receive(socket)
        assert socket.close_code == 1000


def test_sentences_are_not_cut_inside_numbers_titles_or_tags(client):
    sentences = [
        "Dr. Lee paid 3.14 today.",
        "[sighs. Then waits] <whisper>Go. Now.</whisper>",
        "Yes.",
    ]
    messages = spoken(client, "\ufeff" + " ".join(sentences), max_new_tokens=3)
    assert [start["sentence_text"] for start in of("audio.start", messages)] == sentences


@pytest.mark.parametrize(
    ("config", "count"),
    [
        ({}, 2),
        ({"split_granularity": "clause"}, 3),
        ({"split_granularity": "none"}, 1),
        ({"split_text": False}, 1),
    ],
)
def test_the_size_of_a_piece_is_the_callers_choice(scripted, config, count):
    messages = spoken(scripted.client, ["Well, yes. And no."], **config)
    assert messages[-1]["total_sentences"] == count


def test_each_sentence_hears_the_references_and_the_ones_before(scripted):
    spoken(scripted.client, ["One. Two. Three. Four."], ref_audio_codes=codes(8), ref_text="Hi.")
    heard = list(map(heard_frames, scripted.backend.takes))
    assert heard == [8, 8 + 24, 8 + 48, 8 + 48]


@pytest.mark.parametrize("stream", [False, True])
def test_a_sentence_is_a_file_in_the_format_asked_for(scripted, stream):
    messages = spoken(scripted.client, ["One."], response_format="flac", stream_audio=stream)
    parts = [message["data"] for message in of("audio", messages)]
    assert (listen(b"".join(parts))[0] * 32768).tolist() == tone(24).tolist()
    assert (len(parts) > 1) == stream


@pytest.mark.parametrize(
    ("first", "field"),
    [
        ({"type": "input.text", "text": "Hi."}, "type"),
        ({"type": "session.config", "sample_rte": 8000}, "sample_rte"),
        ({"type": "session.config", "voice": "nobody"}, "voice"),
        ({"type": "session.config", "input": "Hi."}, "input"),
        ({"type": "session.config", "stream": True}, "stream"),
        ({"type": "session.config", "session": {}, "speed": 2}, "speed"),
        ({"type": "session.config", "session": []}, "session"),
        ([], "body"),
    ],
)
def test_a_bad_config_is_refused_by_name(client, first, field):
    with connect(address(client)) as socket:
        socket.send(json.dumps(first))
        error = receive(socket)
        assert (error["type"], error["param"], error["code"]) == ("error", field, 400)
        with pytest.raises(ConnectionClosed):
            receive(socket)


def test_a_bad_message_or_sentence_does_not_end_the_session(client):
    with session(client, max_new_tokens=3) as socket:
        for message in (b"\0", "{", '{"type": []}', '{"type": "input.text", "text": 1}'):
            socket.send(message)
            assert receive(socket)["code"] == 400
        send(socket, "input.done", text="Words that would be lost.")
        assert receive(socket)["param"] == "text"
        send(socket, "input.text", text="Say <|im_end|> now. Fine.")
        send(socket, "input.done")
        messages = until(socket, "session.done")
    assert [done["error"] for done in of("audio.done", messages)] == [True, False]


def test_other_fields_of_input_messages_are_reported_and_lose_no_text(client):
    with session(client, max_new_tokens=3) as socket:
        send(socket, "input.text", text="Fine.", event_id="1")
        send(socket, "input.done", text=None, at=2)
        messages = until(socket, "session.done")
    assert [start["sentence_text"] for start in of("audio.start", messages)] == ["Fine."]
    assert not of("error", messages)
    assert messages[-1]["ignored_fields"] == ["at", "event_id"]


def test_instructions_that_leave_no_room_are_reported(scripted):
    with session(scripted.client, instructions="語" * 4096) as socket:
        assert socket.configured["ignored_fields"] == ["instructions"]


def test_a_failure_midway_is_reported(scripted):
    scripted.backend.script.fail_at = 8
    messages = spoken(scripted.client, ["One."], stream_audio=True)
    assert [message["type"] for message in messages[-3:]] == ["error", "audio.done", "session.done"]
    assert messages[-2]["error"] is True


def test_hanging_up_frees_the_slot(client):
    with session(client, stream_audio=True) as socket:
        send(socket, "input.text", text=LONG_TEXT)
        until(socket, "audio")
    wait_until(lambda: metric(client, "open_requests") == metric(client, "running_takes") == 0)


def test_too_much_waiting_text_ends_the_session_visibly(scripted):
    with session(scripted.client) as socket:
        send(socket, "input.text", text="a" * 400_000)
        assert receive(socket)["code"] == 413


@pytest.fixture
def tight(start):
    return start(max_body_bytes=ROOM, max_total_body_bytes=ROOM)


def padded(size, kind, **fields):
    return json.dumps({"type": kind} | fields).ljust(size)


def has_room(client, size):
    """Asks with a stated length alone, which takes no room itself."""
    with raw_request(client, b"", f"{SPEECH}/none", length=size) as connection:
        return connection.recv(12) != b"HTTP/1.1 503"


def on_the_wire(message):
    return Frame(Opcode.TEXT, message.encode()).serialize(mask=True)


@pytest.mark.parametrize("finishes", [True, False])
def test_a_message_counts_while_it_arrives(tight, finishes):
    with session(tight.client) as socket:
        frame = on_the_wire(padded(ROOM, "input.commit"))
        socket.socket.sendall(frame[:-1])
        wait_until(lambda: not has_room(tight.client, ROOM // 2))
        if finishes:
            socket.socket.sendall(frame[-1:])
            assert receive(socket)["type"] == "input.committed"
            wait_until(lambda: has_room(tight.client, ROOM))
    wait_until(lambda: has_room(tight.client, ROOM))


@pytest.mark.parametrize("unsent", [0, 1], ids=["whole", "unfinished"])
def test_a_message_without_room_ends_its_own_session_alone(tight, unsent):
    with session(tight.client) as first, session(tight.client) as second:
        frame = on_the_wire(padded(ROOM, "input.commit"))
        first.socket.sendall(frame[:-1])
        wait_until(lambda: not has_room(tight.client, ROOM // 4 + 1))
        other = on_the_wire(padded(ROOM, "input.commit"))
        second.socket.sendall(other[: len(other) - unsent])
        error = receive(second)
        assert (error["type"], error["code"]) == ("error", 503) and "large" in error["message"]
        with pytest.raises(ConnectionClosed):
            receive(second)
        assert second.close_code == 1013

        with session(tight.client) as small:
            for _ in range(20):
                small.send(padded(200_000, "input.commit"))
            assert {receive(small)["type"] for _ in range(20)} == {"input.committed"}
        first.socket.sendall(frame[-1:])
        assert receive(first)["type"] == "input.committed"
        wait_until(lambda: has_room(tight.client, ROOM))


def test_a_config_counts_until_its_clips_are_encoded(tight, monkeypatch):
    encoding, finish, encode = threading.Event(), threading.Event(), tight.backend.encode

    async def slow_encode(samples):
        encoding.set()
        await asyncio.to_thread(finish.wait, 60)
        return await encode(samples)

    monkeypatch.setattr(tight.backend, "encode", slow_encode)
    with connect(address(tight.client)) as socket:
        socket.send(padded(ROOM, "session.config", ref_audio=b64(sound_file())))
        assert encoding.wait(60)
        room_meanwhile = has_room(tight.client, ROOM // 2)
        finish.set()
        assert not room_meanwhile
        assert receive(socket)["type"] == "session.configured"
        wait_until(lambda: has_room(tight.client, ROOM))


def test_an_idle_session_is_timed_out(strict):
    with session(strict) as socket:
        assert receive(socket)["code"] == 408


def test_a_session_needs_the_key_and_an_allowed_origin(strict):
    key = f"?api_key={strict.headers['authorization'].split()[1]}"
    other = "https://other.example"
    for query, origin, status in (("", None, 401), ("?api_key=no", None, 401), (key, other, 403)):
        with pytest.raises(InvalidStatus, match=str(status)):
            connect(address(strict, query), origin=origin)
    with connect(address(strict, key), origin="https://studio.example") as socket:
        send(socket, "session.config")
        assert receive(socket)["type"] == "session.configured"


def test_draining_lets_a_session_finish_what_it_was_given(start):
    server = start()
    server.backend.script.hold_at = 4
    with session(server.client, stream_audio=True) as socket:
        send(socket, "input.text", text="One. Two. ")
        until(socket, "audio")
        drained = asyncio.run_coroutine_threadsafe(server.app.state.service.drain(), server.loop)
        wait_until(lambda: server.client.get("/health").status_code == 503)
        assert not drained.done()
        server.backend.script.hold_at = None
        messages = until(socket, "error")
    assert [done["error"] for done in of("audio.done", messages)] == [False, False]
    assert messages[-1]["code"] == 503
    drained.result(60)
