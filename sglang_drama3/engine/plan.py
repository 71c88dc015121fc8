"""What the scheduler tells the engine. Plain numpy: no SGLang type and no tensor."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from drama3_kernels.operands import DEFERRED
from sglang_drama3.takes import Rows, Sampling


@dataclass(frozen=True, slots=True)
class EngineOptions:
    """What a user decides about the engine. None means sized from the device."""

    max_running: int | None = None
    max_graph_batch: int | None = None  # larger decode batches share the graph of `max_running`
    max_prompt_rows: int = 1024  # prompt rows in one step
    context: int = 16384  # prompt plus frames of one take
    kv_rows: int | None = None
    snapshots: int | None = None
    state_dtype: str | None = None  # "bfloat16" (the default on a GPU) or "float32"
    reserved_bytes: int = 8 << 30  # GPU memory left free, for the vocoder above all


@dataclass(frozen=True, slots=True)
class Capacity:
    """What a built engine holds. Slot 0 and page 0 are never handed out."""

    max_running: int  # slots are 1..max_running
    kv_rows: int  # pages, of one row each, are 1..kv_rows
    snapshots: int  # snapshots are 0..snapshots - 1
    context: int
    max_prompt_rows: int  # over all prefills of a step
    max_prefills: int  # in a step


@dataclass(frozen=True, slots=True)
class Prefill:
    """Rows `start..end - 1` of a sequence. The prefill that ends the rows also samples a frame."""

    slot: int
    rows: Rows  # the whole sequence: the prompt, plus the frames sampled before a retraction
    start: int
    end: int
    pages: NDArray[np.int32]  # [end], the KV page of every row so far
    sampling: Sampling
    # The snapshot that holds the state after `start` rows. With None the state is empty if
    # `start` is 0, and otherwise what the slot's last prefill left.
    restore: int | None = None
    # (n, snapshot): keep the state after n rows, with start < n <= end. At most two a prefill.
    snapshots: tuple[tuple[int, int], ...] = ()

    @property
    def is_last(self) -> bool:
        return self.end == len(self.rows)


PromptPiece = Prefill  # its name in 0.1


def slowest_first(positions: list[int]) -> list[int]:
    """The order of decode rows in which a GPU ends a step soonest. It changes no result.

    Programs start in the order of their rows, and a slow one that starts late holds up the step.
    The slowest rows are those that rewrite their DeltaNet state, then those with most to attend to.
    """
    # Not numpy's sort, which gives up the GIL and must wait to get it back.
    keys = [(position % DEFERRED != 0, -position) for position in positions]
    return sorted(range(len(keys)), key=keys.__getitem__)


def _no_rows() -> NDArray[np.int32]:
    return np.empty(0, np.int32)


@dataclass(frozen=True, slots=True)
class StepPlan:
    """One pass of the model. It samples a row for each decode slot, then each last prefill.

    A decode slot reads the row that its previous step sampled, which stays on the device, so a plan
    can be launched before the previous step's rows are known. No snapshot may be both restored
    and stored in one plan.
    """

    decode_slots: NDArray[np.int32] = field(default_factory=_no_rows)
    decode_positions: NDArray[np.int32] = field(default_factory=_no_rows)  # of the row read
    decode_pages: NDArray[np.int32] = field(default_factory=_no_rows)  # where its KV goes
    prefills: tuple[Prefill, ...] = ()
    # (slot, pages): the slot's first rows now live in these pages. Applied before the pass.
    remaps: tuple[tuple[int, NDArray[np.int32]], ...] = ()

    def rewrites_slots_of(self, earlier: "StepPlan") -> bool:
        """Whether uploading this changes the settings or pages of a slot that `earlier` ran."""
        rewritten = {
            *(prefill.slot for prefill in self.prefills),
            *(slot for slot, _ in self.remaps),
        }
        return bool(rewritten) and not rewritten.isdisjoint(
            [*earlier.decode_slots.tolist(), *(prefill.slot for prefill in earlier.prefills)]
        )
