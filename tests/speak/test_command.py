"""Casting, the dry run, and runs that go wrong."""

import asyncio
import os
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest
import soundfile

from sglang_drama3.speak import main
from sglang_drama3.speak.casting import read_cast, reference
from sglang_drama3.speak.client import connect
from sglang_drama3.speak.output import audio_file
from tests.api.scripted import serve_scripted
from tests.script.scripted import write_clip
from tests.speak.studio import FRAME, FRAMES, KEY, manifest, samples

SCENE = "Anna: Fine.\nBen: Good.\nCy: Hm."
FINISHED = b"an earlier, finished file"


def assert_untouched():
    assert Path("out.wav").read_bytes() == FINISHED
    assert not list(Path().glob(".*"))


def test_each_kind_of_voice(studio):
    script = f"{SCENE}\nDee: Late again.\nCy: Am I?\nDee: Yes."
    cast = ["--cast", "ANNA=anna.wav", "--cast", "DEE=describe: a hoarse old woman"]
    assert studio.speak(*cast, "--seed", "7", script=script) == 0
    assert studio.said == ["Am I?", "Fine.", "Good.", "Hm.", "Late again.", "Yes."]
    assert "I am Anna." in studio.take_of("Fine.").prompt
    assert "I am Ben." in studio.take_of("Good.").prompt
    assert sum("a hoarse old woman" in asked.prompt for asked in studio.asked) == 1
    voices = [studio.take_of(words).voice for words in studio.said]
    assert (voices[0], voices[4], len(set(voices))) == (voices[3], voices[5], 4)
    assert {asked.take.lane for asked in studio.asked if asked.take.max_frames > 1} == {"bulk"}
    for part in ("CY (line 3) is not cast", "100%", "left", "seed 7; 6 lines rendered"):
        assert part in studio.messages


def test_many_characters_keep_their_voices_across_runs(studio):
    script = "".join(f"GUARD {n}: Halt {n}.\n" for n in range(20))
    assert studio.speak(script=script) == 0
    voices = [studio.take_of(f"Halt {n}.").voice for n in range(20)]
    assert len(set(voices)) == 20
    assert studio.speak(script=f"GUARD 19: Who?\n{script}".replace("Halt 3", "Stop")) == 0
    assert len(studio.asked) == 2
    assert [studio.take_of(words).voice for words in ("Stop", "Who?")] == [voices[3], voices[19]]


def test_recasting_renders_only_that_role(studio):
    studio.speak(script=SCENE)
    before = studio.take_of("Hm.").voice
    assert studio.speak("--recast", "cy") == 0
    assert studio.said == ["Hm."]
    assert studio.take_of("Hm.").voice != before
    first = next(Path("out.takes/voices").glob("cy-*-1.wav"))
    assert studio.speak("--cast", f"CY={first}") == 0


def test_a_changed_clip_or_stored_voice_renders_its_lines_again(studio):
    def upload(seed):
        files = {"audio_sample": write_clip(Path("up.wav"), "Words.", seed).read_bytes()}
        data = {"name": "moving", "consent": "given", "ref_text": "Words."}
        key = {"Authorization": f"Bearer {KEY}"}
        url = f"{studio.url}/v1/audio/voices"
        httpx.post(url, data=data, files=files, headers=key).raise_for_status()

    cast = ["--cast", "ANNA=anna.wav", "--cast", "CY=moving"]
    upload(1)
    studio.speak(*cast, script=SCENE)
    upload(2)
    assert (studio.speak(*cast), studio.said) == (0, ["Hm."])
    write_clip(Path("anna.wav"), "I am Anna.", 9)
    assert (studio.speak(*cast), studio.said) == (0, ["Fine."])


@pytest.mark.slow
def test_the_servers_default_voice_reads_but_plays_nobody_else(studio, checkpoint, tmp_path):
    settings = {"voices": {"dir": str(tmp_path)}, "default_voice": "anna"}
    with serve_scripted(checkpoint, tmp_path / "store", **settings) as server:
        assert studio.use(server).speak(script="Night fell.\nCY: Hm.") == 0
    audition, *lines = studio.asked
    assert "<|speaker:1|>Hm." in audition.prompt.replace("> ", ">")
    assert {a.text: "I am Anna." in a.prompt for a in lines} == {"Night fell.": True, "Hm.": False}


