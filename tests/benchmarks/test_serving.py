"""The serving benchmark, against mock servers. It meets a real one in test_seedtts.py."""

import base64
import io
import json
import shlex
import wave
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import mean

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import serving, serving_client, serving_report
from benchmarks.serving_client import FRAME_BYTES, Stream
from benchmarks.serving_summary import summarize
from benchmarks.serving_workload import FRAME_SECONDS, Load, Workload
from sglang_drama3.script.settings import ScriptSettings
from sglang_drama3.script.splitter import split_script

SIZES = (4096, *[1024] * 9)
MOCK = shlex.quote(str(Path(__file__).with_name("mock_server.py")))


@pytest.fixture
def measure(tmp_path):
    def measure(behaviours, *loads):
        flags = ["--model-path", str(tmp_path), "--output", str(tmp_path / "out")]
        flags += [f"--server={name}={{python}} {MOCK} {{port}} {name}" for name in behaviours]
        status = serving.main([*flags, *(f"--load={load}" for load in loads)])
        assert not [p for p in psutil.Process().children() if MOCK in " ".join(p.cmdline())]
        return status, json.loads((tmp_path / "out" / "results.json").read_text())

    return measure


def voices_of(requests):
    return [json.dumps(body["references"]) for body in requests]


def test_the_workload_has_the_statistics_of_seed_tts_eval():
    requests = Workload(Load(1, requests=500), SIZES, 0).measured
    assert mean(body["max_new_tokens"] for body in requests) == pytest.approx(94, rel=0.05)
    frames = [len(body["references"][0]["vq_codes"][0]) for body in requests]
    assert mean(frames) == pytest.approx(101.5, rel=0.05)
    repeats = mean(a == b for a, b in pairwise(voices_of(requests)))
    assert repeats == pytest.approx(422 / 1088, abs=0.05)


def test_only_a_fixed_cast_is_cached_before_it_is_measured():
    loads = [*Load.parse("streams=1,2"), *Load.parse("streams=2 voices=4 reference_seconds=30")]
    one, two, cast = (Workload(load, SIZES, 0) for load in loads)
    assert not set(voices_of(two.measured)) & set(voices_of(two.warm_up + one.measured))
    assert set(voices_of(cast.measured)) == set(voices_of(cast.warm_up))
    assert len(set(voices_of(cast.measured))) == 4
    assert len(cast.measured[0]["references"][0]["vq_codes"][9]) == 646
    assert two.measured == Workload(loads[1], SIZES, 0).measured  # the same for every server


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.tuples(st.integers(0, 400), st.integers(1, 12)), min_size=1, max_size=8))
def test_a_stream_stalls_when_a_chunk_comes_after_all_earlier_audio_has_played(chunks):
    arrivals = list(accumulate(gap_ms / 1000 for gap_ms, _ in chunks))
    heard = accumulate(frames * FRAME_SECONDS for _, frames in chunks)
    late = any(at - arrivals[0] > had for at, had in zip(arrivals[1:], heard, strict=False))
    stream = Stream(arrivals, [frames * FRAME_BYTES for _, frames in chunks], arrivals[-1])
    summary = summarize([stream], 2.0)
    assert summary["stalled_requests"] == late
    assert summary["frames_per_s"] == pytest.approx(sum(frames for _, frames in chunks) / 2)


def test_two_servers_end_up_side_by_side_in_a_table_and_a_plot(measure, tmp_path, capsys):
    status, results = measure(["steady", "stalls"], "streams=12,13 rounds=1")
    assert status == 0
    assert [result["summary"]["stalled_requests"] for result in results] == [0, 0, 12, 13]
    asked = Workload(Load(12, rounds=1), SIZES, 0).measured
    seconds = mean(body["max_new_tokens"] for body in asked) * FRAME_SECONDS
    for result in results[::2]:
        assert result["summary"]["audio_duration_mean_s"] == pytest.approx(seconds, abs=1e-4)
        assert result["summary"]["cached_share"] == 0.25
    assert results[2]["summary"]["first_chunk_frames_median"] == 1
    assert "|  | stalls rounds=1 | 12 | 13 |" in capsys.readouterr().out
    serving_report.main([str(tmp_path / "out/results.json"), "--plot", str(tmp_path / "again.png")])
    assert (tmp_path / "again.png").read_bytes() == (tmp_path / "out/serving.png").read_bytes()


