"""Our `benchmarks` folder beside SGLang-Omni's, which is in its checkout but not in its wheel."""

import os
import subprocess
import sys

import pytest

from tests.servers import ROOT


@pytest.mark.parametrize(
    ("module", "output"),
    [("eval.benchmark_tts_seedtts", "upstream's"), ("serving_report", "usage: python -m bench")],
)
def test_both_run_from_upstreams_checkout(tmp_path, module, output):
    for name, text in {
        "eval/benchmark_tts_seedtts.py": "from benchmarks.dataset.seedtts import NAME; print(NAME)",
        "dataset/seedtts.py": 'NAME = "upstream\'s"',
    }.items():
        path = tmp_path / "benchmarks" / name
        path.parent.mkdir(parents=True)
        path.write_text(text)
    printed = subprocess.check_output(
        [sys.executable, "-m", f"benchmarks.{module}", "--help"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},  # as an editable install puts it on the path
        text=True,
    )
    assert printed.startswith(output)
