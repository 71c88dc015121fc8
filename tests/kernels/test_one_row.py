"""One row's dense product with every tile that tuning may choose, and how it is launched."""

from unittest import mock

import pytest
import torch
from cuda.bindings import driver

from drama3_kernels import launch
from drama3_kernels.fused import tiles
from drama3_kernels.fused.matvec import matvec
from tests.kernels.where import DEVICE, ON_GPU, runs_kernels

pytestmark = runs_kernels
OUTPUTS = 37


def operands(inputs):
    generator = torch.Generator().manual_seed(inputs)
    x, weight = torch.randn(1 + OUTPUTS, inputs, generator=generator).split([1, OUTPUTS])
    return x.bfloat16().to(DEVICE), weight.bfloat16().to(DEVICE)


@pytest.mark.parametrize("inputs", [16, 192, 2048, 6144])
def test_every_tile_gives_each_output_its_own_sum(inputs):
    x, weight = operands(inputs)
    wanted, problem = x.double() @ weight.double().T, tiles.Problem("row_dense", OUTPUTS, inputs, 1)
    for tile in tiles.candidates(problem):
        with mock.patch.dict(tiles.table, {str(problem): tile}):
            got = matvec(x, weight, torch.float32)
        torch.testing.assert_close(got.double(), wanted, rtol=0, atol=1e-5 * inputs**0.5)


if ON_GPU:

    def test_the_driver_takes_the_split_of_memory():
        with mock.patch.object(
            launch, "_ask_for_one_split", wraps=launch._ask_for_one_split
        ) as ask:
            matvec(*operands(2048), torch.float32)
        status, percent = driver.cuFuncGetAttribute(
            driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
            driver.CUfunction(ask.call_args.args[0].function),
        )
        assert status == driver.CUresult.CUDA_SUCCESS
        assert 16 << 10 < launch.shared_memory() * percent // 100 <= 32 << 10
