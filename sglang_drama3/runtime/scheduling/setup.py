"""What `OmniScheduler` expects around it, for an engine that SGLang does not run."""

from types import SimpleNamespace
from typing import Any

from sglang.srt import runtime_context
from sglang.srt.server_args import ServerArgs

from sglang_drama3.engine.plan import Capacity
from sglang_drama3.runtime.kvcache.pages import PageStack
from sglang_drama3.runtime.kvcache.radix import SnapshotCache
from sglang_drama3.runtime.kvcache.slots import SlotQueue

# Scales the pages that SGLang sets aside for the frames a running take may yet sample. Takes end
# far below their cap, and retraction covers those that do not.
_CONSERVATIVENESS = 0.3


def scheduler_arguments(capacity: Capacity, vocab_size: int) -> dict[str, Any]:
    """Publishes SGLang's process-wide settings, and builds its pools, all on the CPU."""
    server_args = ServerArgs(
        model_path="dummy",
        device="cpu",
        page_size=1,
        attention_backend="torch_native",  # keeps page-table writes off Triton
        enable_mixed_chunk=True,
        chunked_prefill_size=capacity.max_prompt_rows,
        max_prefill_tokens=capacity.max_prompt_rows + capacity.max_running,
        schedule_policy="fcfs",
        schedule_conservativeness=_CONSERVATIVENESS,
    )
    runtime_context.publish(
        server_args, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=0)
    )
    slots = SlotQueue(capacity.max_running, capacity.context, "cpu", False)
    pages = PageStack(capacity.kv_rows)
    runner = SimpleNamespace(
        max_total_num_tokens=capacity.kv_rows,
        effective_max_total_num_tokens=capacity.kv_rows,
        max_running_requests=capacity.max_running,
        is_hybrid_swa=False,
        attn_backend=None,
        prefill_aware_swa=False,
    )
    return {
        "tp_worker": SimpleNamespace(
            gpu_id=0, tp_rank=0, random_seed=0, device="cpu", model_runner=runner
        ),
        "tree_cache": SnapshotCache(slots, pages, capacity.snapshots),
        "req_to_token_pool": slots,
        "token_to_kv_pool_allocator": pages,
        "server_args": server_args,
        "model_config": SimpleNamespace(
            context_len=capacity.context,
            vocab_size=vocab_size,
            is_encoder_decoder=False,
            think_end_ids=None,
        ),
    }
