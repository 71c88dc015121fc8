"""The memory that outlives a step: KV pages, DeltaNet states and the slot table."""

from dataclasses import dataclass

import torch
from torch import Tensor

from drama3_kernels.batch import SLOT_PAGES
from drama3_kernels.operands import AttentionWeights, DeltaNetState
from sglang_drama3.engine.deltanet_pool import deltanet_pool
from sglang_drama3.engine.plan import Capacity, EngineOptions
from sglang_drama3.model.forward import Memory
from sglang_drama3.model.weights import Mixer, Weights

MAX_PREFILLS = 16
_STATE_DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}
_STEP_BYTES = 2 << 30  # activations and graphs
_CPU_BYTES = 1 << 30
# What is sized from free memory takes at most these counts and shares; KV pages get the rest.
_MAX_RUNNING, _RUNNING_SHARE = 256, 0.35
_MAX_SNAPSHOTS, _SNAPSHOT_SHARE = 1024, 0.15
_KV_ROWS_A_SLOT = 4096


@dataclass(frozen=True, slots=True)
class Pools:
    capacity: Capacity
    memories: list[Memory]
    slot_table: Tensor

    def tensors(self) -> list[Tensor]:
        return _tensors(self.memories)

    @classmethod
    def allocate(
        cls,
        weights: Weights,
        capacity: Capacity,
        dtype: torch.dtype | None = None,
        state_dtype: torch.dtype | None = None,
    ) -> "Pools":
        """Both dtypes default to that of the dense weights."""
        device, dtype = weights.token_head.device, dtype or weights.token_head.dtype
        pages, states = 1 + capacity.kv_rows, 1 + capacity.max_running + capacity.snapshots
        memories = [
            _memory(mixer, pages, states, capacity.snapshots, dtype, state_dtype or dtype, device)
            for mixer in weights.mixers
        ]
        columns = SLOT_PAGES + -(-capacity.context // 16) * 16
        table = torch.zeros(1 + capacity.max_running, columns, dtype=torch.int32, device=device)
        return cls(capacity, memories, table)

    @classmethod
    def fit(cls, weights: Weights, options: EngineOptions) -> "Pools":
        """Sizes whatever the options leave open from the device's free memory."""
        device, dtype = weights.token_head.device, weights.token_head.dtype
        if options.state_dtype not in (None, *_STATE_DTYPES):
            raise ValueError(f"state_dtype must be bfloat16 or float32, not {options.state_dtype}")
        state_dtype = _STATE_DTYPES.get(options.state_dtype or "", dtype)

        def size(pages: int = 0, slots: int = 0, snapshots: int = 0) -> int:
            counts, meta = (pages, slots + snapshots, snapshots), torch.device("meta")
            made = [_memory(mixer, *counts, dtype, state_dtype, meta) for mixer in weights.mixers]
            return max(1, sum(tensor.nbytes for tensor in _tensors(made)))

        page, slot, snapshot, budget = size(pages=1), size(slots=1), size(snapshots=1), _CPU_BYTES
        if device.type == "cuda":
            torch.cuda.empty_cache()
            budget = torch.cuda.mem_get_info(device)[0] - options.reserved_bytes - _STEP_BYTES
        running = options.max_running or max(
            1, min(_MAX_RUNNING, int(budget * _RUNNING_SHARE) // slot)
        )
        snapshots = options.snapshots
        if snapshots is None:
            snapshots = max(0, min(_MAX_SNAPSHOTS, int(budget * _SNAPSHOT_SHARE) // snapshot))
        left = (budget - (1 + running) * slot - snapshots * snapshot) // page
        wanted = max(running * _KV_ROWS_A_SLOT, 4 * options.context)
        kv_rows = options.kv_rows or max(options.context, min(left, wanted))
        if device.type == "cuda" and kv_rows > left:
            raise MemoryError(
                f"{running} running requests, {snapshots} snapshots and {kv_rows} KV rows need "
                f"{(kv_rows - left) * page / 2**30:.1f} GiB more GPU memory than is free; lower "
                "max_running_requests, or free the GPU"
            )
        capacity = Capacity(
            running, kv_rows, snapshots, options.context, options.max_prompt_rows, MAX_PREFILLS
        )
        return cls.allocate(weights, capacity, dtype, state_dtype)


def _tensors(memories: list[Memory]) -> list[Tensor]:
    return [part for m in memories for part in (m if isinstance(m, DeltaNetState) else (m,))]


def _memory(
    mixer: Mixer,
    pages: int,
    states: int,
    snapshots: int,
    dtype: torch.dtype,
    state_dtype: torch.dtype,
    device: torch.device,
) -> Memory:
    # Every page and state is written before it is read, so none needs clearing.
    core = mixer.core
    if isinstance(core, AttentionWeights):
        return torch.empty(pages, core.kv_heads, 2, core.head_dim, dtype=dtype, device=device)
    return deltanet_pool(core, states, dtype, state_dtype, device, snapshots)
