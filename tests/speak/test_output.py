"""The files that a run writes: their layout in time, their level, and their names."""

import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pysubs2
import pytest
import soundfile
import webvtt

from sglang_drama3.speak import master
from tests.speak.studio import FRAME, FRAMES, RATE, SECONDS, manifest, samples, takes

BOOK = """---
title: Low Tide
author: R. Marsh
---
## The quay: 1/2

Gulls wheeled.

BEN: [softly] Cast off.

## Über

CY: Aye.
"""
DUB = """1
00:00:02,000 --> 00:00:03,000
Hold the rope.

2
00:00:04,000 --> 00:00:04,250
Too late!

3
00:00:04,400 --> 00:00:06,000
Swim.
"""


def book(studio, *options):
    return studio.speak(*options, script=BOOK, name="book.md")


def silence(seconds):
    return np.zeros(round(seconds * RATE), np.int16)


def loudness(path):
    """By FFmpeg's meter, which shares no code with the one that `speak` uses."""
    with av.open(str(path)) as container:
        graph = av.filter.Graph()
        source = graph.add_abuffer(template=container.streams.audio[0])
        graph.link_nodes(source, graph.add("ebur128", "metadata=1"), graph.add("abuffersink"))
        graph.configure()
        for frame in container.decode(audio=0):
            graph.push(frame)
    graph.push(None)
    reading = None
    while True:
        try:
            reading = graph.pull().metadata.get("lavfi.r128.I", reading)
        except av.EOFError:
            return float(reading)


def decoded(path):
    with av.open(path) as container:
        return np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])


@pytest.mark.parametrize("name", ["out.wav", "out.FLAC"])
def test_takes_are_joined_unchanged_with_their_pauses(studio, name):
    pauses = ["--line-pause", "0.1", "--paragraph-pause", "0.5", "--chapter-pause", "1.5"]
    assert book(studio, "-o", name, *pauses) == 0
    gaps = map(silence, (0, 0.5, 0.1, 1.5, 0.5))
    joined = [piece for pair in zip(gaps, takes(), strict=True) for piece in pair]
    assert np.array_equal(samples(name), np.concatenate(joined))
    line = manifest()["lines"][2]
    assert (line["role"], line["line"], line["file"]) == ("BEN", 9, name)
    times = 2 * SECONDS + 0.6, 3 * SECONDS + 0.6
    assert (line["start"], line["end"]) == pytest.approx(times, abs=0.001)
    cue = pysubs2.load("out.speak.srt")[2]
    assert (cue.text, cue.start, cue.end) == ("Cast off.", *(round(1000 * t) for t in times))


@pytest.mark.parametrize("name", ["out.mp3", "out.ogg"])
def test_lossy_formats_at_another_speed(studio, name):
    assert studio.speak("-o", name, "--speed", "2", script="BEN: Hello.") == 0
    assert soundfile.info(name).duration == pytest.approx(SECONDS / 2, abs=0.06)


def test_a_wav_file_too_long_for_its_header_is_rf64(studio, monkeypatch):
    monkeypatch.setattr("sglang_drama3.speak.output._MOST_WAV_SAMPLES", 1000)
    studio.speak(script="BEN: Hello.")
    assert (soundfile.info("out.wav").format, len(samples())) == ("RF64", FRAMES * FRAME)


@pytest.mark.parametrize("name", ["out.m4b", "out.mp3"])
def test_chapter_marks_and_no_seams(studio, monkeypatch, name):
    monkeypatch.setattr("sglang_drama3.speak.lossy._STRETCH_S", 0.5)
    assert book(studio) == book(studio, "-o", name, "--bit-rate", "192") == 0
    with av.open(name) as file:
        assert (file.metadata["title"], file.metadata["artist"]) == ("Low Tide", "R. Marsh")
        marks = [(c["metadata"]["title"], c["start"] * c["time_base"]) for c in file.chapters()]
        assert name != "out.mp3" or file.streams.audio[0].bit_rate == 192_000
    second = pytest.approx(manifest()["lines"][3]["start"], abs=0.002)
    assert marks == [("The quay: 1/2", 0), ("Über", second)]
    exact, heard = samples() / 32768, decoded(name)
    assert 0 <= len(heard) - len(exact) < 1024
    assert np.std(heard[: len(exact)] - exact) < 0.05 * np.std(exact)


