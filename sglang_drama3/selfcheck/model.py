"""Runs each fused operation beside its reference, on this card and these weights."""

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from drama3_kernels import reference
from drama3_kernels.batch import Batch
from drama3_kernels.fused import tiles
from drama3_kernels.operands import DeltaNetState, Stream
from drama3_kernels.ops import Ops
from drama3_kernels.reference.dense import total
from sglang_drama3.engine.shapes import Shape
from sglang_drama3.errors import KernelMismatchError
from sglang_drama3.model.forward import Model
from sglang_drama3.probes.dummy_step import DummyStep
from sglang_drama3.probes.spy import intercepted
from sglang_drama3.selfcheck.experts import clearly_routed as clearly_routed
from sglang_drama3.selfcheck.experts import expert_errors
from sglang_drama3.selfcheck.measure import added_to as added_to
from sglang_drama3.selfcheck.measure import addition_errors
from sglang_drama3.selfcheck.measure import relative_errors as relative_errors

# The worst relative error of any row that start-up accepts. docs/verification.md has the noise
# that each limit stands above.
LIMIT, MOE_LIMIT = 0.025, 0.01
LIMITS = {
    "embed": 1e-6,
    "project": 0.015,
    "attention": 0.04,  # its noise grows with the gains of q and k, which training raises
    "deltanet": LIMIT,
    "accumulate": 1e-4,
    "moe": MOE_LIMIT,
    "logits": 0.01,
    "sample": 0.0,
    "tower_input": 0.01,
    "tower_step": 0.01,
}
STATE_LIMIT = 0.015  # of a KV page or a DeltaNet state; tables must be equal
# FlashInfer rounds the experts' inner values in a way of its own, which we cannot imitate.
_FLASHINFER_LIMIT = 0.15
_MOST_DECODES = 20  # the reference handles them one by one


def check_kernels(model: Model, shapes: list[Shape]) -> dict[str, float]:
    """Covers every tile that the shapes use. Returns each operation's worst error, or raises."""
    errors: dict[str, float] = {}
    for dummy in dummy_steps(model, shapes):
        both = _BothOps(dummy)
        for name, error in both.results.items():
            _judge(name, "results", error, limit_of(name), dummy)
            _judge(name, "writes", both.writes[name], STATE_LIMIT, dummy)
            errors[name] = max(error, both.writes[name], errors.get(name, 0.0))
    return errors


def compare(dummy: DummyStep) -> dict[str, float]:
    """The worst relative error of each operation, given the inputs that the fused ones made."""
    both = _BothOps(dummy)
    return {name: max(error, both.writes[name]) for name, error in both.results.items()}


def limit_of(operation: str) -> float:
    chosen = [tile for problem, tile in tiles.table.items() if problem.startswith("moe ")]
    return (
        _FLASHINFER_LIMIT if operation == "moe" and tiles.LIBRARY in chosen else LIMITS[operation]
    )


def dummy_steps(model: Model, shapes: list[Shape]) -> Iterator[DummyStep]:
    """One step of a few layers for each set of tiles that the shapes use."""
    kinds = {(tiles.row_bucket(shape.rows), shape.prefills > 0): shape for shape in shapes[::-1]}
    return (_dummy_step(model.abridged(), shape) for shape in kinds.values())


def _judge(name: str, what: str, error: float, limit: float, dummy: DummyStep) -> None:
    if not error <= limit:
        raise KernelMismatchError(
            f"the {what} of the `{name}` kernels differ from their reference's by {error:.3g} "
            f"(at most {limit:g}) in a step of {len(dummy.batch.slots)} rows; refusing to serve on "
            "this card"
        )


def _dummy_step(model: Model, shape: Shape) -> DummyStep:
    """Leaves some padding wherever there is room for it."""
    prefills = min(shape.prefills, 2, shape.outputs)
    count = max(1 - prefills, min(shape.outputs - prefills - 1, _MOST_DECODES))
    context = len(model.weights.tower[0].mixer.core.rope)  # type: ignore[union-attr]
    # The second row is at a position that rewrites its DeltaNet memory.
    decodes = [1 + (70 + 57 * i) % min(300, context - 1) for i in range(count)]
    rows = min(shape.rows - count - 3, context - 9)
    prompts = [(0, rows - rows // 4), (9, rows // 4)][:prefills]
    return DummyStep(model, decodes, prompts, shape)


class _BothOps:
    """Runs a step on the operations on trial, with the reference beside each kind of call."""

    def __init__(self, dummy: DummyStep) -> None:
        self._fused: Ops = dummy.model.ops
        self._batch = dummy.batch
        self._checked: set[str] = set()
        self.results: dict[str, float] = {}  # each operation's worst error in what it returns
        self.writes: dict[str, float] = {}  # and in the tables, caches and states
        replace(dummy.model, ops=intercepted(self._call)).step(dummy.batch)

    def _call(self, name: str, *args: Any) -> Any:
        variant = f"{name}{[_sizes(arg) for arg in args]}"
        # After a NaN every later operation would take the blame too.
        if variant in self._checked or torch.inf in (*self.results.values(), *self.writes.values()):
            return getattr(self._fused, name)(*args)
        # Attention writes its third argument; the rest that is written is in a batch or a state.
        copies = [_copy(arg, name == "attention" and i == 2) for i, arg in enumerate(args)]
        got = getattr(self._fused, name)(*args)
        errors = self._row_errors(name, got, copies)
        if len(errors) or got is None:
            self._checked.add(variant)
        self.results[name] = max([*errors.tolist(), self.results.get(name, 0.0)])
        written = [self.writes.get(name, 0.0)]
        for arg, copy in zip(args, copies, strict=True):
            if copy is not arg:
                written += map(_write_error, _tensors(arg), _tensors(copy))
        self.writes[name] = max(written)
        return got

    def _row_errors(self, name: str, got: Any, args: list[Any]) -> Tensor:
        """Of the rows that can be judged."""
        if name == "moe":
            stream, norm, weights, batch = args
            errors = expert_errors(total(got), stream, norm, weights, batch)
            return errors[~errors.isnan()]
        expected, live = getattr(reference, name)(*args), self._batch.slots > 0
        if got is None:
            return torch.zeros(0)
        if name == "logits":
            return relative_errors(got.sum(0), expected.sum(0))[self._batch.logit_rows >= 0]
        if isinstance(got, Stream):
            return addition_errors(total(got), total(expected), added_to(name, args[0]))[live]
        pairs = zip(got, expected, strict=True) if isinstance(got, tuple) else [(got, expected)]
        return torch.cat([relative_errors(mine.float(), theirs)[live] for mine, theirs in pairs])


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


def _write_error(got: Tensor, expected: Tensor) -> float:
    if not got.is_floating_point():
        return float(not torch.equal(got, expected))
    return float(relative_errors(got.float().flatten(1), expected.float().flatten(1)).max())
