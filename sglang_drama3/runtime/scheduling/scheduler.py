"""The engine stage: SGLang chooses each batch and its pages, and our engine runs it.

One turn is receive, schedule, launch, then collect the step before. The device thus always has
the next step queued while Python works. Receiving lasts as long as that allows.
"""

import gc
import queue
import threading
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from sglang.srt.managers.schedule_batch import FINISH_ABORT, NextBatchPlan, Req, ScheduleBatch
from sglang.srt.mem_cache.common import release_kv_cache
from sglang_omni.proto import StagePayload
from sglang_omni.scheduling.message import IncomingMessage, put_messages
from sglang_omni.scheduling.omni_scheduler import OmniScheduler

from sglang_drama3.engine.plan import StepPlan
from sglang_drama3.errors import OverloadedError, RequestError
from sglang_drama3.runtime.kvcache.radix import RowHasher
from sglang_drama3.runtime.scheduling.admission import AdmissionPolicy
from sglang_drama3.runtime.scheduling.counts import Counts
from sglang_drama3.runtime.scheduling.forecast import Forecast
from sglang_drama3.runtime.scheduling.intake import Intake, rows_left
from sglang_drama3.runtime.scheduling.lanes import LanePolicy, Lanes
from sglang_drama3.runtime.scheduling.outlet import Outlet
from sglang_drama3.runtime.scheduling.pacing import Pacer, PacketPolicy
from sglang_drama3.runtime.scheduling.planner import Planner
from sglang_drama3.runtime.scheduling.setup import scheduler_arguments
from sglang_drama3.runtime.scheduling.take import Take, checked
from sglang_drama3.runtime.transport import wire
from sglang_drama3.runtime.transport.outbox import Outbox
from sglang_drama3.runtime.transport.watchdog import Calls
from sglang_drama3.takes import TakeRequest

if TYPE_CHECKING:
    from sglang_drama3.engine.core import Engine
    from sglang_drama3.engine.pending import PendingStep

MAX_QUEUED = 1024
_STEP_SMOOTHING = 0.2
_ADMIN_ACTIONS = ("model_info", "pause_generation", "continue_generation")


class _Launched(NamedTuple):
    plan: StepPlan
    step: "PendingStep"
    active: list[Take]  # whom it samples for


