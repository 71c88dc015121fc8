"""How a take is cut into steps, and what shares them, does not change what it samples."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from drama3_kernels import reference
from sglang_drama3.engine.core import Engine
from sglang_drama3.engine.plan import Prefill, StepPlan
from sglang_drama3.engine.pools import Pools
from sglang_drama3.engine.shapes import Shape
from sglang_drama3.engine.uploads import Uploader
from sglang_drama3.model.forward import Model
from sglang_drama3.probes.dummy_step import random_rows
from sglang_drama3.takes import Sampling
from tests.engine.scene import OPTIONS, rows_by_slot, scene, with_a_reused_slot

LEGAL_CODES, FRAMES = 24, 6
PAGES = np.arange(1, OPTIONS.kv_rows + 1, dtype=np.int32).reshape(4, -1)


@pytest.fixture
def engine(folder, weights, monkeypatch):
    """Its pools start as NaN, so that reading what was never written shows."""
    monkeypatch.setattr(Pools, "fit", poisoned(Pools.fit))
    return Engine(folder, torch.device("cpu"), OPTIONS, LEGAL_CODES, weights)


def poisoned(allocate):
    def make(*args):
        pools = allocate(*args)
        for tensor in pools.tensors():
            tensor.fill_(torch.nan)
        return pools

    return make


def prefill(slot, rows, sampling, start=0, end=None, pages=None, **more):
    end, pages = end or len(rows), PAGES[slot - 1] if pages is None else pages
    return Prefill(slot, rows, start, end, pages[:end], sampling, **more)


def run(engine, *prefills):
    return engine.launch(StepPlan(prefills=prefills)).rows().tolist()


def decode(engine, slot, position, frames):
    sampled = []
    for at in range(position, position + frames):
        plan = StepPlan(np.array([slot]), np.array([at]), PAGES[slot - 1, at : at + 1])
        sampled += engine.launch(plan).rows().tolist()
    return sampled


def alone(engine, rows, sampling, frames=FRAMES):
    return run(engine, prefill(2, rows, sampling)) + decode(engine, 2, len(rows), frames - 1)


def random_take(weights, seed):
    rng = np.random.default_rng(seed)
    return rng, random_rows(rng, rng.integers(30, 100), weights.embeddings, 0.6), Sampling(seed)


def test_batched_equals_alone(engine, weights):
    takes, plans = scene(weights.embeddings)
    batched = rows_by_slot(plans, [engine.launch(plan).rows() for plan in plans])
    assert batched == {slot: alone(engine, *takes[slot], len(batched[slot])) for slot in takes}


def test_padding_changes_nothing(engine, weights):
    _, plans = scene(weights.embeddings)
    pools, padded = poisoned(Pools.allocate)(weights, engine.capacity), []
    for plan in plans:
        batch = Uploader(pools, weights.embeddings).batch(plan, Shape(96, 4, 3, 9))
        Model(reference, weights, pools.memories, LEGAL_CODES).step(batch)
        padded.append(batch.sampled[batch.logit_rows >= 0].tolist())
    assert padded == [engine.launch(plan).rows().tolist() for plan in plans]
    assert all(tensor[0].isnan().all() for tensor in pools.tensors())


@pytest.mark.parametrize("waits", [True, False])
def test_a_tail_may_follow_the_next_backbone_unless_a_slot_is_rewritten(engine, weights, waits):
    plans = with_a_reused_slot(scene(weights.embeddings)[1])
    pools, batches, tails = poisoned(Pools.allocate)(weights, engine.capacity), [], []
    model = Model(reference, weights, pools.memories, LEGAL_CODES)
    for previous, plan in pairwise([StepPlan(), *plans]):
        if waits and plan.rewrites_slots_of(previous):
            model.tail(*tails.pop())
        batch = Uploader(pools, weights.embeddings).batch(plan)
        sample = model.sampler(batch)
        stream = model.backbone(batch, sample)
        if tails:
            model.tail(*tails.pop())
        tails.append((model.neck(stream, batch, sample), batch, sample))
        batches.append(batch)
    model.tail(*tails.pop())
    late = [batch.sampled[batch.logit_rows >= 0].tolist() for batch in batches]
    assert (late == [engine.launch(plan).rows().tolist() for plan in plans]) == waits


def test_only_new_settings_or_pages_of_a_running_slot_count_as_a_rewrite(weights):
    _, rows, sampling = random_take(weights, 0)
    earlier = StepPlan(np.array([1]), np.array([5]), PAGES[0, 5:6], (prefill(2, rows, sampling),))
    for slot, rewrites in [(1, True), (2, True), (3, False)]:
        prompt, moved = prefill(slot, rows, sampling), (slot, PAGES[3])
        assert StepPlan(prefills=(prompt,)).rewrites_slots_of(earlier) == rewrites
        assert StepPlan(remaps=(moved,)).rewrites_slots_of(earlier) == rewrites
    assert not replace(earlier, prefills=()).rewrites_slots_of(earlier)


@pytest.mark.parametrize("seed", range(3))
def test_a_prompt_in_prefills_equals_a_whole_one(engine, weights, seed):
    rng, rows, sampling = random_take(weights, seed)
    cut, last = rng.integers(2, len(rows) - 4), len(rows)
    sampled = []
    for start, end in pairwise([0, 1, cut, cut + 1, cut + 3, last - 1, last]):
        sampled += run(engine, prefill(1, rows, sampling, start, end))
    assert sampled + decode(engine, 1, last, FRAMES - 1) == alone(engine, rows, sampling)


@pytest.mark.parametrize("seed", range(3))
def test_a_restored_snapshot_equals_a_cold_start(engine, weights, seed):
    rng, rows, sampling = random_take(weights, seed)
    points = sorted(rng.choice(np.arange(1, len(rows) - 1), 2, replace=False).tolist())
    first = run(engine, prefill(1, rows, sampling, snapshots=((points[0], 0), (points[1], 1))))
    assert first + decode(engine, 1, len(rows), FRAMES - 1) == alone(engine, rows, sampling)
    for snapshot in (0, 1, 0):  # a snapshot outlives its use
        cached = points[snapshot]
        other = np.concatenate([rows[: cached + 1], random_rows(rng, 3, weights.embeddings, 0.5)])
        pages = np.concatenate([PAGES[0, :cached], PAGES[2, cached:]])
        warm = run(engine, prefill(3, other, sampling, cached, None, pages, restore=snapshot))
        assert warm + decode(engine, 3, len(other), FRAMES - 1) == alone(engine, other, sampling)


@pytest.mark.parametrize("seed", range(3))
def test_a_take_resumes_from_its_own_frames(engine, weights, seed):
    _, rows, sampling = random_take(weights, seed)
    sampling = replace(sampling, top_k=2)  # repeats often, so the window must be rebuilt too
    whole = alone(engine, rows, sampling, 15)
    resumed = np.concatenate([rows, np.array(whole[:7], np.int32)])
    assert alone(engine, resumed, sampling, 8) == whole[7:]


def test_pages_can_move_under_a_running_take(engine, weights):
    _, rows, sampling = random_take(weights, 0)
    sampled = run(engine, prefill(1, rows, sampling), prefill(3, rows, sampling))[:1]
    engine.launch(StepPlan(remaps=((1, PAGES[2, :20]),), prefills=(prefill(4, rows, sampling),)))
    run(engine, prefill(4, rows[::-1][:20], sampling, pages=PAGES[0]))  # takes the freed pages
    assert sampled + decode(engine, 1, len(rows), FRAMES - 1) == alone(engine, rows, sampling)


def test_the_seed_decides_every_codebook_and_codes_stay_legal(engine, weights):
    _, rows, _ = random_take(weights, 0)
    takes = np.array([alone(engine, rows, Sampling(seed)) for seed in (1, 1, 2)])
    assert (takes[0] == takes[1]).all()
    assert (takes[0] != takes[2]).any(0).all()
    assert takes[..., 2:].max() < LEGAL_CODES <= takes[..., 1].max()