def test_a_file_for_each_chapter(studio):
    assert book(studio, "--per", "chapter", "-o", "out.flac", "--subtitles", "vtt") == 0
    assert sorted(path.name for path in Path("out").iterdir()) == [
        "01 The quay 1 2.flac",
        "01 The quay 1 2.speak.vtt",
        "02 Über.flac",
        "02 Über.speak.vtt",
    ]
    heading, line = takes()[3:]
    expected = np.concatenate([heading, silence(0.6), line])
    assert np.array_equal(samples("out/02 Über.flac"), expected)
    cues = webvtt.read("out/02 Über.speak.vtt")
    assert [(cue.voice, cue.text) for cue in cues] == [(None, "Über"), ("CY", "Aye.")]


def test_a_file_for_each_id(studio):
    table = "id,speaker,text\nq1.01,ben,One.\nshop/hello.wav,ben,Two.\n,ben,Three.\n"
    options = ["--per", "line", "-o", "out"]
    assert studio.speak(*options, script=table, name="lines.csv") == 0
    names = ["q1.01.wav", "shop/hello.wav", "0003 ben.wav"]
    for name, take in zip(names, takes(), strict=True):
        assert np.array_equal(samples(f"out/{name}"), take)
    Path("out/mine.wav").touch()
    studio.speak(*options, script=table.replace("q1.01", "q2"), name="lines.csv")
    assert not studio.asked
    assert {path.name for path in Path("out").glob("*.*")} == {"q2.wav", names[2], "mine.wav"}
    studio.speak(*options, script="id,speaker,text\nother,ben,Four.", name="quest2.csv")
    assert len(list(Path("out").glob("*.*"))) == 4


def test_a_file_goes_with_its_row_whatever_ran_in_between(studio):
    def run(name, *ids):
        rows = "".join(f"{it},ben,Hi.\n" for it in ids)
        studio.speak("--per", "line", script=f"id,speaker,text\n{rows}", name=name)

    run("one.csv", "stays", "goes", "moves")
    studio.speak(name="one.csv")
    run("two.csv", "moves")
    run("one.csv", "stays")
    assert {path.stem for path in Path("out").iterdir()} == {"stays", "moves"}


@pytest.mark.parametrize(
    "name",
    ["../up", "{}/rooted", "a/../../b", "..\\up", "C:x", "..", "nul", "x" * 300, "A", "to/x"],
)
def test_an_id_stays_inside_the_folder(studio, tmp_path, name):
    Path("out").mkdir()
    Path("out/to").symlink_to(tmp_path)
    table = f"id,speaker,text\na,ben,One.\n{name.format(tmp_path)},ben,Two."
    assert studio.speak("--per", "line", script=table, name="lines.csv") == 1
    assert "line 3: the id" in studio.messages or "through a link" in studio.messages
    assert not studio.asked


def test_subtitles_are_short_and_stay_text(studio):
    words = "He wrote <i>no</i> & {\\an8} --> then left the room. " * 8
    studio.speak("--voice", "ben", "--subtitles", "vtt", script=words)
    cues = webvtt.read("out.speak.vtt")
    assert len(cues) == 8
    assert cues[0].raw_text.startswith("He wrote &lt;i&gt;no&lt;/i&gt; &amp;")
    assert [cue.start for cue in cues[1:]] == [cue.end for cue in cues[:-1]]
    studio.speak("--voice", "ben")
    text = " ".join(cue.plaintext for cue in pysubs2.load("out.speak.srt"))
    assert text.split() == ("He wrote ‹i›no‹/i› & (\\an8) --› then left the room. " * 8).split()


