"""Compiles Triton kernels for a card that is not there."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

SHARED_MEMORY = {90: 232_448, 103: 232_448, 120: 101_376}  # the most that one program gets


@contextmanager
def compiled_for(capability):
    """Turns every launch into a compilation for `capability` (90, 103, 120). Yields the kernels.

    Tensors may be on the meta device. The list holds each distinct kernel once.
    """
    kernels, run = [], JITFunction.run
    driver = SimpleNamespace(
        utils=SimpleNamespace(
            get_device_properties=lambda at: {"max_shared_mem": SHARED_MEMORY[at]}
        ),
        get_current_device=lambda: capability,  # keys Triton's in-memory caches
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    def compile_instead(self, *args, grid, warmup, **kwargs):
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        if not any(kernel is each for each in kernels):
            kernels.append(kernel)
        return kernel

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(JITFunction, "run", compile_instead),
    ):
        yield kernels


def resources(kernel):
    """Registers a thread, spilled bytes a thread, and shared bytes a program."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", report).groups())
    return SimpleNamespace(registers=registers, spilled=stack, shared=kernel.metadata.shared)
