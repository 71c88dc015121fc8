"""The fused sampler, which does not sort, samples exactly what the reference samples."""

import numpy as np
import pytest
import torch

from drama3_kernels import fused, reference
from sglang_drama3.takes import Sampling
from tests.kernels.sampling import sampling_batch, vocabulary_of
from tests.kernels.steps import assert_all_equal
from tests.kernels.where import DEVICE, ON_GPU, runs_kernels

pytestmark = runs_kernels
CODES, LEGAL_CODES, ROWS = (4096, 1024, 512) if ON_GPU else (62, 48, 24)
VOCABULARY = vocabulary_of(CODES)


def random_sampling(rng):
    return Sampling(
        seed=int(rng.integers(-(2**63), 2**63)),
        temperature=rng.choice([0.0, 0.3, 0.7, 1.0, 2.0]),
        top_p=rng.choice([1e-6, 0.31, 0.73, 0.9, 1.0]),
        top_k=int(rng.choice([0, 0, 1, 2, 30, 45, 2**40])),
        repetition_aware=bool(rng.random() < 0.7),
        epsilon_cutoff=rng.choice([0.0, 0.0, 0.0, 0.0011, 0.03, 0.9]),
    )


def random_logits(rng, rows, columns):
    """Flat to peaked. Every other row is rounded, so that many of its columns tie."""
    logits = rng.normal(size=(rows, columns)) * rng.choice([0.5, 2.0, 8.0], (rows, 1))
    logits[::2] = logits[::2].round()
    return torch.tensor(logits, dtype=torch.float32, device=DEVICE)[None]


def tables(batch):
    return [batch.sampled, batch.labels, batch.slot_table]


@pytest.mark.parametrize("seed", range(4 if ON_GPU else 1))
def test_random_settings_and_logits(seed):
    rng = np.random.default_rng(seed)
    token = random_logits(rng, ROWS + 3, -(-(1 + CODES) // 16) * 16)
    token[0, 1::5, 0] += 20  # these rows mostly end
    token[..., 1 + CODES :] = 1000  # the head's padding
    windows = token[0, :, : 1 + CODES].topk(3).indices.cpu().numpy()
    samplings = [random_sampling(rng) for _ in range(ROWS)]
    mine, theirs = (sampling_batch(samplings, windows, 21 + seed, 3, DEVICE) for _ in range(2))
    for codebook in (0, 1, 9):
        logits = random_logits(rng, ROWS + 3, LEGAL_CODES) if codebook else token
        fused.sample(logits, mine, codebook, VOCABULARY)
        reference.sample(logits, theirs, codebook, VOCABULARY)
        assert_all_equal(tables(mine), tables(theirs))
    assert 0 < (mine.sampled[:ROWS, 0] == VOCABULARY.eos).sum() < ROWS


def test_broken_logits_still_give_legal_codes():
    """A code indexes tables, so one bad row must not fault the step that others share."""
    batch = sampling_batch([Sampling(seed) for seed in range(4)], device=DEVICE)
    for codebook, columns in ((0, -(-(1 + CODES) // 16) * 16), (1, LEGAL_CODES)):
        logits = torch.zeros(1, 4, columns, device=DEVICE)
        logits[0, 0], logits[0, 1], logits[0, 2] = torch.nan, torch.inf, -torch.inf
        logits[0, 3, ::2] = torch.nan
        fused.sample(logits, batch, codebook, VOCABULARY)
    assert batch.sampled.min() >= 0
    assert (batch.sampled[:, :3].cpu() <= torch.tensor([CODES, CODES - 1, LEGAL_CODES - 1])).all()
