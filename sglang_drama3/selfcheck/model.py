"""Runs each fused operation beside its reference, on this card and these weights."""

from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from drama3_kernels import reference
from drama3_kernels.batch import Batch
from drama3_kernels.fused.tiles import row_bucket
from drama3_kernels.operands import DeltaNetState, Stream
from drama3_kernels.ops import Ops
from drama3_kernels.reference.dense import normalize, total
from drama3_kernels.reference.moe import router_logits
from sglang_drama3.engine.shapes import Shape
from sglang_drama3.errors import KernelMismatchError
from sglang_drama3.model.forward import Model
from sglang_drama3.probes.dummy_step import DummyStep
from sglang_drama3.probes.spy import intercepted

# The worst relative error of any row or state that start-up accepts. Rounding to bfloat16 gives
# under 0.01 and FP8 inputs about 0.05; a wrong index or a race gives 0.5 or more.
LIMIT, MOE_LIMIT = 0.05, 0.15
_MOST_DECODES = 20  # the reference handles them one by one


def check_kernels(model: Model, shapes: list[Shape]) -> dict[str, float]:
    """Covers every tile that the shapes use. Returns each operation's worst error, or raises."""
    errors: dict[str, float] = {}
    by_rows = {(row_bucket(shape.rows), shape.prefills > 0): shape for shape in reversed(shapes)}
    for shape in by_rows.values():
        for name, error in compare(_dummy_step(model.abridged(), shape)).items():
            if not error <= (MOE_LIMIT if name == "moe" else LIMIT):
                raise KernelMismatchError(
                    f"the `{name}` kernels differ from their reference by {error:.3g} in a step "
                    f"of {shape.rows} rows; refusing to serve on this card"
                )
            errors[name] = max(error, errors.get(name, 0.0))
    return errors


def compare(dummy: DummyStep) -> dict[str, float]:
    """The worst relative error of each operation, given the inputs that the fused ones made."""
    both = _BothOps(dummy.model.ops, dummy.batch)
    replace(dummy.model, ops=intercepted(both.call)).step(dummy.batch)
    return both.errors


def _dummy_step(model: Model, shape: Shape) -> DummyStep:
    """Leaves some padding wherever there is room for it."""
    prefills = min(shape.prefills, 2, shape.outputs)
    count = max(1 - prefills, min(shape.outputs - prefills - 1, _MOST_DECODES))
    context = len(model.weights.tower[0].mixer.core.rope)  # type: ignore[union-attr]
    decodes = [1 + (70 + 53 * i) % min(300, context - 1) for i in range(count)]
    rows = min(shape.rows - count - 3, context - 9)
    prompts = [(0, rows - rows // 4), (9, rows // 4)][:prefills]
    return DummyStep(model, decodes, prompts, shape)


class _BothOps:
    """Stands in for a set of operations, and returns the fused results."""

    def __init__(self, fused: Ops, batch: Batch) -> None:
        self._fused, self._batch = fused, batch
        self._checked: set[str] = set()
        self.errors: dict[str, float] = {}

    def call(self, name: str, *args: Any) -> Any:
        variant = f"{name}{[_sizes(arg) for arg in args]}"
        # After a NaN every later operation would take the blame too.
        if variant in self._checked or torch.inf in self.errors.values():
            return getattr(self._fused, name)(*args)
        # Attention writes its third argument; the rest that is written is in a batch or a state.
        copies = [_copy(arg, name == "attention" and i == 2) for i, arg in enumerate(args)]
        expected, got = getattr(reference, name)(*copies), getattr(self._fused, name)(*args)
        rows = (self._batch.logit_rows >= 0) if name == "logits" else (self._batch.slots > 0)
        if name == "moe":
            rows &= clearly_routed(*args[:3])
        if rows.any():
            self._checked.add(variant)
        pairs = zip(_outputs(name, got, args), _outputs(name, expected, args), strict=True)
        errors = [_error(mine[rows], theirs[rows]) for mine, theirs in pairs]
        for arg, copy in zip(args, copies, strict=True):
            if copy is not arg:
                errors += map(_error, _tensors(arg), _tensors(copy))
        self.errors[name] = max([*errors, self.errors.get(name, 0.0)])
        return got


def _sizes(arg: Any) -> Any:
    if isinstance(arg, Stream):
        return [_sizes(part) for part in arg]
    return arg.shape if isinstance(arg, Tensor) else None


def _tensors(arg: Any) -> list[Tensor]:
    if isinstance(arg, Batch):
        return [getattr(arg, field.name) for field in fields(arg)]
    return list(arg.settled()[:2]) if isinstance(arg, DeltaNetState) else [arg]


def _copy(arg: Any, written: bool) -> Any:
    if isinstance(arg, DeltaNetState):
        return arg.settled()
    if isinstance(arg, Batch):
        return Batch(*(tensor.clone() for tensor in _tensors(arg)))
    return arg.clone() if written else arg


def _outputs(name: str, result: Any, args: tuple[Any, ...]) -> list[Tensor]:
    if name == "logits":
        return [result.sum(0)]
    if isinstance(result, Stream):
        return [total(result) - added_to(name, args[0])]
    return [] if result is None else list(result) if isinstance(result, tuple) else [result]


def added_to(operation: str, first_argument: Any) -> Tensor | float:
    """The stream that an operation adds to. Comparisons leave it out, or it would hide a fault."""
    if operation == "moe":
        return total(first_argument)
    return first_argument if operation == "accumulate" and first_argument is not None else 0.0


def clearly_routed(stream: Stream, norm: Any, weights: Any) -> Tensor:
    """Rows whose last expert leads the next by more than rounding the input can change."""
    logits = router_logits(normalize(total(stream), norm), weights)
    ranked = torch.nn.functional.pad(logits, (0, 1), value=-torch.inf).topk(weights.top_k + 1)[0]
    rounding = 1e-4 if len(logits) == 1 else 0.02
    return ranked[:, -2] - ranked[:, -1] > rounding * logits.square().mean(1).sqrt()


def relative_errors(got: Tensor, expected: Tensor) -> Tensor:
    """Of vectors on the last axis. One that is not finite has an infinite error."""
    errors: Tensor = (got - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-20)
    return errors.nan_to_num(torch.inf, torch.inf)


def _error(got: Tensor, expected: Tensor) -> float:
    if not got.is_floating_point():
        return float(not torch.equal(got, expected))
    if got.numel() == 0:
        return 0.0
    return float(relative_errors(got.float().flatten(1), expected.float().flatten(1)).max())
