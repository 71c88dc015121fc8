"""Kernels overlap in a graph, as each starts before the last has ended. That changes no bit."""

import json

import pytest
import torch

from drama3_kernels import fused
from sglang_drama3.engine.core import Engine
from sglang_drama3.engine.pools import Pools
from sglang_drama3.engine.shapes import exact_shape, graph_shapes
from sglang_drama3.engine.uploads import Uploader
from sglang_drama3.model.forward import Model
from sglang_drama3.probes.spy import watched
from tests.engine.scene import OPTIONS, rows_by_slot, scene, with_a_reused_slot
from tests.kernels import steps
from tests.kernels.real_shapes import REAL, shallow_config
from tests.kernels.steps import REAL_STEPS, dummy_step
from tests.kernels.where import DEVICE, needs_gpu

pytestmark = needs_gpu
REPLAYS = 20


def wait_for_the_device(*_):
    torch.cuda.synchronize()


@pytest.mark.parametrize("name", REAL_STEPS)
def test_a_replay_equals_one_operation_at_a_time(weights, name):
    serial, graphed = dummy_step(weights, REAL_STEPS[name]), dummy_step(weights, REAL_STEPS[name])
    steps.watch(serial, wait_for_the_device)
    serial.step()
    expected = steps.everything_written(serial)

    uses, batch = list(steps.pools_and_uses(graphed)), graphed.batch
    state = [batch.rows, batch.labels, batch.slot_table, *(tensor for tensor, _, _ in uses)]
    initial = [tensor.clone() for tensor in state]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        graphed.step()
    rival, ballast = torch.cuda.Stream(), torch.ones(1 << 26, device=DEVICE)
    for replay in range(REPLAYS):
        for tensor, values in zip(state, initial, strict=True):
            tensor.copy_(values)
        wait_for_the_device()
        if replay % 2:  # another stream takes memory bandwidth and shifts the timing
            with torch.cuda.stream(rival):
                for _ in range(8):
                    ballast.neg_()
        graph.replay()
        got = [batch.sampled, batch.slot_table, *(tensor[written] for tensor, _, written in uses)]
        steps.assert_all_equal(got, expected)
    wait_for_the_device()


def test_the_engine_with_steps_in_flight_equals_one_operation_at_a_time(weights, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(shallow_config(REAL)))
    engine = Engine(tmp_path, DEVICE, OPTIONS, 1024, weights)
    plans = with_a_reused_slot(scene(weights.embeddings)[1])
    got = []
    for first in range(0, len(plans), 3):
        got += [step.rows() for step in list(map(engine.launch, plans[first : first + 3]))]

    pools, expected = Pools.allocate(weights, engine.capacity), []
    model = Model(watched(fused, wait_for_the_device), weights, pools.memories, 1024)
    for plan in plans:
        shape = next(s for s in graph_shapes(engine.capacity) if s.holds(exact_shape(plan)))
        batch = Uploader(pools, weights.embeddings).batch(plan, shape)
        model.step(batch)
        expected.append(batch.sampled[batch.logit_rows >= 0].cpu().numpy())
    assert rows_by_slot(plans, got) == rows_by_slot(plans, expected)
