"""FlashInfer's experts run only on Blackwell. A stand-in computes what its documentation says."""

import inspect
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from drama3_kernels import fused
from drama3_kernels.fused import tiles
from sglang_drama3.engine.shapes import Shape
from sglang_drama3.selfcheck.model import compare
from sglang_drama3.tuning import model as tuning
from tests.kernels.real_shapes import in_rows, with_experts
from tests.kernels.steps import Step, dummy_step
from tests.kernels.where import runs_kernels
from tests.selfcheck.fake_ops import SOUND

pytestmark = runs_kernels
STEP = Step(Shape(4, 4), (5, 9, 20))


def documented(call):
    from flashinfer.tllm_enums import ActivationType, Fp8QuantizationType, RoutingMethodType

    assert call.routing_method_type == RoutingMethodType.Renormalize  # top-k, then softmax
    assert call.fp8_quantization_type == Fp8QuantizationType.DeepSeekFp8
    assert call.activation_type == ActivationType.Swiglu.value
    assert call.do_finalize and not call.use_shuffled_weight and call.weight_layout == 0
    assert call.routing_bias is call.n_group is call.routed_scaling_factor is None
    assert (call.local_expert_offset, call.local_num_experts) == (0, call.num_experts)
    assert all(x.is_contiguous() for x in vars(call).values() if isinstance(x, torch.Tensor))
    (rows, width), inner = call.hidden_states.shape, call.intermediate_size
    assert call.routing_logits.shape == (rows, call.num_experts)
    assert call.routing_logits.isfinite().all()
    assert call.hidden_states_scale.shape == (width // 128, rows)
    assert call.gemm1_weights.shape == (call.num_experts, 2 * inner, width)
    for operand in (call.hidden_states, call.gemm1_weights, call.gemm2_weights):
        assert operand.dtype == torch.float8_e4m3fn

    def product(x, weights, scales, expert):
        scale = scales[expert].repeat_interleave(128, 0).repeat_interleave(128, 1)
        return (weights[expert].float() * scale) @ x

    x = call.hidden_states.float() * call.hidden_states_scale.T.repeat_interleave(128, 1)
    best, chosen = call.routing_logits.topk(call.top_k)
    call.output.zero_()
    for row in range(rows):
        for share, expert in zip(best[row].softmax(0), chosen[row], strict=True):
            both = product(x[row], call.gemm1_weights, call.gemm1_weights_scale, expert)
            hidden = both[:inner] * F.silu(both[inner:])  # up first, then gate
            call.output[row] += share * product(
                hidden, call.gemm2_weights, call.gemm2_weights_scale, expert
            )


def wrong(call):
    documented(call)
    call.output.neg_()


def unavailable(call):
    raise RuntimeError("cannot download the cubins")


@pytest.fixture
def install(monkeypatch):
    """Makes the card a B300, and puts a stand-in behind the installed function's signature."""
    library = pytest.importorskip("flashinfer.fused_moe")
    signature, candidates = inspect.signature(library.trtllm_fp8_block_scale_moe), tiles.candidates

    def on_blackwell(problem):
        with (
            mock.patch("torch.cuda.is_available", return_value=True),
            mock.patch("torch.cuda.get_device_capability", return_value=(10, 3)),
        ):
            return candidates(problem)

    def install(stand_in):
        def call(*args, **kwargs):
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            stand_in(SimpleNamespace(**bound.arguments))

        spy = mock.Mock(side_effect=call)
        monkeypatch.setattr(library, "trtllm_fp8_block_scale_moe", spy)
        return spy

    monkeypatch.setattr(tiles, "candidates", on_blackwell)
    with mock.patch.dict(tiles.table, clear=True):
        yield install


@pytest.fixture
def dummy(weights):
    made = dummy_step(with_experts(weights, in_rows), STEP)
    made.model = replace(made.model, ops=SimpleNamespace(**vars(SOUND) | {"moe": fused.moe}))
    return made


@pytest.fixture
def problem(weights):
    experts, width, _ = weights.backbone[0].moe.down.shape
    return tiles.Problem("moe", experts, width, STEP.shape.rows)


def test_only_a_tuned_table_selects_it_and_then_it_matches(install, dummy, problem):
    spy = install(documented)
    assert tiles.pick(*problem) != tiles.LIBRARY
    tiles.table[str(problem)] = tiles.LIBRARY
    assert compare(dummy)["moe"] < 0.1
    assert spy.called


@pytest.mark.parametrize(
    ("stand_in", "seconds", "taken"),
    [(documented, 0.5, True), (documented, 2, False), (wrong, 0.5, False), (unavailable, 0, False)],
)
def test_tuning_takes_it_only_if_right_and_faster(
    install, dummy, problem, stand_in, seconds, taken
):
    def chosen():
        return tiles.table[str(problem)] == tiles.LIBRARY

    spy = install(stand_in)
    timer = SimpleNamespace(seconds=lambda *_: seconds if chosen() else 1)
    tuning._choose(problem, dummy, timer, dummy.bookmark())
    assert spy.called
    assert chosen() == taken
