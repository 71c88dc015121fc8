"""One take inside the engine stage: its SGLang request, the rows sampled and its listener."""

import time
from array import array
from dataclasses import replace

import numpy as np
from sglang.srt.managers.schedule_batch import Req
from sglang.srt.sampling.sampling_params import SamplingParams

from sglang_drama3.engine.plan import Capacity
from sglang_drama3.errors import RequestError
from sglang_drama3.model.config import ModelConfig
from sglang_drama3.runtime.scheduling.admission import row_limit
from sglang_drama3.runtime.scheduling.pacing import Pacer
from sglang_drama3.takes import Rows, TakeRequest


def checked(request: TakeRequest, config: ModelConfig, capacity: Capacity) -> TakeRequest:
    """Refuses what would fault the device, and caps the frames at what the engine can hold."""
    rows, lead_in = request.prompt.rows, request.lead_in
    if rows.ndim != 2 or rows.shape[1] != 1 + config.codebooks or not len(rows):
        raise RequestError("input", f"the prompt's rows have the shape {rows.shape}")
    tokens, codes = rows[:, 0], rows[:, 1:]
    if rows.min() < 0 or tokens.max() >= config.vocab_size or codes.max() >= config.codebook_size:
        raise RequestError("input", "the prompt holds a token or code that the model lacks")
    if lead_in is not None and (
        lead_in.ndim != 2 or len(lead_in) != config.codebooks or lead_in.min(initial=0) < 0
    ):
        raise RequestError("lead_in", f"must be codes of the shape [{config.codebooks}, frames]")
    if request.max_frames < 1:
        raise RequestError("max_new_tokens", "must be at least 1")
    limit = row_limit(capacity.context, capacity.kv_rows)
    if len(rows) >= limit:
        raise RequestError(
            "input", f"the prompt has {len(rows)} rows, but this server holds {limit} in a take"
        )
    points = sorted({point for point in request.prompt.cache_points if 0 < point < len(rows)})
    del points[1:-1]  # a prefill can store two snapshots
    return replace(
        request,
        prompt=replace(request.prompt, cache_points=tuple(points)),
        max_frames=min(request.max_frames, limit - len(rows)),
    )


class Take:
    __slots__ = (
        "arrived_at",
        "cached_rows",
        "ended",
        "frames",
        "held_since",
        "holds_stream",
        "id",
        "keeps_slot",
        "live",
        "pacer",
        "queued_at",
        "req",
        "request",
        "samples_left",
        "sent",
        "started_at",
    )

    def __init__(
        self,
        id: str,
        request: TakeRequest,
        keys: "array[int]",
        pacer: Pacer,
        now: float | None = None,
    ) -> None:
        now = time.monotonic() if now is None else now
        self.id, self.request, self.pacer = id, request, pacer
        self.live = request.lane == "live"
        if request.stream and request.ahead_s > 0:
            pacer.follow(request.ahead_s, now)
        # SGLang sees hashes for tokens, and needs only the cap: the engine does the sampling.
        self.req = Req(id, "", keys, SamplingParams(max_new_tokens=request.max_frames))
        self.req.skip_radix_cache_insert = True  # the planner inserts, at the cache points alone
        # The rows sampled, as bytes: lists would make garbage collection slow under long takes.
        self.frames: list[bytes] = []
        self.sent = 0  # of `frames`, to the vocoder
        self.samples_left = request.max_frames  # counts launches, so it runs ahead of `frames`
        self.holds_stream = False  # of the vocoder's
        self.keeps_slot = False
        self.arrived_at = self.held_since = now
        self.queued_at: float | None = now  # None while it has a slot
        self.started_at: float | None = None
        self.cached_rows = 0
        self.ended = False

    @property
    def continues(self) -> bool:
        """Whether this take carries on audio that is made already."""
        return self.request.lead_in is not None or self.request.ahead_s > 0 or bool(self.frames)

    @property
    def unsent(self) -> int:
        return len(self.frames) - self.sent

    @property
    def needed_at(self) -> float:
        """When the caller needs more than has been sent. One who is not streaming waits now."""
        return self.pacer.dry_at if self.request.stream else self.arrived_at

    @property
    def own_rows(self) -> int:
        """What it would read again after losing its slot, if its prefix stays cached."""
        prompt = self.request.prompt
        return len(prompt.rows) - max(prompt.cache_points, default=0) + len(self.frames)

    def sampled(self, first: int = 0) -> Rows:
        """The rows sampled so far, from the `first` on."""
        columns = self.request.prompt.rows.shape[1]
        return np.frombuffer(b"".join(self.frames[first:]), np.int32).reshape(-1, columns)

    def rows(self) -> Rows:
        """What a prefill reads: after a retraction, the frames sampled so far too."""
        prompt = self.request.prompt.rows
        return np.concatenate([prompt, self.sampled()]) if self.frames else prompt