def test_a_dub_keeps_time_and_lists_overruns(studio):
    assert studio.speak("--voice", "ben", script=DUB, name="out.srt") == 0
    assert Path("out.srt").read_text() == DUB
    assert studio.said == [
        "Hold the rope. [audio tokens: 22]",
        "Swim. [audio tokens: 34]",
        "Too late! [audio tokens: 5]",
    ]
    expected = silence(6)
    for start, take in zip((2, 4, 4.4), takes(), strict=True):
        expected[round(start * RATE) :][: len(take)] += take
    assert np.array_equal(samples(), expected)
    assert studio.messages.count("overruns") == 1
    assert "line 6, NARRATOR overruns its cue by 0.31 s: Too late!" in studio.messages
    assert [line["overrun"] for line in manifest()["lines"]] == [0, 0.307, 0]
    studio.speak("--voice", "ben", script=DUB.replace(":02,", ":01,", 1), name="out.srt")
    assert studio.said == ["Hold the rope. [audio tokens: 43]"]


def test_loud_lines_that_overlap_do_not_wrap_around(studio):
    studio.shape = lambda tone: 30_000 + tone / 10
    studio.speak("--voice", "ben", script=DUB, name="film.srt")
    overlap = samples()[round(4.4 * RATE) : round(4.55 * RATE)]
    assert overlap.min() > 28_000
    assert (overlap == 32767).mean() < 0.01


@pytest.mark.parametrize(("target", "peak"), [(-27, -2), (-16, -3)])
def test_loudness_is_met_under_the_peak(studio, target, peak):
    studio.shape = lambda tone: tone * np.where(np.arange(len(tone)) % 12_000 < 300, 2.5, 0.3)
    assert book(studio, "--loudness", str(target), "--peak", str(peak)) == 0
    assert loudness("out.wav") == pytest.approx(target, abs=0.3)
    level = np.abs(samples())
    assert level.max() <= 32767 * 10 ** (peak / 20)
    assert np.convolve(level == level.max(), [1, 1, 1]).max() < 3  # no flat tops
    assert "warning" not in studio.messages


def test_loudness_out_of_reach_is_reported(studio):
    assert studio.speak("--loudness", "-6", "--peak", "-12", script="BEN: Hello.") == 0
    assert float(studio.messages.partition("reaches ")[2].split()[0]) == pytest.approx(
        loudness("out.wav"), abs=0.3
    )
    assert np.abs(samples()).max() <= 32767 * 10 ** (-12 / 20)


def test_a_line_too_short_for_the_meter_gets_its_level_too(studio):
    studio.frames["Hi"] = 4
    studio.speak("--per", "line", "--loudness", "-30", script="BEN: Hi.")
    soundfile.write("looped.wav", np.tile(samples("out/0001 ben.wav"), 10), RATE)
    assert loudness("looped.wav") == pytest.approx(-30, abs=0.3)


@pytest.mark.parametrize("seed", range(5))
def test_the_limiter_holds_and_does_not_depend_on_blocks(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    signal = (rng.standard_t(3, 20_000) * 9000).astype(np.int32)
    padded = np.pad(signal, 5000)
    track = SimpleNamespace(
        samples=len(signal), overlaps=True, read=lambda a, b: padded[5000 + a : 5000 + b]
    )
    whole = np.concatenate(list(master.Master(track, print).blocks()))
    assert np.all(whole.astype(int) * signal >= 0)
    assert np.all(np.abs(whole) <= np.abs(signal))
    monkeypatch.setattr(master, "_BLOCK", int(rng.integers(100, 3000)))
    assert np.array_equal(np.concatenate(list(master.Master(track, print).blocks())), whole)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_audio(studio):
    studio.speak("--voice", "ben", script="".join(f"Line {n}.\n\n" for n in range(11)))
    tracemalloc.start()
    studio.speak("--voice", "ben", "--paragraph-pause", "30", "--loudness", "-20")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < Path("out.wav").stat().st_size / 3
