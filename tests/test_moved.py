"""Modules answer to the names that they were released under."""

import importlib
import importlib.util

import pytest

from sglang_drama3 import moved
from sglang_drama3.runtime.scheduling.pacing import PacketPolicy


def test_every_old_name_leads_to_a_module():
    lost = [
        new
        for new in moved.MODULES.values()
        if not importlib.util.find_spec(f"sglang_drama3.{new}")
    ]
    assert lost == []


def test_an_old_import_gives_the_same_class_and_names_its_new_place():
    with pytest.warns(DeprecationWarning, match="is now sglang_drama3.runtime.scheduling.pacing"):
        from sglang_drama3.runtime.chunking import ChunkPolicy
    assert ChunkPolicy is PacketPolicy


def test_a_module_that_never_existed_is_still_missing():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("sglang_drama3.runtime.nothing")