def test_a_cast_file_finds_clips_beside_it(studio):
    Path("cast").mkdir()
    write_clip(Path("cast/cy.wav"), "<|speaker:3|>I am Cy.", 3)
    listing = "# Episode 1\r\nCy = cy.wav\r\n\r\nANNA=cy.wav\r\n"
    Path("cast/list.txt").write_text(listing, "utf-8-sig")
    assert studio.speak("--cast-file", "cast/list.txt", "--cast", "ANNA=ben", script=SCENE) == 0
    assert "<|speaker:0|> I am Cy." in studio.take_of("Hm.").prompt
    assert "I am Ben." in studio.take_of("Fine.").prompt


def test_the_encoding_holds_for_a_cast_file_too(studio):
    Path("list.txt").write_text("Işık=ben", "cp1254")
    Path("scene.txt").write_text("Işık: Ağır.", "cp1254")
    assert studio.speak("--cast-file", "list.txt", "--encoding", "cp1254", "--dry-run") == 0
    assert "1 line: the stored voice ben" in studio.messages
    assert "note" not in studio.messages


def test_one_voice_reads_the_whole_text(studio):
    assert studio.speak("--voice", "anna.wav", "--language", "French", script=SCENE) == 0
    assert studio.said == ["Anna: Fine. Ben: Good. Cy: Hm. [language: fr]"]


def test_a_dry_run_needs_no_server(tmp_path, capsys):
    (script := tmp_path / "scene.txt").write_text("Anna (softly): Fine.\nthe cat: Miaow.\nFX: Rain")
    assert main([str(script), "--dry-run", "--cast", "ANNA=describe: shy", "--cast", "BEN=b"]) == 0
    turns, notes = capsys.readouterr()
    assert turns == "ANNA: [softly] Fine. the cat: Miaow.\n"
    assert "voice: ANNA, 1 line: a voice described as: shy" in notes
    assert "skipped: line 3, a sound effect: FX: Rain" in notes
    assert "BEN is cast but has no lines" in notes
    assert "line 2: read aloud in full" in notes
    assert list(tmp_path.iterdir()) == [script]


def test_a_dry_run_with_a_server_names_voices_and_counts_kept_takes(studio):
    assert studio.speak("--dry-run", script=SCENE) == 0
    assert "BEN, 1 line: the stored voice ben" in studio.messages
    assert "CY, 1 line: an invented voice" in studio.messages
    assert not studio.asked
    assert not Path("out.takes").exists()
    studio.speak()
    studio.speak("--dry-run", script=SCENE.replace("Hm", "Oh"))
    assert "2 already kept" in studio.messages


def test_a_failed_line_is_listed_and_the_rest_finishes(studio):
    studio.failures["Second"] = 99
    assert studio.speak(script="BEN: First.\nBEN: Second.\nBEN: Third.") == 1
    assert "line 2, BEN failed (Second.): the server answered 500: " in studio.messages
    assert [line["status"] for line in manifest()["lines"]] == ["ok", "failed", "ok"]
    assert len(samples()) == 2 * FRAMES * FRAME + round(0.6 * 44100)
    studio.failures.clear()
    assert (studio.speak(), studio.said) == (0, ["Second."])


def test_an_incomplete_result_leaves_the_finished_file(studio):
    Path("out.wav").write_bytes(FINISHED)
    studio.frames["Second"] = 0
    assert studio.speak(script="BEN: First.\nBEN: Second.") == 1
    assert "wrote out.incomplete.wav" in studio.messages
    assert_untouched()
    studio.frames.clear()
    assert studio.speak() == 0
    assert not list(Path().glob("*incomplete*"))


def test_a_passing_failure_is_tried_again(studio):
    studio.failures["Hello"] = 2
    assert (studio.speak(script="BEN: Hello."), len(studio.said)) == (0, 3)


def test_words_that_fail_cost_no_role_its_voice(studio):
    studio.failures["Hm."] = 99
    assert studio.speak(script="DEE: Good.\nCY: Hm.\nCY: Oh.") == 1
    assert [line["status"] for line in manifest()["lines"]] == ["ok", "failed", "ok"]


