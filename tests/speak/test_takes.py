"""Kept takes: what is rendered again, retakes, and runs that are cut short."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from sglang_drama3.speak import client
from tests.api.scripted import serve_scripted, wait_until
from tests.speak.studio import manifest, samples, take_paths, takes

SCENE = "BEN: One.\nBEN: Two.\nBEN: Three.\nBEN: Two.\n"
FORMAT_1 = Path(__file__).with_name("format_1")


def kept_count():
    return len(list(Path("out.takes/takes").glob("*.wav")))


def test_only_what_changed_is_rendered(studio):
    studio.speak(script=SCENE)
    first, before = Path("out.wav").read_bytes(), takes()
    assert not np.array_equal(before[1], before[3])
    assert (studio.speak(), studio.asked) == (0, [])
    assert Path("out.wav").read_bytes() == first
    assert studio.speak(script="BEN: Zero.\n\n" + SCENE.replace("Three", "Four")) == 0
    assert studio.said == ["Four.", "Zero."]
    assert (studio.speak(script=SCENE), studio.asked) == (0, [])
    assert Path("out.wav").read_bytes() == first


@pytest.mark.parametrize(
    "option",
    ["--seed=1", "--speed=1.5", "--temperature=0.5", "--language=de", "--sample-rate=48000"],
)
def test_all_that_shapes_a_take_is_in_its_key(studio, option):
    studio.speak(script="BEN: One.")
    assert (studio.speak(option), len(studio.said)) == (0, 1)


@pytest.mark.slow
def test_another_model_renders_again(studio, checkpoint, tmp_path, monkeypatch):
    studio.speak("--voice", "anna.wav", script="One.")
    monkeypatch.setattr("tests.api.scripted.MODEL_NAME", "/models/other")
    with serve_scripted(checkpoint, tmp_path / "store") as server:
        assert (studio.use(server).speak("--voice", "anna.wav"), studio.said) == (0, ["One."])
    assert "the model is other" in studio.messages


def test_kept_takes_are_joined_anew_without_a_server(studio):
    studio.speak("--seed", "5", script=SCENE)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        studio.url = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert studio.speak("-o", "out.flac", "--paragraph-pause", "0") == 0
        assert np.array_equal(samples("out.flac"), np.concatenate(takes()))
        assert studio.speak("--retake", "1") == 1
        assert "no server answers" in studio.messages


def test_a_long_paragraph_is_rendered_and_edited_in_parts(studio):
    sentences = [f"Sentence number {n} goes by." for n in range(150)]
    studio.speak("--voice", "ben", script=" ".join(sentences))
    assert sum(text.count("goes by") for text in studio.said) == 150
    assert len(manifest()["lines"][0]["parts"]) == 5
    studio.speak("--voice", "ben", script=" ".join(sentences).replace("75 goes", "75 runs"))
    assert 0 < sum(text.count("Sentence") for text in studio.said) < 40


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-2],
        lambda data: data[:999] + bytes([data[999] ^ 1]) + data[1000:],
        lambda data: data[:24] + b"\0" + data[25:],
        lambda data: data.replace(b'"stop"', b'"stoq"'),
    ],
)
def test_a_damaged_take_is_rendered_again(studio, damage):
    studio.speak(script=SCENE)
    first, path = samples(), take_paths()[2]
    path.write_bytes(damage(path.read_bytes()))
    assert (studio.speak(), studio.said) == (0, ["Three."])
    assert "is damaged" in studio.messages
    assert np.array_equal(samples(), first)


def test_damaged_records_are_named(studio):
    studio.speak(script="CY: One.")
    for path in Path("out.takes").rglob("*.json"):
        path.write_text(
            path.read_text().replace("1,", "2,", 2).replace('"format": 2', '"format": 1')
        )
    Path("out.takes/work.json").write_text("{")
    assert studio.speak() == 0
    assert studio.messages.count("is damaged") == 2


def test_a_retake_and_the_way_back(studio):
    studio.speak("--seed", "7", script=SCENE)
    first = samples()
    assert (studio.speak("--seed", "7", "--retake", "4"), studio.said) == (0, ["Two."])
    assert [line["take"] for line in manifest()["lines"]] == [1, 1, 1, 2]
    second = samples()
    assert not np.array_equal(first, second)
    assert studio.speak("--retake", "4", "--direction", "in tears", "--seed", "99") == 0
    assert studio.said == ["[in tears] Two."]
    assert (manifest()["seed"], manifest()["lines"][3]["parts"][0]["seed"]) == (7, 99)
    third = samples()
    for options, audio in ((["--use-take=4"], second), (["--use-take=4=1"], first), ([], first)):
        assert (studio.speak(*options), studio.asked) == (0, [])
        assert np.array_equal(samples(), audio)
    studio.speak("--use-take", "5=3", script=f"\n{SCENE}")
    assert np.array_equal(samples(), third)


@pytest.mark.parametrize(
    ("name", "script", "at", "new"),
    [
        ("scene.txt", "BEN: One.\nBEN: Yes.\nBEN: Two.\nBEN: Yes.\n", 0, "BEN: Yes.\n"),
        ("lines.csv", "id,name,text\na,ben,Yes.\nb,ben,Yes.\nc,ben,Yes.\n", 1, "z,ben,Yes.\n"),
    ],
)
def test_lines_with_the_same_words_keep_their_own_takes(studio, name, script, at, new):
    studio.speak("--retake", "4", "--direction", "in tears", script=script, name=name)
    before, lines = take_paths(), script.splitlines(keepends=True)
    studio.speak(script="".join([*lines[:at], new, *lines[at:]]), name=name)
    assert (studio.said, take_paths()[1:]) == (["Yes."], before)
    studio.speak(script="".join([lines[0], *lines[2:]]), name=f"draft 2 {name}")
    assert not studio.asked
    assert (take_paths()[-1], manifest()["lines"][-1]["direction"]) == (before[-1], "in tears")


@pytest.mark.parametrize("step", ["--retake=1", "--recast=CY"])
def test_an_interrupted_retake_or_recast_is_not_made_twice(studio, monkeypatch, step):
    def interrupt(*_):
        raise KeyboardInterrupt

    studio.speak(script="CY: One.")
    with monkeypatch.context() as patch:
        patch.setattr("sglang_drama3.speak.command.write_tracks", interrupt)
        assert (studio.speak(step), studio.said) == (130, ["One."])
    assert (studio.speak(step), studio.asked) == (0, [])
    assert (studio.speak(step), studio.said) == (0, ["One."])


def test_a_proxy_whose_server_restarts_costs_no_line(studio, monkeypatch):
    check, refusals = client._check, [502] * 5

    async def behind_a_proxy(reply, roles=None):
        if roles and refusals:
            reply.status = refusals.pop()
        await check(reply, roles)

    monkeypatch.setattr(client, "_check", behind_a_proxy)
    assert (studio.speak(script="BEN: One."), refusals) == (0, [])


def test_a_line_is_found_by_id_or_words(studio):
    table = "id,speaker,text\n3,ben,Who is [sighs] there?\nq2,ben,Only me."
    studio.speak(script=table, name="lines.csv")
    for wanted, words in (("q2", "Only"), ("3", "Who"), ("WHO IS THERE", "Who")):
        studio.speak("--retake", wanted, name="lines.csv")
        assert [text.split()[0] for text in studio.said] == [words]


@pytest.mark.slow
def test_lines_render_side_by_side(studio):
    studio.held.add("Line")
    script = "".join(f"BEN: Line {n}.\n" for n in range(130))
    with ThreadPoolExecutor() as pool:
        run = pool.submit(studio.speak, "--jobs", "120", script=script)
        wait_until(lambda: studio.running == 120 or run.done())
        studio.held.clear()
    assert (run.result(), studio.most_running) == (0, 120)
    assert [line["text"] for line in manifest()["lines"]] == [f"Line {n}." for n in range(130)]


@pytest.mark.slow
def test_a_full_server_only_slows_the_run(studio, checkpoint, tmp_path):
    script = "".join(f"CY: Line {n}.\n" for n in range(12))
    with serve_scripted(checkpoint, tmp_path / "store", max_requests=2) as server:
        assert studio.use(server).speak(script=script) == 0
    assert len(studio.said) == 12


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_an_interrupted_run_goes_on(studio, number):
    Path("scene.txt").write_text(SCENE)
    Path("out.wav").write_bytes(b"finished")
    studio.held.add("Three")
    command = ["-m", "sglang_drama3", "speak", "scene.txt", "-o", "out.wav", "--url", studio.url]
    with subprocess.Popen(
        [sys.executable, *command],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # CI may ignore it
    ) as process:
        wait_until(lambda: kept_count() == 3 or process.poll() is not None)
        second_run = studio.speak()
        process.send_signal(number)
    assert (second_run, "another run is using" in studio.messages) == (1, True)
    assert process.returncode == (-number if number == signal.SIGKILL else 130)
    assert Path("out.wav").read_bytes() == b"finished"
    wait_until(lambda: studio.running == 0)
    studio.held.clear()
    assert (studio.speak(), studio.said) == (0, ["Three."])


@pytest.mark.parametrize("comes_back", [True, False])
@pytest.mark.slow
def test_a_server_that_goes_away(studio, checkpoint, tmp_path, monkeypatch, comes_back):
    studio.held.add("Three")
    options = ["--voice", "anna.wav", "--wait", "60" if comes_back else "0.2"]
    with ThreadPoolExecutor() as pool, socket.socket() as port:
        with serve_scripted(checkpoint, tmp_path / "store") as server:
            run = pool.submit(studio.use(server).speak, *options, script="One.\n\nThree.")
            wait_until(lambda: (kept_count(), studio.running) == (1, 1) or run.done())
        port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        port.bind(("127.0.0.1", server.port))
        studio.held.clear()
        if not comes_back:
            assert (run.result(), kept_count()) == (1, 1)
            assert "goes on from the finished takes" in studio.messages
            return
        monkeypatch.setattr(socket, "create_server", lambda address: port)
        monkeypatch.setattr(type(server.backend), "generate", server.backend.generate)
        with serve_scripted(checkpoint, tmp_path / "store"):
            assert run.result() == 0
    assert studio.said == ["One.", "Three.", "Three."]


def test_format_1_opens_whole(studio):
    """Its takes, its invented voice and its choice of a retake, with nothing rendered."""
    shutil.copytree(FORMAT_1, "out.takes")
    assert (studio.speak(script="CY: One.\nCY: Two."), studio.asked) == (0, [])
    lines = manifest()["lines"]
    assert [(line["take"], line["direction"]) for line in lines] == [(1, None), (2, "softly")]
    assert (manifest()["seed"], lines[1]["parts"][0]["seed"]) == (7, 99)
    assert [len(take) for take in takes()] == [3 * 2048] * 2


def test_a_later_format_is_left_alone(studio):
    Path("out.takes").mkdir()
    Path("out.takes/work.json").write_text(json.dumps({"format": 2}))
    assert studio.speak(script=SCENE) == 1
    assert "has format 2; this release reads format 1" in studio.messages
