"""Runs steps on a GPU: an upload, three graph replays and a download each.

A step's tail runs on a second stream, beside the next step's backbone. Each fills the gaps between
the other's kernels. The tail of a small step keeps to half of the card. There it takes a little
longer, but holds up the backbone less.
"""

from collections.abc import Callable
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor

from drama3_kernels.launch import compile_only
from sglang_drama3.capturing import capturing
from sglang_drama3.engine.half_card import half_card_stream
from sglang_drama3.engine.pending import PendingStep
from sglang_drama3.engine.plan import StepPlan
from sglang_drama3.engine.pools import Pools
from sglang_drama3.engine.shapes import Shape, exact_shape
from sglang_drama3.engine.tables import table_layout
from sglang_drama3.engine.uploads import Uploader
from sglang_drama3.model.forward import Model

_STEPS_IN_FLIGHT = 4
_SMALL_STEP_ROWS = 32  # the most of a decode step whose tail gains by half of the card
_PRIORITY = -1  # before the decoder


def capture(
    stream: torch.cuda.Stream, run: Callable[[], None], pool: Any = None
) -> torch.cuda.CUDAGraph:
    with capturing(stream, pool) as graph:
        run()
    return graph


class _Graphs(NamedTuple):
    backbone: torch.cuda.CUDAGraph
    neck: torch.cuda.CUDAGraph
    tail: torch.cuda.CUDAGraph
    tail_stream: torch.cuda.Stream
    sampled: Tensor


class GraphRunner:
    def __init__(self, model: Model, pools: Pools, shapes: list[Shape]) -> None:
        """Compiles the kernels of every shape. `capture` must follow before any launch."""
        embeddings, device = model.weights.embeddings, pools.slot_table.device
        self._model, self._slot_table = model, pools.slot_table
        self._layouts = {shape: table_layout(shape, len(embeddings.codes)) for shape in shapes}
        self._stream, self._tower_stream = (torch.cuda.Stream(device, _PRIORITY) for _ in range(2))
        self._half_stream = half_card_stream(device, _PRIORITY)
        words = max(layout.words for layout in self._layouts.values())
        self._tables, self._tower_tables = (pools.slot_table.new_zeros(words) for _ in range(2))
        self._graphs: dict[Shape, _Graphs] = {}
        size = max(shape.outputs for shape in shapes), 1 + len(embeddings.codes)
        self._ring = cycle(
            [
                (Uploader(pools, embeddings), _pinned(size), torch.cuda.Event())
                for _ in range(_STEPS_IN_FLIGHT)
            ]
        )
        self._neck_ended = torch.cuda.Event()
        self._previous = StepPlan(), torch.cuda.Event()
        with compile_only():
            abridged = model.abridged()
            for layout in self._layouts.values():
                abridged.step(layout.batch(self._tables, self._slot_table))

    def capture(self) -> None:
        pools = torch.cuda.graph_pool_handle(), torch.cuda.graph_pool_handle()
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        # Largest first, so that the rest reuse its memory.
        for shape in sorted(self._layouts, reverse=True):
            self._graphs[shape] = self._capture(shape, *pools)
        # The first replay uploads a graph. A step of nothing but padding changes no state.
        for shape in self._graphs:
            self.launch(StepPlan(), shape).rows()

    def launch(self, plan: StepPlan, shape: Shape | None = None) -> PendingStep:
        if shape is None:
            needed = exact_shape(plan)
            shape = next((each for each in self._layouts if each.holds(needed)), None)
            if shape is None:
                raise ValueError(f"a step of {needed} exceeds the engine's capacity")
        graphs, (uploader, sampled, ended) = self._graphs[shape], next(self._ring)
        (previous, previous_ended), self._previous = self._previous, (plan, ended)
        ended.synchronize()
        with torch.cuda.stream(self._stream):
            if plan.rewrites_slots_of(previous):
                self._stream.wait_event(previous_ended)
            outputs = uploader.upload(plan, shape, self._tables)
            graphs.backbone.replay()
            self._stream.wait_event(previous_ended)
            graphs.neck.replay()
            self._neck_ended.record(self._stream)
        with torch.cuda.stream(graphs.tail_stream):
            graphs.tail_stream.wait_event(self._neck_ended)
            graphs.tail.replay()
            sampled[: shape.outputs].copy_(graphs.sampled, non_blocking=True)
            ended.record(graphs.tail_stream)
        return PendingStep(sampled.numpy()[:outputs], ended)

    def _capture(self, shape: Shape, backbone_pool: Any, tower_pool: Any) -> _Graphs:
        """The tower shares nothing with a backbone that runs beside it.

        It has its own copy of the tables, its own memory pool and, by being captured on another
        stream, its own cuBLAS workspace.
        """
        model, layout = self._model, self._layouts[shape]
        small = shape.rows <= _SMALL_STEP_ROWS and not shape.prefills
        tail_stream = self._half_stream if small else self._tower_stream
        batch = layout.batch(self._tables, self._slot_table)
        copy = layout.batch(self._tower_tables, self._slot_table)
        with capturing(self._stream, backbone_pool) as backbone:
            stream = model.backbone(batch, model.sampler(batch))
        with capturing(self._tower_stream, tower_pool) as neck:
            self._tower_tables[: layout.words].copy_(self._tables[: layout.words])
            stream = model.neck(stream, copy, model.sampler(copy))
        with capturing(tail_stream, tower_pool) as tail:
            model.tail(stream, copy, model.sampler(copy))
        return _Graphs(backbone, neck, tail, tail_stream, copy.sampled)


def _pinned(size: tuple[int, int]) -> Tensor:
    return torch.empty(size, dtype=torch.int32, pin_memory=True)
