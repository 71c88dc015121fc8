"""The codec's tuning and its tables, without a card."""

import math
import re

import pytest

from drama3_kernels.codec import tiles
from drama3_kernels.fused import tiles as model_tiles
from sglang_drama3.codec.config import CodecConfig
from sglang_drama3.tuning.codec import choose, list_jobs
from tests.codec.helpers import tiles_for

PROBLEM = tiles.Problem("conv", 7, 768, 768, 8192)


@pytest.fixture(autouse=True)
def _card(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("torch.cuda.get_device_name", lambda: "NVIDIA H200")
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda: (9, 0))
    with tiles_for(90):
        yield


@pytest.mark.slow
def test_the_shipped_table_holds_a_candidate_for_every_product():
    problems = [job.problem for job in list_jobs(CodecConfig())]
    assert set(tiles.table) == set(map(str, problems))
    assert all(tiles.pick(problem) in tiles.candidates(problem) for problem in problems)


@pytest.mark.parametrize(("slower", "shared"), [(1.01, True), (1.05, False)])
def test_a_layer_keeps_its_tile_unless_another_is_clearly_faster(slower, shared):
    tiles.table.clear()
    first, second, third, *_ = tiles.candidates(PROBLEM)
    choose(PROBLEM, {first: 2.0, second: 1.0, third: math.inf})
    choose(smaller := PROBLEM._replace(height=4096), {first: 1.0, second: slower})
    assert (tiles.pick(PROBLEM), tiles.pick(smaller)) == (second, second if shared else first)


def test_a_users_table_wins_and_one_for_the_model_alone_changes_nothing():
    shipped = dict(tiles.table)
    model_tiles.write(model_tiles.user_table_path())
    tiles.load()
    assert tiles.table == shipped
    choice = next(tile for tile in tiles.candidates(PROBLEM) if tile != tiles.pick(PROBLEM))
    tiles.table[str(PROBLEM)] = choice
    tiles.write(tiles.user_table_path())
    tiles.table.clear()
    tiles.load()
    assert tiles.table == shipped | {str(PROBLEM): choice}


@pytest.mark.parametrize("text", ["", "[]", '{"format": 2}', '{"format": 1, "tiles": {"a": [1]}}'])
def test_a_bad_table_is_named(tmp_path, text):
    path = tmp_path / "table.json"
    path.write_text(text)
    with pytest.raises(ValueError, match=re.escape(str(path))):
        tiles.read(path)
