"""The block-by-block comparison of `verify`, with stand-ins on trial."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from drama3_kernels.operands import Stream
from drama3_kernels.reference.dense import total
from sglang_drama3.verify.layers import Block, compare_blocks, notable
from tests.model.checkpoints import load, random_tensors, small_config, write
from tests.selfcheck.fake_ops import ROUNDED, SOUND, spoilt

PERIOD = ["linear_attention"] * 3 + ["full_attention"]
PROMPTS, FRAMES = (1, 6), 4  # a prompt of one row is padded


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    config = small_config(
        {
            "text_config.num_hidden_layers": 40,
            "text_config.layer_types": PERIOD * 10,
            "text_config.mlp_layer_types": ["moe"] * 40,
        }
    )
    return load(write(tmp_path_factory.mktemp("deep"), config, random_tensors(config)))


def compare(ops, weights):
    vocabulary, random = weights.embeddings.vocabulary, np.random.default_rng(0)
    columns = 1 + len(weights.embeddings.codes)
    prompts = [np.zeros((rows, columns), np.int32) for rows in PROMPTS]
    for rows in prompts:
        rows[:, 0] = random.integers(256, size=len(rows))
    takes = random.integers(vocabulary.codes, size=(len(prompts), FRAMES, columns), dtype=np.int32)
    takes[..., 0] = vocabulary.semantic_start + takes[..., 1]
    return compare_blocks(ops, weights, prompts, takes, vocabulary.codes)


def faults(ops, weights):
    """The names of the blocks that fail alone, and of those that fail in a batch."""
    runs = compare(ops, weights)
    return [[block.name for block in notable(run) if block.error > block.limit] for run in runs]


def test_the_reference_matches_in_every_row_of_every_block(deep):
    alone, batched = compare(SOUND, deep)
    assert len(alone) == len(batched) == 1 + 2 * 40 + 3 * len(deep.tower) + 3
    assert [len(take) for take in batched[1].errors] == [rows + FRAMES - 1 for rows in PROMPTS]
    assert max(error for block in alone + batched for error in block.rows) < 1e-3


@pytest.mark.slow
def test_rounding_does_not_compound(deep):
    assert faults(ROUNDED, deep) == [[], []]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "weight_of"),
    [
        ("DeltaNet 38", lambda weights: weights.backbone[38].mixer.out),
        ("attention 39", lambda weights: weights.backbone[39].mixer.out),
        ("tower feed-forward 2", lambda weights: weights.tower[2].ffn_down),
    ],
)
def test_a_small_fault_in_one_late_block_is_named(deep, name, weight_of):
    def accumulate(residual, x, weight):
        return ROUNDED.accumulate(residual, x * (1.1 if weight is weight_of(deep) else 1), weight)

    wrong = SimpleNamespace(**vars(ROUNDED) | {"accumulate": accumulate})
    assert faults(wrong, deep) == [[name], [name]]


@pytest.mark.slow
def test_a_fault_of_the_one_row_experts_shows_alone(deep):
    def spoil(out, stream, norm, moe, batch):
        hit = moe is deep.backbone[37].moe and stream.shape[0] == 1
        return Stream(total(stream), (1.2 if hit else 1) * (total(out) - total(stream))[None])

    assert faults(spoilt("moe", spoil), deep) == [["experts 37"], []]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "layer"), [("DeltaNet", 36), ("attention", 35)])
def test_a_fault_in_carried_state_is_named(deep, kind, layer):
    """Every call's result is right, given the state that it finds."""

    def spoil(out, _, core, state, batch):
        if core is deep.backbone[layer].mixer.core:
            (state.memory if kind == "DeltaNet" else state).mul_(0.8)
        return out

    assert faults(spoilt(kind.lower(), spoil), deep) == [[f"{kind} {layer}"]] * 2


def test_a_fault_in_a_head_is_named(weights):
    last = weights.tower[-1].final_norm
    wrong = spoilt("logits", lambda out, _, norm, *rest: out * (1.1 if norm is last else 1))
    assert faults(wrong, weights) == [["code head 2"]] * 2


def test_a_nan_blames_only_the_block_that_made_it(weights):
    wrong = spoilt("deltanet", lambda out, *_: out * torch.nan)
    assert faults(wrong, weights) == [["DeltaNet 0"]] * 2


def test_a_buffer_may_be_reused_once_its_block_has_ended(weights):
    def spoil(out, stream, *_):
        stream.residual.zero_()
        return out

    assert faults(spoilt("moe", spoil), weights) == [[], []]


def test_only_deltanet_is_spared_a_row_and_only_a_finite_one():
    errors = [[0.3, 0.01, 0.02], [0.01, 0.2]]
    assert Block("DeltaNet", 0, errors).error == 0.02
    assert Block("attention", 0, errors).error == 0.3
    assert Block("DeltaNet", 0, [[0.01, torch.inf]]).error == torch.inf
