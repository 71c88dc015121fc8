"""`sglang-drama3 verify` on a CPU, with stand-ins on trial."""

import itertools
import time

import numpy as np
import pytest
import torch

from drama3_kernels.operands import Stream
from sglang_drama3.cli.main import main
from sglang_drama3.verify import parts, takes
from sglang_drama3.verify.codec import Finding
from sglang_drama3.verify.logits import distance
from tests.selfcheck import faults
from tests.selfcheck.fake_ops import ROUNDED, SHAPES, SOUND, spoilt


@pytest.fixture
def verification(checkpoint, monkeypatch):
    monkeypatch.setattr(parts, "TEXTS", ("Hi.", "Bye now."))
    monkeypatch.setattr(parts, "FRAMES", 3)
    monkeypatch.setattr(parts, "served_shapes", lambda: SHAPES[:2])
    return lambda ops: parts.Verification(checkpoint, torch.device("cpu"), ops)


def failures(lines):
    return [line.text for line in lines if line.passed is False]


@pytest.mark.slow
def test_sound_operations_pass(verification, capsys):
    assert verification(SOUND).run() == []
    report = capsys.readouterr().out
    for words in ("moe ", "token, fast path, alone", "codes, fast path, batched", "[3, 3]", "dB"):
        assert words in report
    assert "token head, alone" in report and "embedding, batched" in report


@pytest.mark.slow
def test_failed_parts_are_named_and_the_rest_still_run(verification, monkeypatch, capsys):
    monkeypatch.setattr(parts, "verify_codec", lambda *_: [Finding("decoder, dB", 12, 35)])
    wrong = spoilt("tower_step", lambda stream, *_: Stream(stream.residual.roll(1, 1)))
    assert verification(wrong).run() == ["kernels", "layers", "logits", "codec"]
    failed = [line for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
    steps = [f"tower input {n}, {path}" for path in ("alone", "batched") for n in range(1, 11)]
    logits = ("codes, fast path, alone", "codes, fast path, batched")
    names = ("`tower_step`", *steps, *logits, "decoder")
    assert all(name in line for name, line in zip(names, failed, strict=True))


def test_a_fault_of_the_one_row_kernels_shows_alone(verification):
    wrong = spoilt("deltanet", lambda out, *_: -out if len(out) == 1 else out)
    failed = failures(verification(wrong).logits())
    assert failed and all("alone" in text for text in failed)


@pytest.mark.slow
def test_the_logits_pass_rounding_and_fail_planted_faults(verification, monkeypatch):
    monkeypatch.setattr(parts, "FRAMES", 8)
    run = verification(ROUNDED)
    assert failures(run.logits()) == []
    for fault in (faults.swapped_scale, faults.dropped_expert, faults.stale_state):
        run._ops = fault(ROUNDED)
        failed = " ".join(failures(run.logits()))
        assert "token, fast path, alone" in failed and "token, fast path, batched" in failed


@pytest.mark.slow
def test_experts_that_only_meet_ties_are_reported_as_not_judged(verification):
    sound = verification(SOUND)
    sound._weights.backbone[1].moe.front.zero_()
    lines = [line for line in sound.layers() if line.text.startswith("experts 1,")]
    assert len(lines) == 2
    assert all(line.passed is None and "not judged" in line.text for line in lines)


def test_an_engine_that_samples_other_codes_fails(verification, monkeypatch):
    def shifted(*args):
        rows = takes.sample_takes(*args)
        rows[..., 2:] = (rows[..., 2:] + 1) % 128
        return rows

    monkeypatch.setattr(parts, "sample_takes", shifted)
    (failed,) = failures(verification(SOUND).logits())
    assert "the engine sampled" in failed


@pytest.mark.slow
def test_results_that_vary_fail(verification, monkeypatch):
    calls = itertools.count()
    unsteady = spoilt("logits", lambda logits, *_: logits + 1e-6 * next(calls))

    def decode(*_):
        time.sleep(0.01)  # leaves the GIL to the model
        return np.array([next(calls)])

    monkeypatch.setattr(takes, "decode", decode)
    logits, samples = failures(verification(unsteady).concurrency())
    assert "logits" in logits and "samples" in samples


def test_distance():
    expected = torch.tensor([[3.0, 4.0], [4.0, 3.0], [0.0, 1.0]])
    got = torch.tensor([[3.0, 4.0], [3.0, 4.0], [0.0, 1.1]])
    kl = torch.distributions.kl_divergence(
        *(torch.distributions.Categorical(logits=each) for each in (expected, got))
    )
    assert distance(got, expected) == pytest.approx(
        (0.1, 2**0.5 / 5, float(kl.mean()), 2 / 3), abs=1e-6
    )
    got[0, 0] = torch.nan
    assert distance(got, expected).worst_error == torch.inf


def test_the_command_needs_a_gpu_before_it_fetches_anything(capsys, tmp_path):
    assert main(["verify", "--model-path", str(tmp_path), "--device", "cuda:99"]) == 1
    assert "no CUDA device 99" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["verify", "--model-path", str(tmp_path), "--device", "cpu"])
    assert "must be cuda" in capsys.readouterr().err
