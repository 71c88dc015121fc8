"""Launches kernels so that each overlaps the end of the one before, or only compiles them."""

import gc
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
import triton
import triton.language as tl
from cuda.bindings import driver
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# Triton's interpreter has neither dependent launch nor inline assembly.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

# A collection within `ast.parse` lets another thread's parse corrupt it (CPython gh-106905).
_COLLECTING_BREAKS_PARSING = sys.version_info < (3, 11, 8)

_HOPPER_SHARED_MEMORY = 232_448
_ONE_ROW_SHARED_MEMORY = 32 << 10

_compiled: ContextVar[list[Any] | None] = ContextVar("compiled", default=None)


def launch(
    kernel: Any, grid: tuple[int, ...], *args: Any, one_row: bool = False, **meta: Any
) -> None:
    """The kernel may start before the previous one ends: see `wait`.

    Every kernel of a one-row step must say so with `one_row`: see `_ask_for_one_split`.
    """
    warm_up = partial(kernel.warmup, *args, grid=grid, launch_pdl=True, **meta)
    if (compiled := _compiled.get()) is not None:
        compiled.append(warm_up())
        return
    if one_row and not INTERPRETED.value:
        _ask_for_one_split(warm_up())
    kernel[grid](*args, launch_pdl=True, **meta)


def _ask_for_one_split(compiled: Any) -> None:
    """A multiprocessor splits its memory into shared memory and L1 cache, and changes the split
    only when it is empty. One row's kernels wait on it together, so all ask for the same split,
    with most for the cache. A kernel that needs more shared memory still gets it.
    """
    compiled._init_handles()
    (status,) = driver.cuFuncSetAttribute(
        driver.CUfunction(compiled.function),
        driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
        100 * _ONE_ROW_SHARED_MEMORY // shared_memory(),
    )
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"cannot set the shared memory of {compiled.name}: {status.name}")


@triton.jit
def wait():
    """Blocks until every earlier kernel has ended. At least one program must call it.

    Before it a kernel writes only what no running kernel uses, and reads only what none writes:
    weights, the uploaded tables and earlier steps' state. If the previous kernel calls `release`
    after its own `wait`, everything older than that kernel is safe to read too.
    """
    if not INTERPRETED:
        gdc_wait()


@triton.jit
def wait_once():
    """`wait` in the last program alone, so that the others give up their place on the card."""
    last = tl.program_id(0) == tl.num_programs(0) - 1
    last &= tl.program_id(1) == tl.num_programs(1) - 1
    if last & (tl.program_id(2) == tl.num_programs(2) - 1):
        wait()


@triton.jit
def release():
    """Lets the next kernel start, once every program has called this or exited."""
    if not INTERPRETED:
        gdc_launch_dependents()


@triton.jit
def hand_over(EARLY: tl.constexpr):
    """One-row kernels release first, so that weights load far ahead."""
    if EARLY:
        release()
        wait()
    else:
        wait()
        release()


@triton.jit
def hand_over_unless(beside):
    """With `beside` it does not wait, and so runs beside the kernel before, whose results it must
    not need. That kernel must release only after its own wait, and this one end in `wait_once`.
    """
    if beside == 0:
        wait()
    release()


def is_compiling() -> bool:
    """Whether tensors hold nothing, so that a library's kernel must not be called."""
    return _compiled.get() is not None


@contextmanager
def compile_only() -> Iterator[list[Any]]:
    """Turns launches into compilations, side by side. Yields the list of their futures."""
    compiled: list[Any] = []
    token, pause = _compiled.set(compiled), _COLLECTING_BREAKS_PARSING and gc.isenabled()
    try:
        if pause:
            gc.disable()
        threads = min(16, len(os.sched_getaffinity(0)))
        with ThreadPoolExecutor(threads) as pool, triton.AsyncCompileMode(pool):
            yield compiled
    finally:
        _compiled.reset(token)
        if pause:
            gc.enable()


def shared_memory() -> int:
    """The most bytes that one program gets on the current card, or with none, on Hopper."""
    if INTERPRETED.value or not (torch.cuda.is_available() or is_compiling()):
        return _HOPPER_SHARED_MEMORY
    return _shared_memory(triton.runtime.driver.active.get_current_device())


@cache
def _shared_memory(device: int) -> int:
    return triton.runtime.driver.active.utils.get_device_properties(device)["max_shared_mem"]


def block(size: int) -> int:
    """The smallest power of two that holds `size`."""
    return 1 << (size - 1).bit_length()


def blocks(size: int, each: int) -> int:
    return -(-size // each)


def require_power_of_two(**sizes: int) -> None:
    for name, size in sizes.items():
        if size != block(size):
            raise ValueError(f"the GPU kernels need {name} to be a power of two, not {size}")
