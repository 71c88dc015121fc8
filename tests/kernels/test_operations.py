"""Each fused operation beside its reference: at the real sizes on a GPU, else interpreted."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from drama3_kernels import fused, reference
from drama3_kernels.launch import compile_only
from drama3_kernels.operands import in_blocks
from drama3_kernels.reference.dense import total
from sglang_drama3.engine.plan import Capacity, Prefill, StepPlan
from sglang_drama3.engine.pools import Pools
from sglang_drama3.engine.uploads import Uploader
from sglang_drama3.selfcheck.model import compare
from sglang_drama3.takes import Sampling
from tests.kernels import steps
from tests.kernels.real_shapes import in_rows, small_weights, with_experts
from tests.kernels.steps import dummy_step
from tests.kernels.where import DEVICE, ON_GPU, runs_kernels

pytestmark = runs_kernels
STEPS = steps.REAL_STEPS if ON_GPU else steps.SMALL_STEPS
# The interpreter takes seconds a step, so there only the first test goes through them all.
STATE_STEPS = (
    ["one row", "49 of 64 rows", "two snapshots"] if ON_GPU else ["one row", "short prompts"]
)

# The worst row's relative error. One rounding to bfloat16 gives 0.0017. Experts with FP8 inputs
# are judged by a reference that rounds as they do; losing the least of eight would give 0.2.
FLOAT32_LIMIT, BFLOAT16_LIMIT, FP8_LIMIT = 1e-4, 0.025, 0.01


@pytest.fixture(scope="module", autouse=True)
def _compile_side_by_side(weights):
    if ON_GPU:
        variants = [(step, None) for step in {step.shape: step for step in STEPS.values()}.values()]
        variants += [(STEPS[name], torch.float32) for name in STATE_STEPS]
        with compile_only():
            for step, state_dtype in variants:
                dummy_step(weights, step, state_dtype).step()


def assert_close(dummy):
    errors = compare(dummy)
    print(", ".join(f"{name} {error:.2g}" for name, error in errors.items()))
    assert sorted(errors) == fused.__all__
    exact = dummy.model.weights.token_head.dtype == torch.float32
    limits = dict.fromkeys(errors, FLOAT32_LIMIT if exact else BFLOAT16_LIMIT) | {"sample": 0}
    if len(dummy.batch.slots) > 1:
        limits["moe"] = FP8_LIMIT
    assert {name: error for name, error in errors.items() if not error <= limits[name]} == {}


@pytest.mark.parametrize("name", STEPS)
def test_each_operation_matches_its_reference(weights, name):
    assert_close(dummy_step(weights, STEPS[name]))


@pytest.mark.parametrize("name", STATE_STEPS)
def test_float32_states_beside_bfloat16_weights(weights, name):
    weights = weights if ON_GPU else small_weights(torch.bfloat16)
    assert_close(dummy_step(weights, STEPS[name], torch.float32))


@pytest.mark.parametrize("name", STEPS if ON_GPU else ["2 of 4 rows"])
def test_routed_experts_with_no_shared_one_to_hide_behind(weights, name):
    def routed_only(layer):
        silent = torch.zeros_like(layer.moe.shared_down)
        return replace(layer, moe=replace(layer.moe, shared_down=silent))

    backbone = tuple(map(routed_only, weights.backbone))
    assert_close(dummy_step(replace(weights, backbone=backbone), STEPS[name]))


@pytest.mark.parametrize("name", ["one row", "49 of 64 rows" if ON_GPU else "2 of 4 rows"])
def test_experts_in_rows_and_in_blocks_give_the_same_bits(weights, name):
    def outputs(lay_out):
        dummy = dummy_step(with_experts(weights, lay_out), STEPS[name])
        assert_close(dummy)
        stream = dummy.model.backbone(dummy.batch, lambda logits, book: None)
        return total(stream)[dummy.batch.slots > 0]

    assert torch.equal(outputs(lambda up: in_blocks(up).contiguous()), outputs(in_rows))


@pytest.mark.parametrize("name", STEPS if ON_GPU else ["short prompts"])
def test_nan_in_padding_and_idle_memory_changes_nothing(weights, name):
    clean, poisoned = dummy_step(weights, STEPS[name]), dummy_step(weights, STEPS[name])
    live, sampling = clean.batch.slots > 0, clean.batch.logit_rows >= 0
    logits = {"clean": [], "poisoned": []}

    def keep_logits(op, result, run="clean"):
        if op == "logits":
            logits[run].append(result[:, sampling])

    def poison_padding(op, result):
        keep_logits(op, result, "poisoned")
        for part in result if isinstance(result, tuple) else (result,):
            if part is not None:
                part[..., ~(sampling if op == "logits" else live), :] = torch.nan

    steps.watch(clean, keep_logits)
    clean.step()
    for tensor, read, _ in steps.pools_and_uses(poisoned):
        tensor[~read] = torch.nan
    before = [tensor.clone() for tensor, _, _ in steps.pools_and_uses(poisoned)]
    steps.watch(poisoned, poison_padding)
    with steps.fresh_buffers_hold_nan():
        poisoned.step()

    steps.assert_all_equal(logits["poisoned"], logits["clean"])
    steps.assert_all_equal(steps.everything_written(poisoned), steps.everything_written(clean))
    for (tensor, _, written), old in zip(steps.pools_and_uses(poisoned), before, strict=True):
        torch.testing.assert_close(tensor[~written], old[~written], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("lengths", [(3,), (8, 13)] if ON_GPU else [(8, 13)])
def test_deltanet_state_carries_from_a_prompt_through_many_steps(weights, lengths):
    """One step cannot show this: the fused state defers updates, and the reference's does not."""
    mixer, count, frames = weights.backbone[0].mixer, len(lengths), 100 if ON_GPU else 20
    capacity = Capacity(count, 1, 0, max(lengths) + frames, 0, 0)
    pools, exact = (Pools.allocate(weights, capacity, dtype) for dtype in (None, torch.float32))
    for tensor in pools.tensors():
        tensor.fill_(torch.nan)
    slots, rows = np.arange(1, count + 1), np.zeros((max(lengths), 11), np.int32)
    prefills = [
        Prefill(i + 1, rows[:n], 0, n, rows[:n, 0], Sampling()) for i, n in enumerate(lengths)
    ]
    plans = [StepPlan(prefills=tuple(prefills))]
    plans += [StepPlan(slots, np.add(lengths, frame), 0 * slots) for frame in range(frames)]
    generator, uploader = (
        torch.Generator(DEVICE).manual_seed(0),
        Uploader(pools, weights.embeddings),
    )
    for plan in plans:
        batch = uploader.batch(plan)
        u = mixer.into.new_empty(len(batch.slots), len(mixer.into)).normal_(generator=generator)
        got = fused.deltanet(u, mixer.core, pools.memories[0], batch)
        expected = reference.deltanet(u, mixer.core, exact.memories[0], batch)
        errors = (got - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.max() <= (BFLOAT16_LIMIT if ON_GPU else FLOAT32_LIMIT)
