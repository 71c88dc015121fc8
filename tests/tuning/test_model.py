"""The model's tuning, with the reference operations and a stand-in for the card's clock."""

from unittest import mock

import torch

from drama3_kernels import reference
from drama3_kernels.fused import tiles
from drama3_kernels.operands import DeltaNetState
from sglang_drama3.probes.dummy_step import stateless_model
from sglang_drama3.tuning import model as tuning
from tests.kernels.real_shapes import small_weights

PROBLEM = tiles.Problem("deltanet", 128, 128, 4)


def test_the_fastest_tile_wins_and_all_are_timed_from_the_same_states():
    fastest, starts, ends = tiles.candidates(PROBLEM)[-1], [], []

    def states(dummy):
        return next(m for m in dummy.model.memories if isinstance(m, DeltaNetState)).memory.clone()

    def seconds(run, replays):
        starts.append(states(run.__self__))
        run()
        ends.append(states(run.__self__))
        return 1.0 if tiles.table.get(str(PROBLEM)) == fastest else 2.0

    model = stateless_model(reference, small_weights(torch.float32), 24)
    with (
        mock.patch.dict(tiles.table, clear=True),
        mock.patch.object(tuning, "compile_candidates", return_value=[[PROBLEM]]),
        mock.patch.object(tuning.Timer, "__init__", return_value=None),
        mock.patch.object(tuning.Timer, "seconds", side_effect=seconds),
    ):
        assert list(tuning.tune(model, [4])) == [tuning.Gain(4, False, 2.0, 1.0)]
        assert tiles.pick(*PROBLEM) == fastest
    untuned, *trials, tuned = starts
    assert len(trials) >= len(tiles.candidates(PROBLEM))
    assert all(torch.equal(trial, trials[0]) for trial in trials)
    assert torch.equal(trials[0], untuned)
    assert torch.equal(tuned, untuned)
    assert not torch.equal(ends[1], trials[0])
