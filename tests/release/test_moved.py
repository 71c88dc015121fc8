"""Old names lead to today's modules, attributes and arguments."""

import importlib
import importlib.util
import pickle
import subprocess
import sys
from dataclasses import replace

import pytest

from sglang_drama3 import moved
from sglang_drama3.engine import shapes
from sglang_drama3.engine.plan import Capacity
from sglang_drama3.runtime.scheduling import pacing


def test_the_tables_name_modules_that_exist():
    names = map(moved.full_name, [*moved.MODULES.values(), *moved.NAMES])
    assert [name for name in names if not importlib.util.find_spec(name)] == []


def test_an_old_import_gives_the_same_module_and_names_its_new_place(monkeypatch):
    monkeypatch.delitem(sys.modules, "sglang_drama3.runtime.chunking", raising=False)
    with pytest.warns(DeprecationWarning, match="is now sglang_drama3.runtime.scheduling.pacing"):
        old = importlib.import_module("sglang_drama3.runtime.chunking")
    assert old is pacing and old.ChunkPolicy is pacing.PacketPolicy


def test_a_module_that_never_existed_is_still_missing():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("sglang_drama3.runtime.nothing")


def test_an_old_field_builds_reads_and_replaces():
    shape = shapes.Shape(rows=8, draws=4, pieces=2, chunks=3)
    assert shape == shapes.Shape(8, 4, 2, 3) == pickle.loads(pickle.dumps(shape))
    assert (shape.draws, shape.pieces, shape.chunks) == (4, 2, 3)
    capacity = replace(Capacity(1, 1, 0, 1, 0, max_pieces=5), max_pieces=7)
    assert capacity.max_prefills == capacity.max_pieces == 7


@pytest.mark.slow
def test_the_kernels_old_names_when_they_are_imported_first():
    program = (
        "from drama3_kernels import fused; import sglang_drama3;"
        "from drama3_kernels.fused.moe import moe;"
        "assert fused.moe is moe and fused.draw is fused.sample"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
