"""The hook on Triton's stages. `test_compile` checks which of the model's loads it marks."""

import pytest
import torch
import triton
import triton.language as tl

from drama3_kernels.fused.eviction import read_once
from tests.kernels.compiling import compiled_for


@triton.jit
def _fill(out, ONCE: tl.constexpr):
    if ONCE:
        read_once()
    tl.store(out, 1.0)


def compile_fill(once):
    with compiled_for(90) as made:
        _fill[(1,)](torch.empty(1, device="meta"), once)
    return made[0]


def test_a_kernel_that_does_not_ask_compiles_without_a_policy():
    assert "createpolicy" not in compile_fill(False).asm["ptx"]


def test_a_kernel_with_no_load_to_mark_is_refused():
    with pytest.raises(RuntimeError, match="calls read_once"):
        compile_fill(True)
