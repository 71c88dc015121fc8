"""The start-up check passes rounding and refuses planted faults: in the kernels, given a GPU."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from drama3_kernels import fused, reference
from drama3_kernels.fused import tiles
from sglang_drama3.errors import KernelMismatchError
from sglang_drama3.probes.dummy_step import stateless_model
from sglang_drama3.selfcheck.model import check_kernels
from tests.kernels.real_shapes import REAL, random_weights, small_weights
from tests.kernels.where import needs_gpu
from tests.selfcheck import faults
from tests.selfcheck.fake_ops import ROUNDED, SHAPES


@pytest.fixture(scope="module", params=["stand-ins", pytest.param("kernels", marks=needs_gpu)])
def model(request):
    if request.param == "kernels":
        tiles.load()
        return stateless_model(fused, random_weights(REAL, "cuda"), 1024)
    # The kernels give `accumulate` its input in bfloat16, and it rounds nothing itself.
    ops = SimpleNamespace(**vars(ROUNDED) | {"accumulate": reference.accumulate})
    return stateless_model(ops, small_weights(torch.float32), 24)


def test_rounding_passes(model):
    assert check_kernels(model, SHAPES)["project"] > 1e-3


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: f"{shape.rows} rows")
@pytest.mark.parametrize("fault", [faults.swapped_scale, faults.dropped_expert])
def test_a_fault_of_the_experts_is_refused(model, fault, shape):
    with pytest.raises(KernelMismatchError, match="results of the `moe` kernels"):
        check_kernels(replace(model, ops=fault(model.ops)), [shape])


@pytest.mark.parametrize("shape", SHAPES[:2], ids=lambda shape: f"{shape.rows} rows")
def test_a_stale_state_is_refused(model, shape):
    with pytest.raises(KernelMismatchError, match="writes of the `deltanet` kernels"):
        check_kernels(replace(model, ops=faults.stale_state(model.ops)), [shape])
