"""The reference sampler against golden distributions, and against its rules written out."""

import json
import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from drama3_kernels import reference
from drama3_kernels.batch import SLOT_ROW, SLOT_WINDOW, WINDOW
from drama3_kernels.reference.sampling import gumbel, survivors
from sglang_drama3.takes import Sampling
from tests.kernels.sampling import sampling_batch, vocabulary_of


def by_the_rules(logits, temperature, top_k, top_p, keep_edge):
    """The probability of each column, by walking down the ranking."""
    masses = [math.exp((x - max(logits)) / max(temperature, 1e-5)) for x in logits]
    total, kept, before = sum(masses), np.zeros(len(logits)), 0.0
    for rank, column in enumerate(sorted(range(len(logits)), key=lambda i: -logits[i])):
        through = before + masses[column] / total
        if rank and (rank >= top_k or min(1, before if keep_edge else through) > top_p):
            break
        kept[column], before = masses[column], through
    return kept / kept.sum()


def samples(logits, codebook, count, window=(), first_seed=0, **settings):
    """The column that each of `count` seeds samples."""
    samplings = [Sampling(first_seed + seed, **settings) for seed in range(count)]
    batch = sampling_batch(samplings, [window] * count)
    logits = torch.as_tensor(logits, dtype=torch.float32).expand(1, count, -1)
    reference.sample(logits, batch, codebook, vocabulary_of(logits.shape[2] - (codebook == 0)))
    return batch.sampled[:, codebook + 1 if codebook else 0].numpy()


def variation(columns, probabilities):
    counts = np.bincount(columns, minlength=len(probabilities))
    return np.abs(counts / len(columns) - probabilities).sum() / 2


def test_golden_distributions(golden):
    data = load_file(golden / "sampling.safetensors")
    cases = json.loads((golden / "sampling.json").read_bytes())["cases"]
    cases = [case for case in cases if not case.get("legal_columns")]
    assert len(cases) == 14
    for case in cases:
        settings = case["temperature"], case["top_k"] or 4097, case["top_p"], case["edge"] == "keep"
        scores, capped = (
            survivors(data["logits"], *settings, case.get("epsilon") or 0.0),
            case["top_k"] > 0,
        )
        extra = scores.isfinite().sum(1) - torch.tensor(case["kept"])
        assert extra.abs().max() <= (0 if capped else 1), case["name"]
        error = (scores.softmax(1) - data[case["name"]]).abs().max()
        assert error <= (1e-5 if capped else 1e-3), case["name"]


def test_golden_reference_sampling_of_legal_codes(golden):
    """The server computes only a head's legal columns, so its top-p and top-k see no others."""
    data = load_file(golden / "sampling.safetensors")
    logits, expected = data["logits"][:, :1024], data["reference.2"][:, :1024]
    assert (survivors(logits, 1.0, 4097, 1.0, False).softmax(1) - expected).abs().max() <= 1e-5
    columns = samples(logits[0], 1, 2000, top_p=1.0, epsilon_cutoff=0.001)
    assert len(set(columns)) > 100  # codes have neither the floor nor the cap of 30
    # Fish's tests see every column. Given those, ours leave the same legal ones.
    stays = survivors(data["logits"], 1.0, 30, 0.9, False)[:, :1024].isfinite()
    whole = logits.where(stays.scatter(1, logits.argmax(1, keepdim=True), True), -torch.inf)
    assert (whole.softmax(1) - data["reference.3"][:, :1024]).abs().max() <= 1e-5


def test_reference_sampling_floors_the_token_and_drops_the_edge():
    logits = np.log([0.0005, 0.5, 0.3, 0.19, 0.0095])
    assert set(samples(logits, 0, 1000, top_p=1.0, epsilon_cutoff=0.01)) == {1, 2, 3}
    assert set(samples(logits, 0, 300, top_p=0.9, epsilon_cutoff=0.001)) == {1, 2}
    assert set(samples(logits, 0, 300, top_p=0.9)) == {1, 2, 3}
    assert set(samples(logits, 0, 50, top_p=1.0, epsilon_cutoff=0.9)) == {1}


def test_reference_sampling_takes_the_likeliest_token_on_a_repeat():
    logits, settings = np.log([0.3, 0.4, 0.2, 0.1]), {"top_p": 1.0, "epsilon_cutoff": 0.001}
    assert set(samples(logits, 0, 300, (2,), **settings)) == {0, 1, 3}
    assert set(samples(logits, 0, 300, (0, 3), **settings)) == {1, 2}  # end-of-speech repeats too


def test_golden_histogram_with_the_repeat_resample(golden):
    data = load_file(golden / "sampling.safetensors")
    logits, counts = data["logits"][1], data["ras.counts"].numpy()
    settings = {"temperature": 0.7, "top_k": 30, "top_p": 0.7}
    window = data["ras.window"].numpy()
    columns = [samples(logits, 0, 1000, window, 1000 * i, **settings) for i in range(10)]
    assert variation(np.concatenate(columns), counts / counts.sum()) <= 0.03
    plain = by_the_rules(logits.tolist(), 0.7, 30, 0.7, keep_edge=True)
    assert np.abs(plain - counts / counts.sum()).sum() / 2 > 0.1  # the resample is what is tested


