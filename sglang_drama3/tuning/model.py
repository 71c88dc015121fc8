"""Chooses each kernel's tile by timing whole steps of a few layers.

Neighbouring kernels overlap, and one's splits are the next one's input, so a tile is judged by the
step that it is part of.
"""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from triton.runtime.errors import OutOfResources

from drama3_kernels import fused
from drama3_kernels.fused import tiles
from drama3_kernels.launch import compile_only
from sglang_drama3.codec.config import CodecConfig
from sglang_drama3.engine.plan import Capacity
from sglang_drama3.engine.pools import MAX_PREFILLS
from sglang_drama3.engine.shapes import Shape, graph_shapes
from sglang_drama3.model.checkpoint import Checkpoint
from sglang_drama3.model.config import ModelConfig
from sglang_drama3.model.forward import Model
from sglang_drama3.model.loader import assemble
from sglang_drama3.probes.dummy_step import DummyStep, stateless_model
from sglang_drama3.probes.timing import Timer
from sglang_drama3.selfcheck.model import check_kernels

logger = logging.getLogger(__name__)

_MOST_DECODES, _MOST_PROMPT_ROWS = 256, 1024
_FEWEST_PROMPT_ROWS = 192  # from here on, a step mostly holds prompts
_REPLAYS = 9


class Gain(NamedTuple):
    rows: int
    has_prefills: bool
    before: float  # seconds
    after: float


def load_abridged(folder: Path, context: int) -> Model:
    """`Model.abridged` of the checkpoint, without loading the layers that it leaves out."""
    config, device = ModelConfig.load(folder), torch.device("cuda")
    kinds = config.full_attention
    layers = 1 + max((kinds.index(kind, 1) for kind in kinds[1:]), default=0)
    checkpoint, cut = (
        Checkpoint(folder, config, device),
        replace(config, full_attention=kinds[:layers]),
    )
    weights = assemble(checkpoint, cut, device, torch.bfloat16, context)
    legal_codes = CodecConfig.load(folder).residual_codebook_size
    return stateless_model(fused, weights, legal_codes).abridged()


def served_shapes() -> list[Shape]:
    return graph_shapes(Capacity(_MOST_DECODES, 0, 0, 0, _MOST_PROMPT_ROWS, MAX_PREFILLS))


def tune(model: Model, buckets: Sequence[int] = tiles.ROW_BUCKETS) -> Iterator[Gain]:
    """Fills `tiles.table`, one step size after another."""
    dummies = _dummies(model, buckets)
    work = list(zip(dummies, compile_candidates([dummy.step for dummy in dummies]), strict=True))
    timer = Timer()
    for dummy, problems in work:
        rewind = dummy.bookmark()
        before = timer.seconds(dummy.repeat, _REPLAYS)
        # Whole mixtures last, so that ours competes with its best tiles.
        problems.sort(key=lambda problem: problem.kind == "moe")
        # One row's kernels wait on the card together, so each tile changes the others' best.
        for problem in problems * (2 if len(dummy.batch.rows) == 1 else 1):
            _choose(problem, dummy, timer, rewind)
        batch = dummy.batch
        rewind()
        after = timer.seconds(dummy.repeat, _REPLAYS)
        yield Gain(len(batch.rows), batch.has_prefills, before, after)


def _dummies(model: Model, buckets: Sequence[int]) -> list[DummyStep]:
    """Where two kinds of step share a problem, the more common one comes first."""
    small = [n for n in buckets if n < _FEWEST_PROMPT_ROWS]
    large = [n for n in buckets if n >= _FEWEST_PROMPT_ROWS]
    steps = [(n, 0) for n in small]
    steps += [
        (decodes := 8 if n <= 256 else 56, min(_MOST_PROMPT_ROWS, n - decodes - 16)) for n in large
    ]
    steps += [(n, 0) for n in large if n <= _MOST_DECODES]
    return [DummyStep.typical(model, *step) for step in steps]


def compile_candidates(steps: list[Callable[[], None]]) -> list[list[tiles.Problem]]:
    """Returns the problems that each step is the first to pose."""
    seen: set[tiles.Problem] = set()
    posed = []
    with compile_only():
        for step in steps:
            with tiles.watch() as problems:
                step()
            posed.append([problem for problem in problems if problem not in seen])
            seen.update(problems)
            options = {
                str(problem): tiles.candidates(problem)
                for problem in posed[-1]
                if problem.kind != "moe"
            }
            kept = dict(tiles.table)
            for index in range(max(map(len, options.values()), default=0)):
                tiles.table.update(
                    {name: each[index % len(each)] for name, each in options.items()}
                )
                step()
            tiles.table.update(kept)
    return posed


def _choose(
    problem: tiles.Problem, dummy: DummyStep, timer: Timer, rewind: Callable[[], None]
) -> None:
    """Every tile is timed from the same states, so that all read the same experts."""

    def seconds(tile: tiles.Tile, replays: int) -> float:
        tiles.table[str(problem)] = tile
        try:
            dummy.repeat()  # outside a graph, where a failure would spoil later captures
        except OutOfResources:
            return math.inf
        rewind()
        return timer.seconds(dummy.repeat, replays)

    options = tiles.candidates(problem)
    if tiles.LIBRARY in options and not _library_works(problem, dummy):
        options.remove(tiles.LIBRARY)
    if len(options) > 1:
        ranked = sorted(options, key=lambda tile: seconds(tile, _REPLAYS))
        options = sorted(ranked[:3], key=lambda tile: seconds(tile, 2 * _REPLAYS))
    tiles.table[str(problem)] = options[0]


def _library_works(problem: tiles.Problem, dummy: DummyStep) -> bool:
    """Runs it outside a graph, which also lets it set itself up. FlashInfer's result is checked."""
    tiles.table[str(problem)] = tiles.LIBRARY
    if problem.kind != "moe":
        dummy.repeat()
        return True
    batch = dummy.batch
    shape = Shape(len(batch.rows), len(batch.logit_rows), len(batch.prefills), len(batch.segments))
    try:
        check_kernels(dummy.model, [shape])
    except Exception as error:  # it also builds and downloads, and can fail in any way
        logger.warning("FlashInfer's experts are left out at %d rows: %s", problem.rows, error)
        return False
    return True
