"""Pools size themselves from free memory: here at the real sizes, on cards that are imagined."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from sglang_drama3.engine.plan import EngineOptions
from sglang_drama3.engine.pools import Pools
from tests.kernels.real_shapes import REAL, random_weights

GIB = 1 << 30
WEIGHT_BYTES = 38 * GIB
CARDS = {"H100": 79 * GIB, "H200": 140 * GIB, "B300": 268 * GIB}


@pytest.fixture(scope="module")
def full():
    weights = random_weights(REAL, "meta")
    recurrent, _, attention = weights.backbone
    return replace(weights, backbone=(recurrent, recurrent, recurrent, attention) * 10)


def fit(weights, free, **options):
    """The pools of a card with `free` bytes, on the meta device."""
    head = SimpleNamespace(device=torch.device("cuda"), dtype=torch.bfloat16)
    allocate = Pools.allocate
    with (
        mock.patch("torch.cuda.mem_get_info", return_value=(free, free)),
        mock.patch.object(Pools, "allocate", lambda _, *rest: allocate(weights, *rest)),
    ):
        return Pools.fit(replace(weights, token_head=head), EngineOptions(**options))


def used(pools):
    return sum(tensor.nbytes for tensor in (*pools.tensors(), pools.slot_table))


@pytest.mark.parametrize("state_dtype", [None, "float32"])
@pytest.mark.parametrize("card", CARDS)
def test_defaults_fit_the_card_and_leave_the_reserve(full, card, state_dtype):
    free = CARDS[card] - WEIGHT_BYTES
    pools = fit(full, free, state_dtype=state_dtype)
    capacity = pools.capacity
    assert used(pools) <= free - EngineOptions().reserved_bytes
    assert capacity.max_running >= 128
    assert capacity.snapshots >= 32
    assert capacity.kv_rows >= max(capacity.context, 1000 * capacity.max_running)
    assert pools.memories[0].memory.dtype == getattr(torch, state_dtype or "bfloat16")


def test_more_memory_never_gives_less(full):
    sizes = [fit(full, free * GIB).capacity for free in (12, 16, 24, 41, 102, 230)]
    for field in ("max_running", "snapshots", "kv_rows"):
        counts = [getattr(capacity, field) for capacity in sizes]
        assert counts == sorted(counts) and counts[0] < counts[-1], field


def test_a_snapshot_takes_no_room_for_deferred_updates(full):
    def megabytes(running, snapshots):
        return used(fit(full, 41 * GIB, max_running=running, snapshots=snapshots, kv_rows=1)) / 1e6

    assert round(megabytes(2, 1) - megabytes(1, 1)) == 42
    assert round(megabytes(1, 2) - megabytes(1, 1)) == 34


def test_options_are_kept(full):
    options = {"max_running": 300, "snapshots": 0, "kv_rows": 20000, "context": 4096}
    capacity = fit(full, 41 * GIB, **options).capacity
    assert {name: getattr(capacity, name) for name in options} == options


@pytest.mark.parametrize(
    ("free", "options"),
    [(41, {"max_running": 2000}), (41, {"kv_rows": 10**7}), (41, {"snapshots": 5000}), (9, {})],
)
def test_too_little_memory_is_refused_with_the_shortfall(full, free, options):
    with pytest.raises(MemoryError, match=r"need \d+\.\d GiB more"):
        fit(full, free * GIB, **options)


def test_an_unknown_state_dtype_is_refused(weights):
    with pytest.raises(ValueError, match=r"state_dtype .* float16"):
        Pools.fit(weights, EngineOptions(state_dtype="float16"))