@pytest.mark.parametrize("keep_edge", [False, True])
def test_survivors_follow_the_rules(keep_edge):
    rng = np.random.default_rng(0)
    for _ in range(300):
        logits = rng.normal(size=rng.integers(1, 70)) * rng.choice([0.1, 2, 30])
        logits = (logits.round() if rng.random() < 0.3 else logits).astype(np.float32)
        temperature = float(rng.choice([0, 0.2, 1, 5]))
        top_k, top_p = int(rng.integers(1, 80)), float(rng.choice([rng.random(), 1e-9, 1]))
        got = survivors(torch.from_numpy(logits)[None], temperature, top_k, top_p, keep_edge)
        expected = by_the_rules(logits.tolist(), temperature, top_k, top_p, keep_edge)
        np.testing.assert_allclose(got[0].softmax(0), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("codebook", "settings", "rules"),
    [
        (0, {}, (1.0, 99, 0.9, True)),
        (0, {"temperature": 2, "top_p": 0.3}, (2, 99, 0.3, True)),
        (0, {"top_k": 40, "top_p": 1}, (1.0, 40, 1, True)),
        (1, {}, (1.0, 30, 0.9, False)),
        (4, {"temperature": 2, "top_p": 0.3}, (2, 30, 0.3, False)),
        (9, {"top_k": 40, "top_p": 1}, (1.0, 30, 1, False)),
        (9, {"top_k": 3, "temperature": 0.5}, (0.5, 3, 0.9, False)),
    ],
)
def test_samples_have_the_distribution_of_their_codebook(codebook, settings, rules):
    logits = np.random.default_rng(1).normal(0, 0.7, 50)
    columns, expected = samples(logits, codebook, 6000, **settings), by_the_rules(logits, *rules)
    assert set(columns) == set(expected.nonzero()[0])
    assert variation(columns, expected) < 0.045  # chance alone gives up to 0.033


def test_the_resample_has_fixed_settings_and_spares_end_of_speech():
    logits = np.random.default_rng(2).normal(0, 0.5, 50)
    logits[7] = 2
    window = [7, *[20] * (WINDOW - 1)]
    again = samples(logits, 0, 6000, window, top_k=1)
    assert variation(again, by_the_rules(logits, 1.0, 30, 0.95, True)) < 0.045
    assert set(samples(logits, 0, 50, window, top_k=1, repetition_aware=False)) == {7}
    assert set(samples(logits, 0, 50, window[1:], top_k=1)) == {7}
    logits[0] = 3
    assert set(samples(logits, 0, 50, [0] * WINDOW, top_k=1)) == {0}


def test_a_sample_replaces_the_oldest_token_of_the_window():
    batch = sampling_batch([Sampling(top_k=1)], [np.arange(1, WINDOW + 1)], position=37)
    reference.sample(torch.arange(41.0)[None, None], batch, 0, vocabulary_of(40))
    window = batch.slot_table[1, SLOT_WINDOW : SLOT_WINDOW + WINDOW]
    assert sorted(window.tolist()) == [*range(2, WINDOW + 1), 40]
    assert batch.slot_table[1, SLOT_ROW : SLOT_ROW + 2].tolist() == [40, 39]


def test_end_of_speech_makes_a_text_row():
    batch, vocabulary = sampling_batch([Sampling(top_k=1)]), vocabulary_of(40)
    reference.sample(-torch.arange(41.0)[None, None], batch, 0, vocabulary)
    reference.sample(torch.arange(40.0)[None, None], batch, 1, vocabulary)
    assert batch.sampled[0, :3].tolist() == [vocabulary.eos, 0, 0]
    assert batch.labels[0, :2].tolist() == [vocabulary.codes] * 2


def test_noise_is_independent_across_seeds_positions_and_codebooks():
    seeds = torch.tensor([[low, high] for low in (0, 1, 2, -1) for high in (0, 1)]).int()
    noise = torch.cat(
        [
            gumbel(seeds, torch.full((8,), position), stream, 4097)
            for position in (0, 1, 256)
            for stream in (0, 1, 9, 255)
        ]
    )
    assert (noise.corrcoef() - torch.eye(len(noise))).abs().max() < 5 / 4097**0.5
    assert noise.mean() == pytest.approx(np.euler_gamma, abs=0.01)
    assert noise.std() == pytest.approx(math.pi / 6**0.5, abs=0.01)


def test_a_seed_counts_by_its_low_64_bits():
    def sampled(seed):
        return samples(np.zeros(1000), 0, 4, first_seed=seed, top_p=1).tolist()

    assert sampled(5) == sampled(5 + 2**64) != sampled(5 + 2**63)
    assert sampled(-4) == sampled(2**64 - 4)