class EngineScheduler(OmniScheduler):
    """All state belongs to the scheduler's thread. Other threads go through `inbox`."""

    chunked_req: Req | None  # the prompt that is being read over several steps
    waiting_queue: list[Req]  # empty, but for the group that SGLang is being shown

    def __init__(
        self,
        engine: "Engine",
        frame_s: float,
        packets: PacketPolicy,
        admission: AdmissionPolicy,
        max_queued: int = MAX_QUEUED,
        lanes: LanePolicy | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._engine, self._capacity, self._frame_s = engine, engine.capacity, frame_s
        self._packets, self._clock = packets, clock
        self._lanes = Lanes(lanes or LanePolicy(), engine.capacity.max_running, frame_s)
        self._max_takes = engine.capacity.max_running + max_queued
        self._hasher = RowHasher(1 + engine.config.codebooks)
        self._takes: dict[str, Take] = {}
        self._in_flight: _Launched | None = None
        self._collected_at: float | None = None  # None after a pause in the work
        self._step_s = 0.0
        self._forecast = Forecast(admission.launch_share, admission.launch_lead_ms / 1000)
        self._retracted: list[Take] = []  # since the last collection
        self._outlet, self._counts = Outlet(), Counts()
        self._device_calls = Calls("engine call")
        arguments = scheduler_arguments(engine.capacity, engine.config.vocab_size)
        super().__init__(**arguments, enable_overlap=True)
        self.outbox = Outbox()
        self._planner = Planner(self.tree_cache, self._takes)
        self._intake = Intake(admission, self._lanes, self.tree_cache, engine.capacity)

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
        plan_at = self._plan_at() if wait else self._clock()
        self._receive(wait and idle, plan_at)
        batch = None
        if not self._engine_paused:
            batch = self.last_batch = self.get_next_batch_to_run()
        launched = self._launch(batch) if batch else None
        if launched and self._in_flight:
            self._forecast.launch_took(self._clock() - plan_at)
        self._collect()
        self._in_flight = launched
        while self._retracted:  # only now is their last row in
            take = self._retracted.pop()
            if take.queued_at is not None and not take.ended:
                put_messages(self.outbox, self._outlet.release(take, self._clock()))
        if launched is None:
            self._collected_at = None
            if not self._takes:
                self.self_check_during_idle()

    def _plan_at(self) -> float:
        now = self._clock()
        if self._in_flight is None or self._collected_at is None:
            return now
        return max(now, self._collected_at + self._forecast.listen_s(self._in_flight.plan))

    def _receive(self, block: bool, until: float) -> None:
        """Takes all that comes until then. With `block`, it waits for one message at least."""
        while True:
            try:
                message = self.inbox.get(timeout=None if block else max(0, until - self._clock()))
            except queue.Empty:
                return
            block = False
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
            if not self._has_room(request):
                self._counts.events["refusals"] += 1
                raise OverloadedError
        except (RequestError, OverloadedError, KeyError) as error:
            self.emit_request_error(payload.request_id, wire.pack_error(error))
            return
        keys = self._hasher.keys(request.prompt.rows, request.prompt.cache_points)
        pacer = Pacer(self._packets, self._frame_s, request.stream)
        take = Take(payload.request_id, request, keys, pacer, self._clock())
        self._takes[take.id] = take
        self._lanes.add(take)

    def _has_room(self, request: TakeRequest) -> bool:
        """Speech that has begun is never refused, and live speech never for the sake of bulk."""
        if len(self._takes) < self._max_takes or request.lead_in is not None or request.ahead_s:
            return True
        live = sum(take.live for take in self._takes.values())
        return request.lane == "live" and live < self._max_takes

    def _launch(self, batch: ScheduleBatch) -> _Launched:
        plan, active = self._planner.plan(batch)
        with self._device_calls:
            step = self._engine.launch(plan)
        events = self._counts.events
        events["steps"] += 1
        events["mixed_steps"] += bool(plan.prefills)
        for req, prefill in zip(batch.reqs, plan.prefills, strict=False):
            events["prompt_rows"] += prefill.end - prefill.start
            self._start(self._takes[req.rid], cached_rows=prefill.start)
        for take in active:
            take.samples_left -= 1
            if not take.samples_left:  # the next step can have its slot already
                self._release(take)
        return _Launched(plan, step, active)

    def _start(self, take: Take, cached_rows: int) -> None:
        if take.queued_at is None:  # a later prefill of a long prompt
            return
        now, events = self._clock(), self._counts.events
        self._counts.waited(take.request.lane, now - take.queued_at)
        take.queued_at = None
        if take.started_at is None:
            take.started_at, take.cached_rows = now, cached_rows
            events["cache_hits" if cached_rows else "cache_misses"] += 1
            events["cached_rows"] += cached_rows
            events["prompt_rows"] += cached_rows
        if lead_in := self._outlet.lead_in(take, now):
            put_messages(self.outbox, lead_in)

    def _collect(self) -> None:
        if self._in_flight is None:
            return
        (plan, step, active), self._in_flight = self._in_flight, None
        with self._device_calls:
            rows = step.rows()
        now = self._clock()
        if self._collected_at is not None:
            self._step_s += _STEP_SMOOTHING * (now - self._collected_at - self._step_s)
            self._forecast.step_took(plan, now - self._collected_at)
        self._collected_at = now
        eos, sampled, ends = self._engine.config.eos_token, [], []
        data, width = rows.tobytes(), rows.shape[1] * rows.itemsize
        starts = range(0, len(data), width)
        for take, token, at in zip(active, rows[:, 0].tolist(), starts, strict=True):
            if take.ended:  # this step was launched before that was known
                continue
            sampled.append(take)
            if token != eos:
                take.frames.append(data[at : at + width])
                take.req.output_ids.append(token)
            if token == eos or len(take.frames) == take.request.max_frames:
                self._remove(take)
                ends.append(self._outlet.end(take, "stop" if token == eos else "length", now))
        # Waiting takes count too: their prompts are about to slow every stream.
        streams = min(len(self._takes), self._capacity.max_running)
        if messages := self._outlet.packets(sampled, streams, now, self._step_s) + ends:
            put_messages(self.outbox, messages)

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
            self._lanes.remove(take)

    def _free(self, req: Req) -> None:
        release_kv_cache(req, self.tree_cache, checkpoint=False)
        self.running_batch.batch_is_full = False
        if req is self.chunked_req:
            self.chunked_req = None

    # Admission, as SGLang calls it.

    def _add_request_to_queue(self, req: Req, is_retracted: bool = False) -> None:
        """SGLang has retracted this request."""
        self._counts.events["retractions"] += 1
        self._requeue(self._takes[req.rid])

    def _requeue(self, take: Take) -> None:
        take.queued_at = self._clock()
        self._lanes.add(take)
        self._retracted.append(take)

    def get_new_batch_prefill(self, running_batch: ScheduleBatch) -> NextBatchPlan:
        """Shows SGLang only the prompts that may join this step."""
        plan = NextBatchPlan(batch_to_run=None, running_batch=running_batch)
        if self.chunked_req is not None or self._lanes:
            plan = self._admit(running_batch)
        if plan.batch_to_run is None and self._spare_pages(len(running_batch.reqs)) < 0:
            # Or SGLang would retract the youngest take, which is likely to be a live one.
            self._yield(self._lanes.spare_bulk(self._running(running_batch))[:1], running_batch)
        return plan

    def _admit(self, running_batch: ScheduleBatch) -> NextBatchPlan:
        running = self._running(running_batch)
        self._retract_unfinishable_prompt(len(running))
        group, victims = self._intake.next_group(
            running, self.chunked_req, self._clock(), self._step_s
        )
        if not group and self.chunked_req is None:
            return NextBatchPlan(batch_to_run=None, running_batch=running_batch)
        self._yield(victims, running_batch)
        live = bool(group) and group[0].live
        if live:  # it may fit where the last prompt did not
            running_batch.batch_is_full = False
        self.waiting_queue = [take.req for take in group]
        # SGLang counts decode rows against the prompt rows.
        prompt_rows = self._intake.prompt_rows(self._takes.values(), self.chunked_req)
        self.chunked_prefill_size = prompt_rows + len(running_batch.reqs)
        plan = super().get_new_batch_prefill(running_batch)
        left, self.waiting_queue = self.waiting_queue, []
        for take in group:
            if take.req not in left:
                self._lanes.remove(take)
        if plan.batch_to_run is None and live:  # it lacks pages
            self._yield(self._lanes.spare_bulk(self._running(running_batch))[:1], running_batch)
        return plan

    def _running(self, running_batch: ScheduleBatch) -> list[Take]:
        running_batch.filter_batch()
        return [self._takes[req.rid] for req in running_batch.reqs]

    def _yield(self, takes: list[Take], running_batch: ScheduleBatch) -> None:
        """They keep their frames, and read them again when they resume."""
        if not takes:
            return
        running_batch.filter_batch(reqs_to_exclude=[take.req for take in takes])
        running_batch.batch_is_full = False
        for take in takes:
            self._counts.yields[take.request.lane] += 1
            self._free(take.req)
            take.req.reset_for_retract()
            self._requeue(take)

    def _spare_pages(self, needed: int) -> int:
        free = self.token_to_kv_pool_allocator.available_size()
        return int(free + self.tree_cache.evictable_size() - needed)

    def _retract_unfinishable_prompt(self, running: int) -> None:
        """SGLang runs a started prompt's next prefill even when decoding has used up the pages."""
        req = self.chunked_req
        if req is not None and self._spare_pages(rows_left(req) + running) <= 0:
            self._free(req)
            req.reset_for_retract()
            self._add_request_to_queue(req)

    # Calls from the stage's other threads.

    def abort(self, request_id: str, *, defer_running_cleanup: bool = True) -> None:
        if self.scheduler_thread_id not in (None, threading.get_ident()):
            self.inbox.put(IncomingMessage(request_id, "abort"))
        elif request_id in self._takes:
            self._counts.events["aborts"] += 1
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
            **{f"waiting_takes,lane={lane}": n for lane, n in self._lanes.waiting().items()},
            **{f"{name}_total": count for name, count in self._outlet.counts.items()},
            **self._counts.stats(),
        }
