"""The model against outside implementations, within the tolerances that come with their data."""

import json
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from drama3_kernels import fused, reference
from drama3_kernels.reference.dense import normalize, total
from drama3_kernels.reference.moe import dequantize
from sglang_drama3.engine.core import Engine
from sglang_drama3.engine.plan import EngineOptions, Prefill, StepPlan
from sglang_drama3.model.config import ModelConfig
from sglang_drama3.model.loader import load_weights
from sglang_drama3.probes.forcing import forced_logits
from sglang_drama3.takes import Sampling
from sglang_drama3.verify.logits import distance, reference_logits
from tests.kernels.where import needs_gpu

CPU, CONTEXT = torch.device("cpu"), 640
FLOAT32 = {"rtol": 0, "atol": 2e-4}
# Median relative errors in bfloat16 with FP8 expert inputs.
TOKEN_LIMIT, CODES_LIMIT = 0.09, 0.05


@cache
def load(folder, device):
    return load_weights(folder, ModelConfig.load(folder), device, CONTEXT)


@pytest.fixture(scope="module")
def cases(golden):
    tensors = load_file(golden / "model.safetensors")
    requests = json.loads((golden / "requests.json").read_bytes())["requests"]

    def field(name):
        return [tensors[f"{request['name']}.{name}"] for request in requests]

    assert len(requests) == 10
    return SimpleNamespace(
        prompts=[rows.numpy() for rows in field("prompt_rows")],
        forced=torch.stack(field("forced_frames")).numpy(),
        hidden=torch.stack(field("hidden")),
        token=torch.stack(field("main_logits")),
        codes=torch.stack(field("code_logits")),
        greedy=[rows.numpy() for rows in field("greedy_frames")],
        endings=[request["greedy"] for request in requests],
    )


def spying(**spies):
    """The reference operations. A spy gets an operation's result, then its arguments."""

    def wrap(name):
        def call(*args):
            result = getattr(reference, name)(*args)
            spies.get(name, lambda *_: None)(result, *args)
            return result

        return call

    return SimpleNamespace(**{name: wrap(name) for name in reference.__all__})


def test_teacher_forced_logits_and_hidden_states(tiny, cases):
    weights, hidden = load(tiny, CPU), []

    def keep_hidden(_, stream, norm, head, batch):
        if head is weights.token_head:
            hidden.append(normalize(total(stream), norm)[batch.logit_rows])

    # One frame more, since the token logits after the last forced frame are given too.
    forced = np.concatenate([cases.forced, cases.forced[:, :1]], 1)
    logits = forced_logits(spying(logits=keep_hidden), weights, cases.prompts, forced)
    torch.testing.assert_close(torch.stack(hidden, 1), cases.hidden, **FLOAT32)
    torch.testing.assert_close(logits.token, cases.token, **FLOAT32)
    torch.testing.assert_close(logits.codes[:, :-1], cases.codes, **FLOAT32)


def test_one_prompt_pass_gives_the_logits_of_decoding(tiny, cases):
    logits = reference_logits(load(tiny, CPU), cases.prompts[:3], cases.forced[:3])
    torch.testing.assert_close(logits.token, cases.token[:3, :-1], **FLOAT32)
    torch.testing.assert_close(logits.codes, cases.codes[:3], **FLOAT32)


def test_every_layer_and_the_last_cache(tiny, golden):
    trace, weights = load_file(golden / "trace.safetensors"), load(tiny, CPU)
    backbone, normalised, caches = [], [], []

    def keep_input(_, stream, norm, *rest):
        normalised.append(normalize(total(stream), norm))

    def keep_last(result, stream, norm, *rest):
        if norm is weights.tower[-1].final_norm:
            keep_input(result, stream, norm)

    ops = spying(
        embed=lambda stream, *_: backbone.append(total(stream)),
        moe=lambda stream, *_: backbone.append(total(stream)),
        tower_input=keep_input,
        tower_step=keep_input,
        logits=keep_last,
        attention=lambda _, qkv, core, cache, batch: caches.append(cache[batch.pages]),
    )
    rows = trace["rows"].numpy()
    forced_logits(ops, weights, [rows], rows[None, :1])  # the last slot's label is a text row

    # Neighbouring channels make a rope pair in the checkpoint; the loader moves them apart.
    keys, values = caches[-1].unbind(2)
    turned = 2 * weights.tower[-1].mixer.core.rope.shape[-1]
    keys[..., :turned] = keys[..., :turned].unflatten(-1, (2, -1)).mT.flatten(-2).clone()
    got = {
        "rows": trace["rows"],
        "backbone_input": backbone[0],
        "backbone_layers": torch.stack(backbone[1:]),
        "hidden": normalised[0],
        "tower_layers": torch.stack(normalised[1:]),
        "tower_last_k": keys,
        "tower_last_v": values,
    }
    torch.testing.assert_close(got, trace, **FLOAT32)


