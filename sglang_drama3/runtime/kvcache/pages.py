"""SGLang's KV allocator as a stack of page numbers. The engine owns the pages themselves."""

import numpy as np
import torch
from sglang.srt.mem_cache.allocator import BaseTokenToKVPoolAllocator


class PageStack(BaseTokenToKVPoolAllocator):
    """Hands out pages 1..size. Upstream's allocator copies its whole free list on every free."""

    def __init__(self, size: int) -> None:
        super().__init__(size, 1, torch.bfloat16, "cpu", None, False)
        self.clear()

    def clear(self) -> None:
        # The free pages are `_pages[_used:]`, so a run of pages keeps its order when reused.
        self._pages = np.arange(1, self.size + 1, dtype=np.int64)
        self._used = 0

    def available_size(self) -> int:
        return self.size - self._used

    def alloc(self, need_size: int) -> torch.Tensor | None:
        if need_size > self.available_size():
            return None
        self._used += need_size
        return torch.from_numpy(self._pages[self._used - need_size : self._used].copy())

    def free(self, free_index: torch.Tensor) -> None:
        pages = free_index.numpy()
        self._pages[self._used - len(pages) : self._used] = pages
        self._used -= len(pages)
