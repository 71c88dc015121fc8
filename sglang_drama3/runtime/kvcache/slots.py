"""SGLang's pool of slots, as a queue. The engine owns what the slots hold."""

from sglang.srt.mem_cache.memory_pool import ReqToTokenPool


class SlotQueue(ReqToTokenPool):
    """Hands out the slot that has been free the longest.

    Upstream's would be the one just freed, whose prompt must wait for the running step's tail.
    """

    def free_rows(self, indices: list[int]) -> None:
        self.free_slots[:0] = indices  # upstream takes from the end