@pytest.mark.parametrize("repetition_aware", [False, True])
def test_greedy_frames(tiny, cases, repetition_aware):
    count = len(cases.prompts)
    options = EngineOptions(count, context=CONTEXT, kv_rows=count * CONTEXT, snapshots=0)
    engine = Engine(tiny, CPU, options, legal_codes=64, weights=load(tiny, CPU))
    pages = np.arange(1, count * CONTEXT + 1, dtype=np.int32).reshape(count, CONTEXT)
    greedy = Sampling(top_k=1, repetition_aware=repetition_aware)
    prefills = tuple(
        Prefill(i + 1, rows, 0, len(rows), pages[i, : len(rows)], greedy)
        for i, rows in enumerate(cases.prompts)
    )
    wanted = []
    for frames, ending in zip(cases.greedy, cases.endings, strict=True):
        end = [[engine.config.eos_token] + [0] * 10] * (ending["finish"] == "eos")
        # The resample is random, so with it on only the frames before the first repeat are known.
        wanted.append(
            (frames.tolist() + end)[: ending["first_repeat"] if repetition_aware else None]
        )

    takes = [[row] for row in engine.launch(StepPlan(prefills=prefills)).rows().tolist()]
    while running := [i for i in range(count) if len(takes[i]) < len(wanted[i])]:
        at = np.array([len(cases.prompts[i]) + len(takes[i]) - 1 for i in running])
        sampled = engine.launch(StepPlan(np.array(running) + 1, at, pages[running, at])).rows()
        for i, row in zip(running, sampled.tolist(), strict=True):
            takes[i].append(row)
    assert takes == wanted


def test_block_fp8(golden):
    data = load_file(golden / "fp8.safetensors")
    weight = dequantize(data["weight"], data["weight_scale_inv"])
    torch.testing.assert_close(data["x"] @ weight.T, data["y"], **FLOAT32)


def assert_within_rounding(logits, token, codes):
    token, codes = distance(logits.token.cpu(), token), distance(logits.codes.cpu(), codes)
    print(f"token: {token}\ncodes: {codes}")
    assert token.median_error <= TOKEN_LIMIT
    assert codes.median_error <= CODES_LIMIT
    assert max(token.worst_error, codes.worst_error) < 1
    return token.median_error, codes.median_error


def test_the_rounded_reference_is_as_far_off_as_real_rounding(tiny, cases):
    """`verify` takes its limits from it. The data's makers saw 0.057 and 0.028."""
    logits = reference_logits(load(tiny, CPU), cases.prompts[:-1], cases.forced[:-1], rounded=True)
    errors = assert_within_rounding(logits, cases.token[:-1, :-1], cases.codes[:-1])
    assert errors == pytest.approx((0.057, 0.028), rel=0.3)


class TestOnGpu:
    pytestmark = needs_gpu

    def test_a_batch(self, tiny, cases):
        logits = forced_logits(fused, load(tiny, torch.device("cuda")), cases.prompts, cases.forced)
        assert_within_rounding(logits, cases.token[:, :-1], cases.codes)

    def test_lone_sequences(self, tiny, cases):
        weights = load(tiny, torch.device("cuda"))
        each = [
            forced_logits(fused, weights, [prompt], forced[None])
            for prompt, forced in zip(cases.prompts, cases.forced, strict=True)
        ]
        logits = type(each[0])(*map(torch.cat, zip(*each, strict=True)))
        assert_within_rounding(logits, cases.token[:, :-1], cases.codes)
