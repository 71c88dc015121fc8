"""The reference's logits along given takes, and how far other logits lie from them."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from drama3_kernels import reference
from drama3_kernels.batch import Batch
from drama3_kernels.operands import MoeWeights, Norm, Stream
from drama3_kernels.reference.dense import linear, normalize, total
from sglang_drama3.model.weights import Weights
from sglang_drama3.probes.forcing import Logits, forced_logits
from sglang_drama3.selfcheck.model import relative_errors
from sglang_drama3.takes import Rows

# Rounding to FP8 moves a value by 2.65% on average, and three such errors meet in a routed
# expert: through its gate, through its up product, and in their quantised result.
_EXPERT_NOISE = 0.0265 * 3**0.5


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


def reference_logits(
    weights: Weights, prompts: list[Rows], takes: Rows, rounded: bool = False
) -> Logits:
    """What `forced_logits` gives for the reference, in one pass: its steps are slow at full size.

    With `rounded`, the reference suffers the precision of the fast path. Routing amplifies small
    errors by an amount that depends on the weights, and this shows how much.
    """
    if not rounded:
        return one_pass_logits({}, weights, prompts, takes)
    operations = _rounded_operations(weights.token_head.device)
    return one_pass_logits(operations, weights, prompts, takes, torch.bfloat16)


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


def _rounded_operations(device: torch.device) -> dict[str, Any]:
    """Dense products take and give bfloat16, and routed experts carry the noise of FP8 inputs."""
    generator = torch.Generator(device).manual_seed(0)

    def project(stream: Stream, *args: Any) -> tuple[Tensor, Tensor]:
        _, out = reference.project(Stream(_bfloat16(total(stream))), *args)
        return total(stream), _bfloat16(out)

    def accumulate(residual: Tensor | None, x: Tensor, weight: Tensor) -> Stream:
        return reference.accumulate(residual, _bfloat16(x), weight)

    def tower_step(stream: Stream, *args: Any) -> Stream:
        return reference.tower_step(Stream(_bfloat16(total(stream))), *args)

    def moe(stream: Stream, norm: Norm, weights: MoeWeights, batch: Batch) -> Stream:
        x = _bfloat16(total(stream))
        whole = total(reference.moe(Stream(x), norm, weights, batch))
        padding = replace(batch, slots=torch.zeros_like(batch.slots))  # visits no routed expert
        routed = whole - total(reference.moe(Stream(x), norm, weights, padding))
        noise = torch.randn(x.shape, device=device, generator=generator) * _EXPERT_NOISE
        return Stream(total(stream) + (whole - x) + routed * noise)

    return {"project": project, "accumulate": accumulate, "tower_step": tower_step, "moe": moe}
