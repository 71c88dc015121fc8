"""Made-up steps, for checking and timing the kernels without a scheduler."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from drama3_kernels.batch import SEGMENT_ROWS, SLOT_PAGES, SLOT_ROW, Batch
from drama3_kernels.operands import DEFERRED, DeltaNetState, DeltaNetWeights, Embeddings
from drama3_kernels.ops import Ops
from sglang_drama3.engine.plan import Capacity, Prefill, StepPlan, slowest_first
from sglang_drama3.engine.pools import MAX_PREFILLS, Pools
from sglang_drama3.engine.shapes import Shape, graph_shapes
from sglang_drama3.engine.uploads import Uploader
from sglang_drama3.model.forward import Model
from sglang_drama3.model.weights import Weights
from sglang_drama3.takes import Rows, Sampling

_TYPICAL_PROMPT = 176  # rows


def stateless_model(ops: Ops, weights: Weights, legal_codes: int) -> Model:
    """A model whose pools hold next to nothing, for a `DummyStep` to replace them."""
    pools = Pools.allocate(weights, Capacity(1, 1, 0, 1, 0, 0))
    return Model(ops, weights, pools.memories, legal_codes)


def random_rows(rng: np.random.Generator, count: int, tables: Embeddings, audio: float) -> Rows:
    """Text rows, of which about the share `audio` are replaced by audio rows."""
    band = tables.vocabulary
    codes = rng.integers(band.codes, size=(count, len(tables.codes)))
    rows = np.concatenate([band.semantic_start + codes[:, :1], codes], 1).astype(np.int32)
    text = rng.random(count) >= audio
    rows[text] = 0
    rows[text, 0] = rng.integers(band.eos, size=int(text.sum()))
    return rows


def _make_consistent(state: DeltaNetState, net: DeltaNetWeights, deferred: torch.Tensor) -> None:
    """Turns noise into states that could have come about, with so many updates deferred in each."""
    # Value heads that share a key head hold copies of its q and k.
    copies = state.history.unflatten(1, (net.key_heads, -1))[..., : 2 * net.key_dim]
    copies[:, :, 1:] = copies[:, :, :1]
    count = deferred.to(state.weights.device)[:, None, None]
    entry = torch.arange(state.weights.shape[2], device=count.device)
    state.weights.copy_(state.weights.sigmoid() * (entry < count))
    state.weights[..., DEFERRED] = 0.9 ** count[..., 0]


class DummyStep:
    """A model on pools of its own, full of noise, and one step for it.

    `decodes` gives each decode row's position, and `prompts` each prefill's start and length. Odd
    prefills restore a snapshot if they start late, and every prefill of 2 rows or more stores one.
    """

    def __init__(
        self,
        model: Model,
        decodes: Sequence[int],
        prompts: Sequence[tuple[int, int]] = (),
        shape: Shape | None = None,
        seed: int = 0,
    ) -> None:
        rng, tables = np.random.default_rng(seed), model.weights.embeddings
        lengths = [at + 1 for at in decodes] + [start + rows for start, rows in prompts]
        capacity = Capacity(len(lengths) + 1, sum(lengths), 2 * len(prompts), max(lengths), 0, 0)
        states = [each.memory for each in model.memories if isinstance(each, DeltaNetState)]
        pools = Pools.allocate(model.weights, capacity, None, states[0].dtype if states else None)
        generator = torch.Generator(pools.slot_table.device).manual_seed(seed)
        for tensor in pools.tensors():
            tensor.normal_(std=0.3, generator=generator)

        pages = np.split(rng.permutation(sum(lengths)).astype(np.int32) + 1, np.cumsum(lengths))
        slots = rng.permutation(len(lengths) + 1).astype(np.int32) + 1
        deferred = torch.zeros(1 + capacity.max_running)
        deferred[slots[: len(decodes)].tolist()] = (
            torch.tensor(decodes).float() - 1
        ) % DEFERRED + 1
        for mixer, memory in zip(model.weights.mixers, pools.memories, strict=True):
            if isinstance(mixer.core, DeltaNetWeights) and isinstance(memory, DeltaNetState):
                _make_consistent(memory, mixer.core, deferred)
        whole = [
            Prefill(
                int(slot), random_rows(rng, n, tables, 0.6), 0, n, own, Sampling(seed + i, top_k=30)
            )
            for i, (slot, n, own) in enumerate(zip(slots, lengths, pages, strict=False))
        ]
        running, prefills = whole[: len(decodes)], []
        for i, (prefill, (start, rows)) in enumerate(
            zip(whole[len(decodes) :], prompts, strict=True)
        ):
            restore = 2 * i if start and i % 2 else None
            stores = ((start + rows * 7 // 8, 2 * i + 1),) if rows > 1 else ()
            prefills.append(replace(prefill, start=start, restore=restore, snapshots=stores))
        self.plan = StepPlan(
            decode_slots=slots[: len(decodes)],
            decode_positions=np.array(decodes, np.int32),
            decode_pages=np.array([prefill.pages[-1] for prefill in running], np.int32),
            prefills=tuple(prefills),
        )

        uploader = Uploader(pools, tables)
        for prefill in running:
            uploader.batch(StepPlan(prefills=(prefill,)))
        last = torch.from_numpy(random_rows(rng, len(pools.slot_table), tables, 1.0))
        pools.slot_table[:, SLOT_ROW : SLOT_ROW + last.shape[1]] = last
        self.model = replace(model, memories=pools.memories)
        self.batch: Batch = uploader.batch(self.plan, shape)
        self._headers = pools.slot_table[:, :SLOT_PAGES].clone()

    @classmethod
    def typical(cls, model: Model, decodes: int, prompt_rows: int = 0) -> "DummyStep":
        """A step of short takes with a reference each, ordered and padded as by a server."""
        count = -(-prompt_rows // _TYPICAL_PROMPT)
        prompts = [(0, (prompt_rows + i) // count) for i in range(count)]
        positions = [_TYPICAL_PROMPT - 40 + 37 * (i + 2) % 160 for i in range(decodes)]
        positions = [positions[i] for i in slowest_first(positions)]
        segments = prompt_rows // SEGMENT_ROWS + 2 * count
        needed = Shape(decodes + prompt_rows, decodes + count, count, segments)
        capacity = Capacity(max(256, needed.outputs), 0, 0, 0, max(1024, prompt_rows), MAX_PREFILLS)
        shape = next(each for each in graph_shapes(capacity) if each.holds(needed))
        return cls(model, positions, prompts, shape)

    def step(self) -> None:
        self.model.step(self.batch)

    def repeat(self) -> None:
        """The step, from the same rows and seeds as the first time."""
        self.batch.slot_table[:, :SLOT_PAGES] = self._headers
        self.step()

    def bookmark(self) -> Callable[[], None]:
        """Returns a function that puts the DeltaNet states back as they are now.

        Each repeat moves them on, which changes the experts that it reads and so its time.
        """
        states = (each for each in self.model.memories if isinstance(each, DeltaNetState))
        kept = [(tensor, tensor.clone()) for state in states for tensor in state]

        def rewind() -> None:
            for tensor, values in kept:
                tensor.copy_(values)

        return rewind
