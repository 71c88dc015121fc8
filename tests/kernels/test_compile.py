"""Every kernel variant that a full-size server launches, compiled for cards that are not here."""

import re
from functools import partial
from itertools import islice
from unittest import mock

import pytest
import torch

from drama3_kernels.fused import tiles
from drama3_kernels.fused.tile_candidates import candidates
from drama3_kernels.launch import compile_only
from sglang_drama3.engine.tables import table_layout
from sglang_drama3.tuning.model import compile_candidates, served_shapes
from tests.kernels.compiling import SHARED_MEMORY, compiled_for, resources
from tests.kernels.real_shapes import REAL, abridged_model, random_weights

pytestmark = pytest.mark.slow
FP8_PRODUCT = {
    90: r"wgmma\.mma_async\S*e4m3\.e4m3",
    103: r"tcgen05\.mma\S*kind::f8f6f4",
    120: r"mma\.sync\S*e4m3\.e4m3",
}
BFLOAT16_PRODUCT = {
    90: r"wgmma\.mma_async\S*bf16\.bf16",
    103: r"tcgen05\.mma\S*kind::f16",
    120: r"mma\.sync\S*bf16\.bf16",
}


@pytest.fixture(scope="module", params=[90, 103, 120])
def capability(request):
    return request.param


def served_steps(*state_dtypes):
    weights = random_weights(REAL, "meta")
    for state_dtype in state_dtypes:
        model, pools = abridged_model(weights, state_dtype)
        for shape in served_shapes():
            layout = table_layout(shape, len(weights.embeddings.codes))
            batch = layout.batch(pools.slot_table.new_empty(layout.words), pools.slot_table)
            yield partial(model.step, batch)


def distinct(made):
    finished = [kernel.result() if hasattr(kernel, "result") else kernel for kernel in made]
    return list({kernel.hash: kernel for kernel in finished}.values())


@pytest.fixture(scope="module")
def kernels(capability):
    table = tiles.shipped_table_path(divmod(capability, 10))
    with mock.patch.dict(tiles.table, clear=True), compiled_for(capability) as made, compile_only():
        if table.exists():
            tiles.read(table)
        for step in served_steps(torch.bfloat16, torch.float32):
            step()
    return distinct(made)


def describe(kernel):
    names, options = kernel.src.fn.arg_names, kernel.metadata
    constants = {names[path[0]]: value for path, value in kernel.src.constants.items()}
    return f"{kernel.name} {constants}, {options.num_warps} warps, {options.num_stages} stages"


def products(kernels, dtype):
    """The kernels with a tiled product of `dtype`, found by what they do and not by name."""
    return [each for each in kernels if re.search(rf"tt\.dot .*x{dtype}>", each.asm["ttir"])]


def test_every_kernel_fits_and_waits_for_the_one_before(kernels, capability):
    assert len({kernel.name for kernel in kernels}) >= 15
    for kernel in kernels:
        assert f".target sm_{capability}a" in kernel.asm["ptx"]
        assert "griddepcontrol.wait" in kernel.asm["ptx"], describe(kernel)
        assert kernel.metadata.shared <= SHARED_MEMORY[capability], describe(kernel)
        assert (getattr(kernel.metadata, "tmem_size", 0) or 0) <= 512, describe(kernel)


def test_fp8_products_use_the_matrix_units_and_spill_nothing(kernels, capability):
    tiled = products(kernels, "f8E4M3FN")
    assert len({kernel.name for kernel in tiled}) >= 2  # up and down
    for kernel in tiled:
        assert re.search(FP8_PRODUCT[capability], kernel.asm["ptx"]), describe(kernel)
        if capability != 120:  # which has no other
            assert not re.search(r"mma\.sync\S*e4m3", kernel.asm["ptx"]), describe(kernel)
        assert resources(kernel).spilled == 0, describe(kernel)


def test_dense_products_use_the_matrix_units_and_spill_nothing(kernels, capability):
    dense = [kernel for kernel in products(kernels, "bf16") if "matmul" in kernel.name]
    assert dense
    for kernel in dense:
        assert re.search(BFLOAT16_PRODUCT[capability], kernel.asm["ptx"]), describe(kernel)
        assert resources(kernel).spilled == 0, describe(kernel)


def test_only_the_dense_and_down_weights_are_marked_for_early_eviction(kernels):
    marked = [kernel for kernel in kernels if "L2::cache_hint [" in kernel.asm["ptx"]]
    assert {kernel.name for kernel in marked} == {"_matmul", "experts_down"}
    for kernel in (kernel for kernel in kernels if kernel.name in ("_matmul", "experts_down")):
        ptx, hinted = kernel.asm["ptx"], {}
        for name, address in re.findall(r"(cp\.async\.bulk\.tensor\S+) \S+ \[(%\w+),", ptx):
            source = re.search(rf"cvta\.param\.u64\s+{address}, (%\w+);", ptx)[1]
            argument = re.search(rf"mov\.b64\s+{source}, \w+_param_(\d+);", ptx)[1]
            hinted.setdefault(int(argument), set()).add(name.endswith("cache_hint"))
        # The rows' descriptor takes five arguments, with its sizes and strides.
        expected = {0: {False}, 5: {True}} if kernel.name == "_matmul" else {2: {True}}
        assert hinted == expected, describe(kernel)


def test_every_kernel_of_one_row_asks_for_the_same_split_of_memory():
    one_row, two_rows = islice(served_steps(torch.bfloat16), 2)
    with mock.patch("drama3_kernels.launch._ask_for_one_split") as ask, compiled_for(90) as made:
        one_row()
        assert {call.args[0].hash for call in ask.call_args_list} == {each.hash for each in made}
        assert callable(made[0]._init_handles)
        ask.reset_mock()
        two_rows()
    ask.assert_not_called()


@pytest.mark.parametrize("card", [90, 103])
def test_the_largest_expert_tiles_that_0_1_could_tune_still_fit(card, monkeypatch):
    largest = {
        "experts_up": [tiles.Tile(128, 32, 128, 1, 8, 5), tiles.Tile(128, 64, 128, 1, 8, 5)],
        "experts_down": [tiles.Tile(128, 64, 128, 1, 4, 4), tiles.Tile(64, 64, 128, 1, 4, 3)],
    }
    _, two_rows = islice(served_steps(torch.bfloat16), 2)
    monkeypatch.setattr(
        tiles, "candidates", lambda problem: candidates(problem)[:1] + largest.get(problem.kind, [])
    )
    with mock.patch.dict(tiles.table, clear=True), compiled_for(card) as made:
        compile_candidates([two_rows])
    experts = products(distinct(made), "f8E4M3FN")
    assert len(experts) == 6  # with the two defaults
    assert [describe(each) for each in experts if each.metadata.shared > SHARED_MEMORY[card]] == []


@pytest.mark.exhaustive
@pytest.mark.timeout(3600)
def test_every_candidate_of_the_tuner_compiles_for_a_b300():
    with mock.patch.dict(tiles.table, clear=True), compiled_for(103) as made:
        compile_candidates(list(served_steps(torch.bfloat16)))
    kernels = distinct(made)
    assert len(kernels) > 150
    assert [describe(each) for each in kernels if each.metadata.shared > SHARED_MEMORY[103]] == []
