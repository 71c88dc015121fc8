"""Compares what each block adds to the residual stream, along whole takes.

The reference starts every block from the stream that the fast path had there, so no error compounds
over depth. It keeps caches and states of its own, so a fault that is carried between steps shows.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from drama3_kernels import reference
from drama3_kernels.operands import AttentionWeights, Stream
from drama3_kernels.ops import Ops
from drama3_kernels.reference.dense import total
from sglang_drama3.model.weights import Weights
from sglang_drama3.probes.forcing import Logits, recorded_runs, with_lone_take
from sglang_drama3.selfcheck.experts import expert_errors
from sglang_drama3.selfcheck.measure import added_to, addition_errors, relative_errors
from sglang_drama3.selfcheck.model import limit_of
from sglang_drama3.takes import Rows
from sglang_drama3.verify.logits import one_pass_logits

_BLOCK_ENDS = ("embed", "accumulate", "moe", "tower_step")  # the operations that return a stream
_BLOCK_LIMIT = 0.05  # a block is several operations, and its caches hold the rounding of many steps


class Block(NamedTuple):
    kind: str
    number: int | None  # its layer, or a head's codebook
    errors: list[list[float]]  # relative: for each take, of each row that can be judged

    @property
    def name(self) -> str:
        return self.kind if self.number is None else f"{self.kind} {self.number}"

    @property
    def limit(self) -> float:
        return limit_of("moe") if self.kind == "experts" else _BLOCK_LIMIT

    @property
    def rows(self) -> list[float]:
        return [error for take in self.errors for error in take]

    @property
    def error(self) -> float:
        """The worst row's, except that DeltaNet is spared one finite row of each take.

        It normalises each head's output, which magnifies rounding in the rare row where that
        nearly cancels. A fault in its state reaches the rows that follow.
        """
        rows = self.rows
        if self.kind == "DeltaNet" and math.inf not in rows:
            rows = [error for take in self.errors for error in sorted(take)[:-1]]
        return max(rows, default=0.0)


def compare_blocks(
    ops: Ops, weights: Weights, prompts: list[Rows], takes: Rows, legal_codes: int
) -> tuple[list[Block], list[Block]]:
    """Every block in order, then the heads: for the first take alone, and for all in a batch."""

    def stream_after(operation: str, _: tuple[Any, ...], result: Any) -> Tensor | None:
        return total(result) if operation in _BLOCK_ENDS else None

    streams, logits = recorded_runs(ops, weights, prompts, takes, stream_after)
    recorded, names = iter(streams), _names(weights)
    prompts, takes = with_lone_take(prompts, takes)
    lengths = [len(rows) + takes.shape[1] - 1 for rows in prompts]
    blocks: list[Block] = []

    def anchor(operation: str, *args: Any) -> Stream:
        got = next(recorded)
        if operation == "moe":
            errors = expert_errors(got, *args)
        else:
            expected = total(getattr(reference, operation)(*args))
            errors = addition_errors(got, expected, added_to(operation, args[0]))
        by_take = [take[~take.isnan()].tolist() for take in errors.cpu().split(lengths)]
        blocks.append(Block(*next(names), by_take))
        return Stream(got)

    anchored = {operation: partial(anchor, operation) for operation in _BLOCK_ENDS}
    exact = one_pass_logits(anchored, weights, prompts, takes)
    blocks += _heads(logits, exact, legal_codes)
    return (
        [block._replace(errors=block.errors[:1]) for block in blocks],
        [block._replace(errors=block.errors[1:]) for block in blocks],
    )


def notable(blocks: list[Block]) -> Iterator[Block]:
    """The worst block of each kind, and every one that is over its limit or has no row to judge."""
    worst = {block.kind: block for block in sorted(blocks, key=lambda block: block.error)}
    for block in blocks:
        if block is worst[block.kind] or block.error > block.limit or not block.rows:
            yield block
        if block.error == math.inf:  # after a NaN every later block would take the blame too
            return


def _names(weights: Weights) -> Iterator[tuple[str, int | None]]:
    yield "embedding", None
    for number, layer in enumerate(weights.backbone):
        yield "attention" if isinstance(layer.mixer.core, AttentionWeights) else "DeltaNet", number
        yield "experts", number
    for number in range(len(weights.tower)):
        for kind in ("input", "attention", "feed-forward"):
            yield f"tower {kind}", number


def _heads(got: Logits, expected: Logits, legal_codes: int) -> Iterator[Block]:
    yield Block("token head", None, relative_errors(got.token, expected.token).tolist())
    errors = relative_errors(got.codes[..., :legal_codes], expected.codes[..., :legal_codes])
    for codebook, each in enumerate(errors.unbind(2), 1):
        yield Block("code head", codebook, each.tolist())
