"""The web application in front of a model that falls silent on cue."""

import httpx
import numpy as np
import pytest

from tests.api.scripted import serve_scripted
from tests.script.scripted import clip, decode, pattern, write_clip
from tests.script.web import inline, post, say

either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@either_way
def test_a_line_that_goes_silent_midway_is_recovered(front, play, stream):
    backend = play("#" * 12 + "." * 3000, "#" * 12 + "." * 4 + "#" * 14)
    reply = say(front.url, "[sighs] Fine.", stream=stream, max_new_tokens=2048)
    assert pattern(reply.codes) == "#" * 12 + "." * 82 + "#" * 14
    assert np.array_equal(reply.samples, decode(reply.codes))
    assert (reply.events, reply.outcome["finish_reason"]) == ([("silence", "redrawn")], "stop")
    assert backend.running == 0
    metrics = httpx.get(f"{front.url}/metrics").text.splitlines()
    (counter,) = [
        line for line in metrics if "_total{" in line and '"redrawn",kind="silence"' in line
    ]
    assert float(counter.split()[-1]) >= 1


@either_way
def test_a_healthy_pause_of_three_seconds_stays(front, play, stream):
    play(take := "#" * 12 + "." * 65 + "#" * 14)
    reply = say(front.url, "[sighs] Fine.", stream=stream)
    assert (pattern(reply.codes), reply.events) == (take, [])


@either_way
def test_room_tone_after_the_line_is_cut(front, play, stream):
    backend = play("#" * 30 + "." * 3000)
    reply = say(front.url, "That is all for today.", stream=stream, max_new_tokens=2048)
    assert pattern(reply.codes) == "#" * 30 + "." * 78
    assert (reply.events[-1], backend.running) == (("silence", "ended"), 0)


@either_way
def test_a_model_that_never_speaks_is_reported(front, play, stream):
    play("")
    reply = post(front.url, "Anybody?", stream=stream)
    assert reply.status_code == 500
    assert "every take was empty for the chunk that begins 'Anybody?'" in reply.text


def test_each_reference_is_bound_to_its_speaker(front, play, builder):
    backend, ben = play("#" * 9), clip("I am Ben.")
    references = [inline(ben, speaker=15), {"voice": "Anna", "speaker": 1}]
    say(front.url, "<|speaker:1|>Hi.<|speaker:15|>Ho.<|speaker:2|>Hm.", references=references)
    text = builder._tokenizer.decode(backend.takes[0].prompt.rows[:, 0], skip_special_tokens=False)
    assert "[Reference 1]\nText: <|speaker:15|> I am Ben." in text
    assert "[Reference 2]\nText: <|speaker:1|> I am Anna." in text
    assert "<|speaker:1|> Hi.\n<|speaker:15|> Ho.\n<|speaker:2|> Hm." in text


def test_an_inline_reference_wins_over_voice(front, play, builder):
    backend, ben = play("#" * 9), clip("I am Ben.")
    say(front.url, "Hi.", voice="anna", references=[inline(ben)])
    assert np.array_equal(backend.takes[0].prompt.rows, builder.build("Hi.", [ben]).rows)


def test_an_upload_survives_a_restart_and_is_not_encoded_again(checkpoint, tmp_path):
    audio, prompts = write_clip(tmp_path / "cy.wav", "", 3).read_bytes(), []
    files = {"audio_sample": audio, "ref_text": "It’s Cy.\r\n".encode("utf-16")}
    for encodings in (1, 0):
        with serve_scripted(checkpoint, tmp_path / "store") as server:
            if encodings:
                form = {"name": "Cy", "consent": "given"}
                upload = httpx.post(f"{server.url}/v1/audio/voices", data=form, files=files)
                assert upload.json()["ref_text"] == "It’s Cy."
            say(server.url, "Hi.", voice="cy")
            assert len(server.backend.clips) == encodings
            prompts.append(server.backend.takes[0].prompt.rows)
    assert np.array_equal(*prompts)


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"input": "<speaker:1> Hi."}, "write <|speaker:1|>"),
        ({"previous_takes": ["Said before."]}, '"vq_codes"'),
        ({"previous_takes": [{"text": "Said before."}]}, '"vq_codes"'),
        ({"previous_takes": [{"id": "long-gone"}]}, '"vq_codes"'),
    ],
)
def test_refusals_say_what_to_send(front, fields, advice):
    response = post(front.url, "Hi.", **fields)
    assert response.status_code == 400
    assert advice in response.json()["error"]["message"]


def test_input_of_full_length_is_all_spoken(front, play):
    play("###")
    text = "".join(f"<|speaker:{n % 5}|>Line {n} costs 3.50 [soft]. " for n in range(3000))
    text = text[: text.rindex("<|", 0, 100_000)].ljust(100_000, "a")
    reply = say(front.url, text, stream=True)
    assert sum(chunk["text"].count("3.50 [soft]") for chunk in reply.outcome["chunks"]) == (
        text.count("Line")
    )
    assert np.array_equal(reply.samples, decode(reply.codes))