def test_a_role_with_no_voice_fails_alone(studio):
    studio.failures = {"Hm.": 99, "The morning": 99}
    assert studio.speak(script="BEN: Good.\nCY: Hm.") == 1
    assert "CY got no voice" in studio.messages
    assert studio.said == ["Good."]


def test_a_cut_line_is_listed_until_it_is_retaken(studio):
    studio.frames["Second"] = 2000
    for script in ("BEN: First.\nBEN: Second.", None):
        assert studio.speak(script=script) == 3
        assert "line 2, BEN was cut off, so words may be missing: Second." in studio.messages
    assert not studio.asked
    cut = manifest()["lines"][1]
    assert (cut["status"], cut["parts"][0]["guard"][0]["kind"]) == ("cut", "babble")
    studio.frames.clear()
    assert (studio.speak("--retake-cut", "--seed", "9"), studio.said) == (0, ["Second."])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--api-key", "wrong"], "--api-key"),
        (["--cast", "CY=nobody"], "(the voice of CY)"),
        (["--cast", "CY=cy.wav"], "there is no file cy.wav"),
        (["--cast", "CY=out.wav"], "put its words in out.txt"),
        (["--cast", "CY=anna.txt"], "this is a transcript"),
        (["--cast", "CY=describe: "], "say what the voice is like"),
        (["--voice", ""], "give a clip"),
        (["--cast", "CY"], "NAME=clip.wav"),
        (["--cast-file", "scene.txt"], "scene.txt: line 1: write NAME="),
        (["--cast", "CY=ben", "--cast", "cy=ben"], "already cast"),
        (["--cast", "ANNA=anna.wav", "-o", "anna.wav"], "one of the inputs"),
        (["-o", "scene.txt"], "must end in"),
        (["-o", "nowhere/out.wav"], "not a folder"),
        (["-o", "out.m4b", "--sample-rate", "40000"], ".m4b takes 8000, "),
        (["--speed", "0"], "speed"),
        (["--recast", "BEN"], "the stored voice ben"),
        (["--retake", "9"], "no speech starts there; one does on 3"),
        (["--retake", "."], "fits 3 lines"),
        (["--use-take", "1"], "is at take 1 of 1"),
    ],
)
def test_a_mistake_keeps_the_finished_file(studio, options, message):
    Path("out.wav").write_bytes(FINISHED)
    assert studio.speak(*options, script=SCENE) == 1
    assert message in studio.messages
    assert_untouched()


def test_no_server(studio):
    Path("out.wav").write_bytes(FINISHED)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert studio.speak("--url", f"127.0.0.1:{deaf.getsockname()[1]}", script=SCENE) == 1
    assert "no server answers" in studio.messages
    assert_untouched()


def test_a_wrong_address(studio):
    assert studio.speak("--url", f"{studio.url}/elsewhere", script=SCENE) == 1
    assert "set --url" in studio.messages


@pytest.mark.slow
def test_standard_input_to_wav_needs_no_pyav_and_no_parser(studio):
    program = (
        "import sys; from sglang_drama3.speak import main; code = main(sys.argv[1:]);"
        " assert not {'av', 'pyebur128', 'pysubs2', 'fast_ebook', 'torch'} & set(sys.modules);"
        " sys.exit(code)"
    )
    command = [sys.executable, "-c", program, "-", "-o", "out.wav", "--url", studio.url]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run(command, input=b"BEN: Hello.", env=environment, check=True)
    assert len(samples()) == FRAMES * FRAME


def test_a_program_can_stream_one_request_to_a_file(studio):
    async def stream():
        clip = reference(read_cast(["ANNA=anna.wav"])["anna"], 0)
        async with connect(studio.url, KEY) as client:
            assert "ben" in await client.voices()
            async with client.speech({"input": "Hi.", "references": [clip]}, ["anna"]) as reply:
                with audio_file(Path("hi.flac"), 44100) as file:
                    file.write(np.frombuffer(await reply.read(), np.int16))
            return await client.outcome(reply)

    assert asyncio.run(stream())["finish_reason"] == "stop"
    assert soundfile.info("hi.flac").frames == FRAMES * FRAME
