"""The engine stage: SGLang chooses each batch and its pages, and our engine runs it.

One turn is receive, schedule, launch, then collect the step before. The device thus always has
the next step queued while Python works.
"""

import gc
import queue
import threading
import time
from collections.abc import Mapping
from dataclasses import astuple
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.managers.schedule_batch import FINISH_ABORT, NextBatchPlan, Req, ScheduleBatch
from sglang.srt.mem_cache.common import release_kv_cache
from sglang_omni.proto import OmniRequest, StagePayload
from sglang_omni.scheduling.message import IncomingMessage, OutgoingMessage, put_messages
from sglang_omni.scheduling.omni_scheduler import OmniScheduler

from sglang_drama3.errors import OverloadedError, RequestError
from sglang_drama3.runtime.kvcache.radix import RowHasher
from sglang_drama3.runtime.scheduling.admission import AdmissionPolicy, Candidate
from sglang_drama3.runtime.scheduling.pacing import MAX_PACKET_FRAMES, Pacer, PacketPolicy
from sglang_drama3.runtime.scheduling.planner import Planner
from sglang_drama3.runtime.scheduling.setup import scheduler_arguments
from sglang_drama3.runtime.scheduling.take import Take, checked
from sglang_drama3.runtime.transport import wire
from sglang_drama3.runtime.transport.watchdog import Calls
from sglang_drama3.takes import Codes, FinishReason, TakeEnd

if TYPE_CHECKING:
    from sglang_drama3.engine.core import Engine

MAX_QUEUED = 1024
_STEP_SMOOTHING = 0.2
_UNHEARD_DELAY_S = 1.0  # how long the vocoder may put off frames that nobody listens to yet
_COUNTERS = (
    "steps",
    "mixed_steps",
    "frames",
    "prompt_rows",
    "cached_rows",
    "cache_hits",
    "cache_misses",
    "retractions",
    "aborts",
    "refusals",
    "first_chunks",
    "first_chunk_frames",
)
_ADMIN_ACTIONS = ("model_info", "pause_generation", "continue_generation")


