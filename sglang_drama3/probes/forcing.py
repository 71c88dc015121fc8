"""Teacher forcing: the logits that a model gives along rows chosen by the caller."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from drama3_kernels.batch import SLOT_ROW, Batch
from drama3_kernels.ops import Ops
from sglang_drama3.engine.plan import Capacity, Prefill, StepPlan
from sglang_drama3.engine.pools import Pools
from sglang_drama3.engine.shapes import exact_shape
from sglang_drama3.engine.tables import labels_of
from sglang_drama3.engine.uploads import Uploader
from sglang_drama3.model.forward import Model
from sglang_drama3.model.weights import Weights
from sglang_drama3.probes.spy import watched
from sglang_drama3.takes import Rows, Sampling


class Logits(NamedTuple):
    token: Tensor  # [sequences, frames, 1 + codes]; column 0 is end-of-speech
    codes: Tensor  # [sequences, frames, codebooks - 1, codes]


def forced_logits(
    ops: Ops,
    weights: Weights,
    prompts: list[Rows],
    forced: Rows,
    dtype: torch.dtype | None = None,
    state_dtype: torch.dtype | None = None,
) -> Logits:
    """Prefills the prompts together, then decodes `forced` [sequences, frames, 11] step by step.

    The dtypes are those of the caches. Each frame's logits are the ones it would be sampled from.
    """
    count, frames, _ = forced.shape
    vocabulary = weights.embeddings.vocabulary
    lengths = np.array([len(rows) for rows in prompts], np.int32)
    context = int(lengths.max()) + frames
    capacity = Capacity(count, count * context, 0, context, int(lengths.sum()), count)
    pools = Pools.allocate(weights, capacity, dtype, state_dtype)
    model = Model(ops, weights, pools.memories, vocabulary.codes)
    uploader, device = Uploader(pools, weights.embeddings), pools.slot_table.device
    slots = np.arange(1, count + 1, dtype=np.int32)
    pages = np.arange(1, count * context + 1, dtype=np.int32).reshape(count, context)

    def run(plan: StepPlan, following: Rows) -> list[Tensor]:
        batch, seen = uploader.batch(plan, exact_shape(plan)), []
        batch.labels[batch.logit_rows] = torch.tensor(labels_of(following, vocabulary)).to(device)
        model.forward(batch, lambda logits, _: seen.append(logits.sum(0)))
        row = slice(SLOT_ROW, SLOT_ROW + following.shape[1])
        pools.slot_table[1:, row] = torch.tensor(following).to(device)
        return seen

    prefills = tuple(
        Prefill(i + 1, rows, 0, len(rows), pages[i, : len(rows)], Sampling())
        for i, rows in enumerate(prompts)
    )
    steps = [run(StepPlan(prefills=prefills), forced[:, 0])]
    for frame in range(1, frames):
        positions = lengths + (frame - 1)
        steps.append(run(StepPlan(slots, positions, pages[slots - 1, positions]), forced[:, frame]))
    return Logits(
        token=torch.stack([step[0][:, : 1 + vocabulary.codes] for step in steps], 1),
        codes=torch.stack([torch.stack(step[1:], 1) for step in steps], 1),
    )


def recorded_runs(
    ops: Ops,
    weights: Weights,
    prompts: list[Rows],
    takes: Rows,
    keep: Callable[[str, tuple[Any, ...], Any], Tensor | None],
) -> tuple[list[Tensor], Logits]:
    """Forces the first take alone, since a lone row has kernels of its own, and then all together.

    `keep(operation, arguments, result)` gives a tensor of the step's rows, or None. Each such
    tensor comes back with the rows of all steps, ordered by sequence and then by position. There,
    and in the logits, the sequences are those of `with_lone_take`.
    """
    lone, lone_logits = _record(ops, weights, prompts[:1], takes[:1], keep)
    kept, logits = _record(ops, weights, prompts, takes, keep)
    return (
        [torch.cat(pair) for pair in zip(lone, kept, strict=True)],
        Logits(*map(torch.cat, zip(lone_logits, logits, strict=True))),
    )


def with_lone_take(prompts: list[Rows], takes: Rows) -> tuple[list[Rows], Rows]:
    """A pass of the reference is slow whatever its rows, so both runs share one."""
    return prompts[:1] + prompts, np.concatenate([takes[:1], takes])


def _record(
    ops: Ops,
    weights: Weights,
    prompts: list[Rows],
    takes: Rows,
    keep: Callable[[str, tuple[Any, ...], Any], Tensor | None],
) -> tuple[list[Tensor], Logits]:
    batches: list[Batch] = []
    steps: list[list[Tensor]] = []

    def after(operation: str, args: tuple[Any, ...], result: Any) -> None:
        if operation == "embed":
            batches.append(args[0])
            steps.append([])
        if (kept := keep(operation, args, result)) is not None:
            steps[-1].append(kept.clone())

    logits = forced_logits(watched(ops, after), weights, prompts, takes)
    slots, order = torch.cat([batch.slots for batch in batches]).sort(stable=True)
    order = order[slots > 0]
    return [torch.cat(kept)[order] for kept in zip(*steps, strict=True)], logits
