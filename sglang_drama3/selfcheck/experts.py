"""The mixture of experts with its inputs rounded as the kernels round them.

FP8 inputs alone put a sound kernel 0.05 from the reference, which would hide many a fault.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from drama3_kernels import reference
from drama3_kernels.batch import Batch
from drama3_kernels.operands import FP8_BLOCK, MoeWeights, Norm, Stream
from drama3_kernels.reference.dense import linear, normalize, total
from drama3_kernels.reference.moe import dequantize, router_logits
from sglang_drama3.selfcheck.measure import addition_errors

_FP8 = torch.float8_e4m3fn
# A value this near the middle of two FP8 numbers may round either way. The kernels make an expert's
# input in float32, and its inner values on the matrix unit, whose sums are coarser.
_INPUT_TIE, _INNER_TIE = 2e-6, 1e-3
_CLOSE = 0.005  # rows this near the rounded result spare us the exact one, which is slow


def expert_errors(
    got: Tensor, stream: Stream, norm: Norm, weights: MoeWeights, batch: Batch
) -> Tensor:
    """Each row's error, or NaN for a finite row that a near tie leaves unjudged.

    A kernel may quantise or not, so a row is held to the nearer of the two results.
    """
    start, live = total(stream), batch.slots > 0
    x, errors = normalize(start, norm), torch.full_like(start[:, 0], torch.inf)
    judged = live & clearly_routed(stream, norm, weights)
    if len(x) > 1:
        judged &= (_tie_gaps(x, _INPUT_TIE) == 0).all(1)
        added, doubt = rounded_mixture(x[judged], weights)
        errors[judged] = addition_errors(got[judged], start[judged] + added, start[judged], doubt)
    if (errors[judged] > _CLOSE).any():
        exact = total(reference.moe(stream, norm, weights, batch))
        errors = errors.minimum(addition_errors(got, exact, start))
    return errors.where(judged, torch.where(live & ~got.isfinite().all(1), torch.inf, torch.nan))


def clearly_routed(stream: Stream, norm: Norm, weights: MoeWeights) -> Tensor:
    """Rows whose last expert leads the next by more than rounding the input can change."""
    logits = router_logits(normalize(total(stream), norm), weights)
    ranked = F.pad(logits, (0, 1), value=-torch.inf).topk(weights.top_k + 1)[0]
    rounding = 1e-4 if len(logits) == 1 else 0.02
    return ranked[:, -2] - ranked[:, -1] > rounding * logits.square().mean(1).sqrt()


def rounded_mixture(
    x: Tensor, weights: MoeWeights, routing: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`MoE(x)` as the kernels for several rows round it, and how far near ties can move each row.

    `routing` stands in for the router's logits.
    """
    dense = x.to(weights.front.dtype)
    routes = _Routes(router_logits(dense, weights) if routing is None else routing, weights)
    inner = routes.inner(_quantize(x))
    routed, gaps = routes.outer(torch.stack([_quantize(inner), _tie_gaps(inner, _INNER_TIE)]))
    return _shared_expert(dense, weights) + routed, gaps.norm(dim=1)


def exact_mixture(x: Tensor, weights: MoeWeights, routing: Tensor) -> Tensor:
    """The reference's `MoE(x)`, with `routing` in place of the router's logits."""
    routes = _Routes(routing, weights)
    return _shared_expert(x, weights) + routes.outer(routes.inner(x))


class _Routes:
    """The pairs of a row and an expert that it visits, in the order of the experts."""

    def __init__(self, routing: Tensor, weights: MoeWeights) -> None:
        best, chosen = routing.topk(weights.top_k)
        self._weights, self._shares = weights, best.softmax(1)
        self._order = chosen.flatten().argsort()
        self._counts = chosen.flatten().bincount(minlength=len(weights.up)).tolist()

    def inner(self, x: Tensor) -> Tensor:
        """`silu(gate) * up` of each pair."""
        weights = self._weights
        pairs = x[self._order // weights.top_k]
        up, gate = self._product(pairs, weights.up, weights.up_scale).chunk(2, -1)
        return F.silu(gate) * up

    def outer(self, inner: Tensor) -> Tensor:
        """Each row's weighted sum of its experts' outputs."""
        out = self._product(inner, self._weights.down, self._weights.down_scale)
        by_row = out[..., self._order.argsort(), :].unflatten(-2, self._shares.shape)
        return by_row.mul_(self._shares[..., None]).sum(-2)

    def _product(self, x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        parts = [x.new_empty(*x.shape[:-2], 0, scale.shape[1] * FP8_BLOCK)]
        for expert, rows in enumerate(x.split(self._counts, -2)):
            if rows.numel():
                parts.append(F.linear(rows, dequantize(weight[expert], scale[expert])))
        return torch.cat(parts, -2)


def _shared_expert(x: Tensor, weights: MoeWeights) -> Tensor:
    shared = 2 * weights.shared_down.shape[1]
    share = linear(x, weights.front[shared + len(weights.up)][None]).sigmoid()
    gate, up = linear(x, weights.front[:shared]).chunk(2, 1)
    return linear((F.silu(gate) * up * share).to(x.dtype), weights.shared_down)


def _quantize(x: Tensor, nudge: float = 0.0) -> Tensor:
    """What FP8 keeps of x, with one scale for each block of a row."""
    blocks = x.unflatten(-1, (-1, FP8_BLOCK))
    scale = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-10) / torch.finfo(_FP8).max
    return ((blocks * ((1 + nudge) / scale)).to(_FP8).float() * scale).flatten(-2)


def _tie_gaps(x: Tensor, tie: float) -> Tensor:
    """For each value near a tie, the step between its two roundings. Zero for the others."""
    return _quantize(x, tie) - _quantize(x, -tie)
