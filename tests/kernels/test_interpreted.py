"""Runs the kernel tests in Triton's interpreter, which a process must choose at its start."""

import os
import re
import subprocess
import sys

import pytest

from tests.servers import ROOT

FILES = ("test_operations.py", "test_one_row.py", "test_fused_sampler.py", "test_flashinfer.py")


@pytest.mark.slow
def test_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    result = subprocess.run(
        [*command, "--disable-warnings", *(f"tests/kernels/{name}" for name in FILES)],
        cwd=ROOT,
        env=os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"\d+ passed", result.stdout) and "skipped" not in result.stdout
