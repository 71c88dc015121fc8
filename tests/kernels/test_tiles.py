"""Tile tables: which one is loaded, and what a bad one does."""

import json
import re
from unittest import mock

import pytest

from drama3_kernels.fused import tiles

PROBLEM = ("split", 2048, 4096, 64)


@pytest.fixture(autouse=True)
def _card(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("torch.cuda.get_device_name", lambda: "NVIDIA H200")
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda: (9, 0))
    with mock.patch.dict(tiles.table, clear=True):
        yield


def save_another_choice():
    problem = tiles.Problem(*PROBLEM)
    tiles.table[str(problem)] = choice = tiles.candidates(problem)[-1]
    tiles.write(tiles.user_table_path())
    tiles.table.clear()
    return choice


def test_a_users_table_wins_on_its_own_card(monkeypatch):
    default, choice = tiles.pick(*PROBLEM), save_another_choice()
    assert tiles.load() == str(tiles.user_table_path())
    assert tiles.pick(*PROBLEM[:3], 49) == choice != default
    monkeypatch.setattr("torch.cuda.get_device_name", lambda: "NVIDIA H100 80GB HBM3")
    assert tiles.load() == str(tiles.shipped_table_path((9, 0)))
    assert len(tiles.table) > 20


def test_a_table_from_0_1_loads_and_the_shipped_one_fills_its_gaps():
    old = {
        "recurrence 128x128 @64": [32, 1, 32, 1, 2, 3],
        "attention 16x256 @64": [0, 32, 0, 4, 2, 2],
        "experts_down 2048x512 @64": [64, 32, 128, 1, 4, 3],
    }
    tiles.load()
    shipped = dict(tiles.table)
    tiles.user_table_path().parent.mkdir()
    tiles.user_table_path().write_text(json.dumps({"format": 1, "tiles": old}))
    assert tiles.load() == str(tiles.user_table_path())
    assert tiles.table == shipped | {name: tiles.Tile(*values) for name, values in old.items()}


def test_an_untuned_card_says_so(monkeypatch):
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda: (10, 3))
    assert "sglang-drama3 tune" in tiles.load()
    assert tiles.pick(*PROBLEM) == tiles.candidates(tiles.Problem(*PROBLEM))[0]


@pytest.mark.parametrize(
    "change",
    [
        lambda saved: "",
        lambda saved: json.dumps(saved)[:-5],
        lambda saved: "[]",
        lambda saved: json.dumps(saved | {"format": 0}),
        lambda saved: json.dumps(saved | {"tiles": None}),
        lambda saved: json.dumps(saved | {"tiles": {"split 1x1 @1": [1] * 9}}),
        lambda saved: json.dumps(saved | {"tiles": {"split 1x1 @1": "fast"}}),
    ],
)
def test_a_bad_table_is_refused_by_its_path_and_changes_nothing(change):
    save_another_choice()
    path, before = tiles.user_table_path(), tiles.pick(*PROBLEM)
    path.write_text(change(json.loads(path.read_text())))
    with pytest.raises(ValueError, match=f"{re.escape(str(path))} .* tune again"):
        tiles.load()
    assert list(tiles.table.values()) == [before]


@pytest.mark.parametrize("inputs", [128, 384, 2048, 6144])
def test_every_dense_candidate_covers_its_inputs_exactly(inputs):
    for kind in ("plain", "gated", "split"):
        for rows in tiles.ROW_BUCKETS:
            candidates = {*tiles.candidates(tiles.Problem(kind, 2048, inputs, rows))} - {
                tiles.LIBRARY
            }
            assert candidates
            for tile in candidates:
                assert inputs % (tile.splits * tile.depth) == 0
                assert tile.splits == 1 or kind == "split"


@pytest.mark.parametrize(("capability", "offered"), [((9, 0), False), ((10, 3), True)])
def test_flashinfer_is_a_candidate_on_blackwell_and_never_the_default(
    monkeypatch, capability, offered
):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda: capability)
    default, *others = tiles.candidates(tiles.Problem("moe", 256, 2048, 64))
    assert default != tiles.LIBRARY
    assert (tiles.LIBRARY in others) == offered
