"""SGLang's radix cache, where a prefix counts only if a snapshot holds the state after it."""

import secrets
from array import array
from collections import OrderedDict
from collections.abc import Container, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sglang.srt.managers.schedule_batch import Req
from sglang.srt.mem_cache.base_prefix_cache import MatchPrefixParams, MatchResult
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
from sglang.srt.mem_cache.radix_cache import RadixCache, RadixKey, TreeNode

from sglang_drama3.runtime.kvcache.pages import PageStack
from sglang_drama3.takes import Rows


class RowHasher:
    """Keys row p by all columns of rows p and p + 1, since the tower looks at the next row.

    The weights are secret, because callers choose the codes.
    """

    def __init__(self, columns: int) -> None:
        weights = np.frombuffer(secrets.token_bytes(16 * columns), np.uint64)
        self._own, self._next = weights.reshape(2, columns)

    def keys(self, rows: Rows, cache_points: Sequence[int] = ()) -> "array[int]":
        """The first key of each span between cache points also stands for the whole span.

        Voices that only start alike then share no pages. Sharing would save a few rows, but the
        remap would keep the next step from running beside the prompt's tail.
        """
        wide = rows.astype(np.uint64) + np.uint64(1)  # so that no row hashes like the absent one
        keys = wide @ self._own
        keys[:-1] += wide[1:] @ self._next
        for start, end in pairwise((0, *cache_points)):
            keys[start] ^= np.uint64(hash(keys[start:end].tobytes()) % 2**64)
        return array("q", (keys >> np.uint64(1)).tobytes())


class SnapshotCache(RadixCache):
    """Every unlocked leaf holds a snapshot: rows that lead to none are freed at once."""

    def __init__(self, slots: ReqToTokenPool, pages: PageStack, snapshots: int) -> None:
        self._snapshot_count = snapshots
        super().__init__(
            CacheInitParams(
                disable=snapshots == 0,
                req_to_token_pool=slots,
                token_to_kv_pool_allocator=pages,
                page_size=1,
            )
        )

    def reset(self) -> None:
        super().reset()
        self._snapshots: OrderedDict[TreeNode, int] = OrderedDict()  # least recently used first
        self._free_snapshots = list(range(self._snapshot_count))
        self._remaps: dict[int, NDArray[np.int32]] = {}  # by slot

    @property
    def used_snapshots(self) -> int:
        return len(self._snapshots)

    def match_prefix(self, params: MatchPrefixParams) -> MatchResult:
        match = super().match_prefix(params)
        if params.req is None:  # `checkpoint` looks up what it has just inserted
            return match
        node, rows = match.last_device_node, match.device_prefix_len
        while node is not self.root_node and node not in self._snapshots:
            node, rows = node.parent, rows - len(node.key)
        return MatchResult(rows, node, node, node)

    def cached_rows(self, req: Req) -> int:
        key = RadixKey(req.origin_input_ids, limit=len(req.origin_input_ids) - 1)
        return self.match_prefix(MatchPrefixParams(key=key, req=req)).device_prefix_len

    def restore(self, req: Req) -> int:
        """The snapshot at the end of the prefix that `req` matched."""
        self._snapshots.move_to_end(req.last_node)
        return self._snapshots[req.last_node]

    def store(self, req: Req, rows: int, pinned: Container[int]) -> int | None:
        """Shares the first `rows` rows of `req`, and returns a snapshot for the engine to fill.

        None means that one exists already, or that all are `pinned`. Where the tree had
        the rows before, the request's own pages are freed: the step being planned may still use
        them, but the next one needs `take_remaps`.
        """
        slot = req.kv.req_pool_idx
        pages = self.req_to_token_pool.req_to_token.numpy()[slot, :rows]
        own = pages.copy()
        self.checkpoint(req, up_to=rows)
        if not np.array_equal(pages, own):
            self._remaps[slot] = pages.copy()
        if req.last_node in self._snapshots:
            return None
        if not self._free_snapshots:
            victim = next((n for n, s in self._snapshots.items() if s not in pinned), None)
            if victim is None:
                return None
            self._free_snapshots.append(self._snapshots.pop(victim))
            self._prune(victim)
        snapshot = self._snapshots[req.last_node] = self._free_snapshots.pop()
        return snapshot

    def take_remaps(self) -> tuple[tuple[int, NDArray[np.int32]], ...]:
        """The page tables that `store` has rewritten since the last call."""
        remaps, self._remaps = self._remaps, {}
        return tuple(remaps.items())

    def on_release(self, req: Req, *, checkpointed: bool) -> None:
        self._remaps.pop(req.kv.req_pool_idx, None)

    def dec_lock_ref(self, node: TreeNode, params: Any = None) -> Any:
        result = super().dec_lock_ref(node, params)
        self._prune(node)
        return result

    def evict(self, params: Any) -> Any:
        result = super().evict(params)
        for node in [node for node in self.evictable_leaves if node not in self._snapshots]:
            self._prune(node)
        return result

    def _delete_leaf(self, node: TreeNode) -> None:
        super()._delete_leaf(node)
        if node in self._snapshots:
            self._free_snapshots.append(self._snapshots.pop(node))

    def _prune(self, node: TreeNode) -> None:
        while node.lock_ref == 0 and not node.children and node not in self._snapshots:
            self.token_to_kv_pool_allocator.free(node.value)
            self._delete_leaf(node)
            node = node.parent