class EngineScheduler(OmniScheduler):
    """All state belongs to the scheduler's thread. Other threads go through `inbox`."""

    chunked_req: Req | None  # the prompt that is being read over several steps
    waiting_queue: list[Req]

    def __init__(
        self,
        engine: "Engine",
        frame_s: float,
        packets: PacketPolicy,
        admission: AdmissionPolicy,
        max_queued: int = MAX_QUEUED,
    ) -> None:
        self._engine, self._capacity, self._frame_s = engine, engine.capacity, frame_s
        self._packets, self._admission = packets, admission
        self._max_takes = engine.capacity.max_running + max_queued
        self._hasher = RowHasher(1 + engine.config.codebooks)
        self._takes: dict[str, Take] = {}
        self._in_flight: tuple[Any, list[Take]] | None = None  # the step, and whom it samples for
        self._collected_at: float | None = None  # None after a pause in the work
        self._step_s = 0.0
        self._counts = dict.fromkeys(_COUNTERS, 0)
        self._device_calls = Calls("engine call")
        arguments = scheduler_arguments(engine.capacity, engine.config.vocab_size)
        super().__init__(**arguments, enable_overlap=True)
        self._planner = Planner(self.tree_cache, self._takes)

    def init_parallel_state(self, tp_worker: Any) -> None:
        """One process, so no process group."""

    def warm_up_serving_thread(self) -> None:
        # A full collection would otherwise walk all that start-up built, and stall every stream.
        gc.collect()
        gc.freeze()

    # The loop.

    def event_loop_overlap(self) -> None:
        while self.running:
            self.turn(wait=True)

    def turn(self, wait: bool = False) -> None:
        idle = self._in_flight is None and (self._engine_paused or not self._takes)
        self._receive(wait and idle)
        batch = None
        if not self._engine_paused:
            batch = self.last_batch = self.get_next_batch_to_run()
        launched = self._launch(batch) if batch else None
        self._collect()
        self._in_flight = launched
        if launched is None:
            self._collected_at = None
            if not self._takes:
                self.self_check_during_idle()

    def _receive(self, block: bool) -> None:
        while block or not self.inbox.empty():
            message, block = self.inbox.get(), False
            if message.type == "new_request":
                self._accept(message.data)
            elif message.type == "abort":
                self.abort(message.request_id)
            elif message.type == "admin":
                action, payload, reply = message.data
                reply.put(self.run_admin_action_safely(action, payload))

    def _accept(self, payload: StagePayload) -> None:
        try:
            request = wire.unpack_take(payload.request.params)
            request = checked(request, self._engine.config, self._capacity)
            if len(self._takes) >= self._max_takes and request.lead_in is None:
                self._counts["refusals"] += 1
                raise OverloadedError
        except (RequestError, OverloadedError, KeyError) as error:
            self.emit_request_error(payload.request_id, wire.pack_error(error))
            return
        keys = self._hasher.keys(request.prompt.rows)
        pacer = Pacer(self._packets, self._frame_s, request.stream)
        take = self._takes[payload.request_id] = Take(payload.request_id, request, keys, pacer)
        self._add_request_to_queue(take.req)

    def _launch(self, batch: ScheduleBatch) -> tuple[Any, list[Take]]:
        plan, active = self._planner.plan(batch)
        with self._device_calls:
            step = self._engine.launch(plan)
        self._counts["steps"] += 1
        self._counts["mixed_steps"] += bool(plan.prefills)
        for req, prefill in zip(batch.reqs, plan.prefills, strict=False):
            self._counts["prompt_rows"] += prefill.end - prefill.start
            take = self._takes[req.rid]
            if take.started_at is None:
                self._start(take, cached_rows=prefill.start)
        for take in active:
            take.samples_left -= 1
            if not take.samples_left:  # the next step can have its slot already
                self._release(take)
        return step, active

    def _start(self, take: Take, cached_rows: int) -> None:
        take.started_at, take.cached_rows = time.monotonic(), cached_rows
        self._counts["cache_hits" if cached_rows else "cache_misses"] += 1
        self._counts["cached_rows"] += cached_rows
        self._counts["prompt_rows"] += cached_rows
        lead_in = take.request.lead_in
        if lead_in is None:
            return
        for first in range(0, lead_in.shape[1], MAX_PACKET_FRAMES):
            part = lead_in[:, first : first + MAX_PACKET_FRAMES]
            self.outbox.put(_to_vocoder(take, part, {"due": take.started_at, "lead_in": True}))

    def _collect(self) -> None:
        if self._in_flight is None:
            return
        (step, active), self._in_flight = self._in_flight, None
        with self._device_calls:
            rows = step.rows()
        now = time.monotonic()
        if self._collected_at is not None:
            self._step_s += _STEP_SMOOTHING * (now - self._collected_at - self._step_s)
        self._collected_at = now
        eos, ends = self._engine.config.eos_token, []
        for take, token, row in zip(active, rows[:, 0].tolist(), rows, strict=True):
            if take.ended:  # this step was launched before that was known
                continue
            if token == eos:
                ends.append((take, self._finish(take, "stop", now)))
                continue
            take.frames.append(row.tobytes())
            take.req.output_ids.append(token)
            if len(take.frames) == take.request.max_frames:
                ends.append((take, self._finish(take, "length", now)))
        last = [take for take, _ in ends if take.unsent]
        messages = [self._packet(take, now) for take in self._senders(active, last, now)]
        for message in messages[:-1]:
            message.metadata["more"] = True  # so that one codec call takes them all
        put_messages(self.outbox, messages + [result for _, result in ends])

    def _senders(self, active: list[Take], last: list[Take], now: float) -> list[Take]:
        """The takes that send a packet after this step. `last` have ended, and must."""
        # Waiting takes count too: their prompts are about to slow every stream.
        streams = min(len(self._takes), self._capacity.max_running)
        next_step_at = now + self._step_s
        senders = list(last)
        others: list[Take] = []
        for take in active:
            if not take.ended:
                due = take.pacer.is_due(take.unsent, streams, next_step_at)
                (senders if due else others).append(take)
        if senders:
            senders += [take for take in others if take.pacer.may_join(take.unsent, now)]
        return senders

    def _packet(self, take: Take, now: float) -> OutgoingMessage:
        codes = take.sampled(take.sent)[:, 1:].T
        frames = codes.shape[1]
        self._counts["frames"] += frames
        if take.request.stream and not take.sent:
            self._counts["first_chunks"] += 1
            self._counts["first_chunk_frames"] += frames
        due = max(take.pacer.dry_at, now) if take.request.stream else now + _UNHEARD_DELAY_S
        take.sent += frames
        take.pacer.sent(frames, now)
        return _to_vocoder(take, codes, {"due": due})

    def _finish(self, take: Take, reason: FinishReason, now: float) -> OutgoingMessage:
        self._remove(take)
        end = TakeEnd(reason, take.cached_rows, now - (take.started_at or now))
        payload = StagePayload(take.id, OmniRequest(None), astuple(end))
        return OutgoingMessage(take.id, "result", payload)

    def _remove(self, take: Take) -> None:
        take.ended = True
        del self._takes[take.id]
        if not take.req.finished():
            self._release(take)

    def _release(self, take: Take) -> None:
        """SGLang drops a finished request from its batches, whatever the reason says."""
        req = take.req
        req.finished_reason = FINISH_ABORT()
        if req.kv.holds_kv:
            self._free(req)
        else:
            self.waiting_queue.remove(req)

    def _free(self, req: Req) -> None:
        release_kv_cache(req, self.tree_cache, checkpoint=False)
        self.running_batch.batch_is_full = False
        if req is self.chunked_req:
            self.chunked_req = None

    # Admission, as SGLang calls it.

    def _add_request_to_queue(self, req: Req, is_retracted: bool = False) -> None:
        """Takes that continue a stream go ahead of new ones."""
        self._counts["retractions"] += req.is_retracted
        place = len(self.waiting_queue)
        if self._takes[req.rid].is_heard:
            heard = (self._takes[other.rid].is_heard for other in self.waiting_queue)
            place = next((index for index, is_heard in enumerate(heard) if not is_heard), place)
        self.waiting_queue.insert(place, req)

    def get_new_batch_prefill(self, running_batch: ScheduleBatch) -> NextBatchPlan:
        """Shows SGLang only the prompts that may join this step."""
        if self.chunked_req is None and not self.waiting_queue:
            return NextBatchPlan(batch_to_run=None, running_batch=running_batch)
        running_batch.filter_batch()
        running = len(running_batch.reqs)
        self._retract_unfinishable_prompt(running)
        waiting, group = self.waiting_queue, self._next_group(running)
        self.waiting_queue = list(group)
        # SGLang counts decode rows against the packet.
        self.chunked_prefill_size = self._prompt_rows() + running
        plan = super().get_new_batch_prefill(running_batch)
        admitted = set(group).difference(self.waiting_queue)
        self.waiting_queue = (
            [req for req in waiting if req not in admitted] if admitted else waiting
        )
        return plan

    def _prompt_rows(self) -> int:
        """The most that the next step may read. A lone seeded take stops at each cache point.

        On a GPU a step's size decides its rounding. This way a miss ends with the same steps as a
        hit, and samples the same take.
        """
        most = self._capacity.max_prompt_rows
        if len(self._takes) != 1 or self.tree_cache.disable:
            return most
        (take,) = self._takes.values()
        if not take.request.sampling.seeded:
            return most
        req, points = take.req, take.request.prompt.cache_points
        start = self.tree_cache.cached_rows(req) if self.chunked_req is None else req.prefix_len
        return min([most, *(point - start for point in points if point > start)])

    def _next_group(self, running: int) -> list[Req]:
        waiting, chunked = self.waiting_queue, self.chunked_req
        places = min(
            self.req_to_token_pool.available_size(), self._capacity.max_prefills - bool(chunked)
        )
        rows = self._capacity.max_prompt_rows - (_rows_left(chunked) if chunked else 0)
        if not waiting or places < 1 or rows < 1:
            return []
        group = self._admission.group(map(self._candidate, waiting), places, rows)
        now, takes = time.monotonic(), [self._takes[waiting[i].rid] for i in group.chosen]
        waited = now - min(take.held_since for take in takes)
        urgent = chunked is not None or takes[0].is_heard
        if not (urgent or group.full or waited >= self._admission.hold_s(running)):
            return []
        for index in group.twins:  # or they would force a step of their own at once
            self._takes[waiting[index].rid].held_since = now
        return [take.req for take in takes]

    def _candidate(self, req: Req) -> Candidate:
        cached = self.tree_cache.cached_rows(req)
        points = () if self.tree_cache.disable else self._takes[req.rid].request.prompt.cache_points
        point = next((n for n in points if n - cached >= self._admission.twin_rows), None)
        prefix = None if point is None else req.origin_input_ids[:point].tobytes()
        return Candidate(req.seqlen - cached, prefix)

    def _retract_unfinishable_prompt(self, running: int) -> None:
        """SGLang runs a started prompt's next prefill even when decoding has used up the pages."""
        req = self.chunked_req
        room = self.token_to_kv_pool_allocator.available_size() + self.tree_cache.evictable_size()
        if req is not None and room <= _rows_left(req) + running:
            self._free(req)
            req.reset_for_retract()
            self._add_request_to_queue(req)

    # Calls from the stage's other threads.

    def abort(self, request_id: str, *, defer_running_cleanup: bool = True) -> None:
        if self.scheduler_thread_id not in (None, threading.get_ident()):
            self.inbox.put(IncomingMessage(request_id, "abort"))
        elif request_id in self._takes:
            self._counts["aborts"] += 1
            self._remove(self._takes[request_id])

    def stop(self) -> None:
        super().stop()
        self.inbox.put(IncomingMessage("", "wakeup"))

    def admin(self, action: str, payload: Mapping[str, Any] | None = None) -> dict[str, Any]:
        if action == wire.STATS_ACTION:
            return {"data": self.stats()}
        if action == wire.CALLS_ACTION:
            return {"data": {"calls": self._device_calls.running()}}
        if action not in _ADMIN_ACTIONS:
            error = f"sglang-drama3 does not support {action}"
            return {"success": False, "message": error, "error": error}
        return super().admin(action, payload)

    def enqueue_admin(self, action: str, payload: Mapping[str, Any]) -> dict[str, Any]:
        reply: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self.inbox.put(IncomingMessage("", "admin", (action, payload, reply)))
        return reply.get(timeout=payload.get("_admin_timeout_s", 60))

    def resolve_pending_async(self) -> None:
        """Upstream calls this before it pauses."""
        self._collect()

    def active_request_ids(self) -> list[str]:
        return list(self._takes)

    def admin_model_info(self) -> dict[str, Any]:
        return {"success": True, "data": {"engine_paused": self._engine_paused, **self.stats()}}

    def stats(self) -> dict[str, float]:
        """Read without a lock, so the figures may be a step apart."""
        capacity, cache = self._capacity, self.tree_cache
        free_slots = self.req_to_token_pool.available_size()
        running = capacity.max_running - free_slots
        return {
            "queued_takes": max(0, len(self._takes) - running),
            "running_takes": running,
            "slots": capacity.max_running,
            "free_slots": free_slots,
            "pages": capacity.kv_rows,
            "free_pages": self.token_to_kv_pool_allocator.available_size(),
            "cached_pages": cache.evictable_size(),
            "snapshots": capacity.snapshots,
            "used_snapshots": cache.used_snapshots,
            "step_seconds": self._step_s,
            **{f"{name}_total": count for name, count in self._counts.items()},
        }


def _rows_left(req: Req) -> int:
    return req.seqlen - req.prefix_len


def _to_vocoder(take: Take, codes: Codes, metadata: dict[str, Any]) -> OutgoingMessage:
    # Only a tensor may cross to another process.
    data = torch.from_numpy(codes.copy())
    return OutgoingMessage(take.id, "stream", data, wire.VOCODER_STAGE, metadata)