def test_a_server_that_dies_keeps_its_earlier_levels_and_the_next_one_runs(measure, monkeypatch):
    monkeypatch.setattr(serving, "find_spec", lambda name: None)  # as without matplotlib
    status, results = measure(["dies", "steady"], "streams=1,2")
    measured = [(result["server"], result["streams"]) for result in results]
    assert (status, measured) == (1, [("dies", 1), ("steady", 1), ("steady", 2)])


@pytest.mark.parametrize(
    ("behaviour", "field", "count"),
    [("breaks", "failed_requests", 3), ("guards", "guard_events", 12)],
)
def test_a_broken_stream_or_a_guard_event_spoils_the_run(measure, behaviour, field, count):
    status, (result,) = measure([behaviour], "streams=1")
    assert (status, result["summary"][field]) == (1, count)


def test_long_requests_are_reported_apart_from_the_short_ones(measure):
    _, (result,) = measure(["steady"], "streams=2 long_takes=1 long_prompts=1 long_rows=300")
    assert result["summary"]["completed_requests"] == 12
    assert result["beside"]["long prompts"]["completed_requests"] > 0
    seconds = result["beside"]["long takes"]["audio_duration_mean_s"]
    assert seconds == pytest.approx(300 * FRAME_SECONDS, abs=1e-4)


@pytest.mark.parametrize(("kind", "streamed"), [("clips", True), ("whole", False)])
def test_clips_are_wav_files_that_repeat_as_voices_do(kind, streamed):
    requests = Workload(*Load.parse(f"{kind}=1 requests=60"), SIZES, 0).measured
    assert all(body["stream"] == streamed and "references" not in body for body in requests)
    clips = {body["ref_audio"] for body in requests}
    assert 28 < len(clips) < 46
    for clip in clips:
        with wave.open(io.BytesIO(base64.b64decode(clip.partition(",")[2]))) as file:
            assert 3 < file.getnframes() / file.getframerate() < 6.4


def test_calls_come_at_their_rate_in_voices_that_are_cached():
    calls = Workload(*Load.parse("calls=50"), SIZES, 0)
    assert len(calls.measured) == len(calls.send_times) == pytest.approx(1000, rel=0.1)
    assert calls.send_times == sorted(calls.send_times) and 19.8 < calls.send_times[-1] < 20
    assert set(voices_of(calls.measured)) == set(voices_of(calls.warm_up))


def test_a_book_splits_into_the_chunks_asked_for():
    (body,) = Workload(*Load.parse("book=1 parallel_chunks=32"), SIZES, 0).measured
    settings = ScriptSettings()
    assert len(split_script(body["input"], settings.chunk_bytes, settings.chunk_speakers)) == 30
    assert (body["parallel_chunks"], body["stream"]) == (32, False)


def test_each_server_gets_the_calls_and_books_that_it_can_serve(measure, monkeypatch, capsys):
    monkeypatch.setattr(serving_client, "HEAD_START_S", 0.1)
    monkeypatch.setattr(serving, "find_spec", lambda name: None)  # spares the plot
    status, results = measure(["sglang-drama3", "other"], "beside=3 seconds=1", "book=1")
    assert status == 0
    variants = [result["variant"] for result in results]
    assert variants == ["beside seconds=1", "book", "beside seconds=1"]
    asked = Workload(*Load.parse("beside=3 seconds=1"), SIZES, 0).measured
    seconds = mean(body["max_new_tokens"] for body in asked) * FRAME_SECONDS
    for result in results[::2]:  # at 24 and at 44.1 kHz
        assert result["summary"]["completed_requests"] == len(asked)
        assert result["summary"]["audio_duration_mean_s"] == pytest.approx(seconds, abs=1e-3)
        assert result["beside"]["bulk"]["completed_requests"] > 3
    assert "| other | its bulk |" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--load voices=4", "a load is streams="),
        ("--load 'calls=5 rounds=2'", "calls= takes seconds"),
        ("--load 'clips=1 whole=2'", "not whole"),
        ("--load 'book=1 chunks=0'", "chunks must be at least 1"),
        ("--load streams=0", "streams must be"),
        ("--load 'streams=1 rounds=-1'", "rounds must be"),
        ("--load 'streams=1 meta=absent.lst'", "absent.lst"),
        ("--server 'mine=./serve.sh 8000'", "{port}"),
        ("--server ours --server 'ours --vocoder.process vocoder'", "label of its own"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(flags, message, capsys):
    with pytest.raises(SystemExit):
        serving.main(shlex.split(flags))
    assert message in capsys.readouterr().err
