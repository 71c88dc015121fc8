"""The reference's logits along given takes, and how far other logits lie from them."""

from collections.abc import Iterator, Sequence
from itertools import repeat
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from drama3_kernels import reference
from drama3_kernels.batch import Batch
from drama3_kernels.operands import MoeWeights, Norm, Stream
from drama3_kernels.ops import Ops
from drama3_kernels.reference.dense import linear, normalize, total
from drama3_kernels.reference.moe import router_logits
from sglang_drama3.model.weights import Weights
from sglang_drama3.probes.forcing import Logits, forced_logits, recorded_runs, with_lone_take
from sglang_drama3.selfcheck.experts import exact_mixture, rounded_mixture
from sglang_drama3.selfcheck.measure import relative_errors
from sglang_drama3.takes import Rows


class PinnedLogits(NamedTuple):
    """Along the first take alone, and then along every take in a batch."""

    got: Logits
    exact: Logits
    rounded: Logits


class Distance(NamedTuple):
    median_error: float  # relative, of one vector of logits
    worst_error: float
    divergence: float  # mean Kullback-Leibler divergence from the reference, in nats
    top1: float  # the share of vectors with the same greatest entry


def distance(got: Tensor, expected: Tensor) -> Distance:
    """Over vectors on the last axis. A vector that is not finite has an infinite error."""
    got, expected = got.flatten(0, -2).float(), expected.flatten(0, -2)
    errors = relative_errors(got, expected)
    gaps = expected.log_softmax(1) - got.log_softmax(1)
    return Distance(
        float(errors.median()),
        float(errors.max()),
        float((expected.softmax(1) * gaps).sum(1).mean()),
        float((got.argmax(1) == expected.argmax(1)).float().mean()),
    )


def pinned_logits(ops: Ops, weights: Weights, prompts: list[Rows], takes: Rows) -> PinnedLogits:
    """The logits of `ops`, and those of references that route each row as `ops` had to.

    Left to itself, a reference soon sends a row to another expert over a near tie, and from there
    on the two differ as much as a fault would make them. The routing is worked out from the input
    that the experts had, so a kernel that routes wrongly still stands out.
    """

    def routing_of(operation: str, args: tuple[Any, ...], _: Any) -> Tensor | None:
        if operation != "moe":
            return None
        x, moe = normalize(total(args[0]), args[1]), args[2]
        return router_logits(x if len(x) == 1 else x.to(moe.front.dtype), moe)

    routing, got = recorded_runs(ops, weights, prompts, takes, routing_of)
    both = with_lone_take(prompts, takes)
    exact, rounded = (reference_logits(weights, *both, each, routing) for each in (False, True))
    return PinnedLogits(got, exact, rounded)


def reference_logits(
    weights: Weights,
    prompts: list[Rows],
    takes: Rows,
    rounded: bool = False,
    routing: Sequence[Tensor] | None = None,
) -> Logits:
    """What `forced_logits` gives for the reference, in one pass: its steps are slow at full size.

    With `rounded`, the reference suffers the precision of the fast path. Depth amplifies small
    errors by an amount that depends on the weights, and this shows how much. `routing` stands in
    for each layer's router logits.
    """
    if rounded:
        operations = rounded_operations(repeat(None) if routing is None else iter(routing))
        return one_pass_logits(operations, weights, prompts, takes, torch.bfloat16)
    layers = iter(routing or ())

    def moe(stream: Stream, norm: Norm, weights: MoeWeights, batch: Batch) -> Stream:
        x = total(stream)
        return Stream(x + exact_mixture(normalize(x, norm), weights, next(layers)))

    return one_pass_logits({"moe": moe} if routing else {}, weights, prompts, takes)


def one_pass_logits(
    replaced: dict[str, Any],
    weights: Weights,
    prompts: list[Rows],
    takes: Rows,
    dtype: torch.dtype = torch.float32,
) -> Logits:
    """Reads each prompt and its take in one reference step, with some operations replaced."""
    frames, device = takes.shape[1], weights.token_head.device
    sequences = [np.concatenate([rows, t[:-1]]) for rows, t in zip(prompts, takes, strict=True)]
    ends = torch.tensor([len(rows) for rows in sequences], device=device).cumsum(0)
    wanted = (ends[:, None] + torch.arange(-frames, 0, device=device)).flatten()

    def logits(stream: Stream, norm: Norm, weight: Tensor, batch: Batch) -> Tensor:
        return linear(normalize(total(stream)[wanted], norm), weight)[None]

    ops = {name: getattr(reference, name) for name in reference.__all__}
    ops |= replaced | {"logits": logits}
    flat = forced_logits(SimpleNamespace(**ops), weights, sequences, takes[:, -1:], dtype)
    return Logits(*(part[:, 0].unflatten(0, (len(takes), frames)) for part in flat))


def _bfloat16(x: Tensor) -> Tensor:
    return x.bfloat16().float()


def rounded_operations(routing: Iterator[Tensor | None]) -> dict[str, Any]:
    """Dense products take and give bfloat16, and routed experts take FP8."""

    def project(stream: Stream, *args: Any) -> tuple[Tensor, Tensor]:
        _, out = reference.project(Stream(_bfloat16(total(stream))), *args)
        return total(stream), _bfloat16(out)

    def accumulate(residual: Tensor | None, x: Tensor, weight: Tensor) -> Stream:
        return reference.accumulate(residual, _bfloat16(x), weight)

    def tower_step(stream: Stream, *args: Any) -> Stream:
        return reference.tower_step(Stream(_bfloat16(total(stream))), *args)

    def moe(stream: Stream, norm: Norm, weights: MoeWeights, batch: Batch) -> Stream:
        x = total(stream)
        return Stream(x + rounded_mixture(normalize(x, norm), weights, next(routing))[0])

    return {"project": project, "accumulate": accumulate, "tower_step": tower_step, "moe": moe}
