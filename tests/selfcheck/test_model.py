"""The start-up check names a kernel that is wrong."""

import pytest
import torch

from drama3_kernels import reference
from drama3_kernels.operands import Stream
from sglang_drama3.engine.plan import Capacity
from sglang_drama3.engine.pools import Pools
from sglang_drama3.errors import KernelMismatchError
from sglang_drama3.model.forward import Model
from sglang_drama3.selfcheck.model import check_kernels
from tests.selfcheck.fake_ops import SHAPES, SOUND, spoilt


def check(weights, ops):
    pools = Pools.allocate(weights, Capacity(1, 1, 0, 1, 0, 0))
    return check_kernels(Model(ops, weights, pools.memories, 24), SHAPES)


def in_first_row(change):
    def spoil(result, *_):
        tensor = result.residual if isinstance(result, Stream) else result
        tensor = tensor[-1] if isinstance(tensor, tuple) else tensor
        tensor[..., 0, :] = change(tensor[..., 0, :])
        return result

    return spoil


def test_sound_operations_pass_and_all_are_checked(weights):
    assert check(weights, SOUND) == dict.fromkeys(reference.__all__, 0)


@pytest.mark.parametrize("change", [lambda x: x.roll(1, -1), lambda x: x * torch.nan])
@pytest.mark.parametrize("name", sorted(set(reference.__all__) - {"sample"}))
def test_one_wrong_row(weights, name, change):
    with pytest.raises(KernelMismatchError, match=f"`{name}`"):
        check(weights, spoilt(name, in_first_row(change)))


def test_a_wrong_sample(weights):
    def spoil(_, logits, batch, *rest):
        batch.sampled[0] += 1

    with pytest.raises(KernelMismatchError, match="`sample`"):
        check(weights, spoilt("sample", spoil))


@pytest.mark.parametrize("entry", [0, -1])  # one that no step writes, and one that some do
@pytest.mark.parametrize(
    ("name", "pool"),
    [
        ("attention", lambda cache: cache),
        ("deltanet", lambda state: state.memory),
        ("deltanet", lambda state: state.history),
    ],
)
def test_a_wrong_write_behind_a_right_result(weights, name, pool, entry):
    def spoil(result, x, core, memory, batch):
        pool(memory)[entry] = 0
        return result

    with pytest.raises(KernelMismatchError, match=f"`{name}`"):
        check(weights, spoilt(name, spoil))


def test_a_fault_that_only_prompts_meet(weights):
    def spoil(result, x, core, memory, batch):
        return result * (1.2 if batch.has_prefills else 1)

    with pytest.raises(KernelMismatchError, match=r"`deltanet`.* 32 rows"):
        check(weights, spoilt("deltanet", spoil))
