"""The loop listens for new takes while a step runs, yet never leaves the device idle."""

import queue
import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from sglang_omni.scheduling.message import IncomingMessage

from sglang_drama3.engine.plan import StepPlan
from sglang_drama3.runtime.scheduling.admission import AdmissionPolicy
from sglang_drama3.runtime.scheduling.forecast import Forecast
from sglang_drama3.runtime.scheduling.lanes import LanePolicy
from tests.runtime.scheduling.exact import ExactEngine, expected
from tests.runtime.scheduling.harness import Harness
from tests.runtime.scheduling.test_scheduler import take

STEP_S = 0.01


class Timeline(Harness):
    """Time passes only while the scheduler launches, waits for a step, or waits on its inbox."""

    def __init__(self, launch_s=0.001, prompts_s=0, engine=None, lanes=None, **policy):
        """A launch with prompts takes `prompts_s` longer."""
        super().__init__(engine or ExactEngine(), AdmissionPolicy(**policy), lanes=lanes)
        self.step_s, self.ends_at, self.idle_s = STEP_S, None, 0.0
        self.arrivals = []  # (time, take or message)
        launch, get = self.engine.launch, self.scheduler.inbox.get

        def timed_launch(plan):
            self.now += launch_s + prompts_s * bool(plan.prefills)
            start = max(self.now, self.ends_at or self.now)
            self.lead_s = start - self.now  # before the end of the running step
            self.idle_s += start - (self.ends_at or start)
            step, self.ends_at = launch(plan), (end := start + self.step_s)

            def rows():
                self.now = max(self.now, end)
                return step.rows()

            return SimpleNamespace(rows=rows)

        def timed_get(timeout):
            timeout = 1 if timeout is None else timeout
            if self.arrivals and self.arrivals[0][0] <= self.now + timeout:
                at, request = self.arrivals.pop(0)
                self.now = max(self.now, at)
                is_message = isinstance(request, IncomingMessage)
                (self.scheduler.inbox.put if is_message else self.submit)(request)
            try:
                return get(block=False)
            except queue.Empty:
                self.now += timeout
                raise

        self.engine.launch, self.scheduler.inbox.get = timed_launch, timed_get
        self.submit(take(frames=100))

    def serve(self, turns):
        for _ in range(turns):
            self.scheduler.turn(wait=True)


@pytest.mark.parametrize(("share", "after", "steps"), [(0.7, 0.5, 1), (0.7, 0.65, 2), (0, 0.1, 2)])
def test_a_take_that_comes_early_in_a_step_joins_the_next(share, after, steps):
    timeline = Timeline(launch_share=share)
    timeline.serve(10)
    timeline.arrivals.append((timeline.now + after * STEP_S, take(text=1)))
    timeline.serve(steps)
    assert timeline.engine.plans[-1].prefills and timeline.idle_s == 0
    timeline.finish()
    assert timeline.replies["1"].outcome == expected(take(text=1))


@pytest.mark.parametrize("launch_s", [0, 0.005, 0.009])
def test_a_slow_host_listens_less_and_the_device_stays_busy(launch_s):
    timeline = Timeline(launch_s)
    timeline.serve(50)
    assert timeline.idle_s == 0


@pytest.mark.parametrize(("step_ms", "lead_ms"), [(2, 1.5), (5, 3), (8, 3), (20, 6)])
def test_the_next_step_is_launched_in_time_to_run_beside_the_tail(step_ms, lead_ms):
    timeline = Timeline(launch_s=0.0005)
    timeline.step_s = step_ms / 1000
    timeline.serve(20)
    assert timeline.lead_s == pytest.approx(lead_ms / 1000)


def test_steps_that_become_faster_soon_run_back_to_back_again():
    timeline = Timeline()
    timeline.serve(10)
    timeline.step_s = STEP_S / 4
    timeline.serve(10)
    idle_s = timeline.idle_s
    timeline.serve(30)
    assert timeline.idle_s == idle_s < STEP_S


def test_a_step_is_judged_only_by_steps_of_its_size():
    forecast = Forecast(0.5)
    plans = {rows: StepPlan(np.ones(rows, np.int32)) for rows in (1, 60, 64)}
    forecast.step_took(plans[64], 0.02)
    assert [forecast.listen_s(plan) for plan in plans.values()] == [0, 0.01, 0.01]


def short_steps(**options):
    """Steps of 4 ms, on a host that was last seen to need 5 for prompts, many steps ago."""
    timeline = Timeline(0.0005, 0.0045, **options)
    timeline.step_s = 0.004
    timeline.serve(5)
    timeline.submit(take(voice=1, frames=2))
    timeline.serve(30)
    timeline.idle_s = timeline.engine.most_uncollected = 0
    return timeline


@pytest.mark.parametrize("after_ms", [0.6, 1.5, 2.9])
def test_a_prompt_that_takes_longer_to_launch_than_a_step_is_launched_early(after_ms):
    timeline = short_steps()
    timeline.arrivals.append((timeline.now + after_ms / 1000, take(text=1)))
    timeline.serve(1)
    assert timeline.engine.plans[-1].prefills and timeline.engine.most_uncollected == 3
    timeline.serve(10)
    assert timeline.idle_s == 0 and timeline.engine.uncollected == 1
    timeline.finish()
    assert timeline.replies["2"].outcome == expected(take(text=1))


@pytest.mark.parametrize("hold_ms", [9, 10, 11, 12])
def test_a_held_prompt_is_launched_early_but_starts_no_sooner_than_its_hold_ends(hold_ms):
    timeline = short_steps(hold_from_streams=1, hold_ms_per_stream=hold_ms)
    arrived_at = timeline.now
    timeline.submit(take(text=1))
    while not timeline.engine.plans[-1].prefills:
        timeline.serve(1)
    assert timeline.idle_s == 0
    assert hold_ms <= 1000 * (timeline.ends_at - timeline.step_s - arrived_at) <= hold_ms + 8


def test_a_fast_host_launches_nothing_early():
    timeline = Timeline()
    timeline.serve(10)
    timeline.arrivals += [(timeline.now + n * 1.3 * STEP_S, take(text=n)) for n in range(7)]
    timeline.serve(30)
    assert timeline.engine.most_uncollected == 2 and timeline.idle_s == 0


@pytest.mark.parametrize("mode", ["in_place", "retract"])
def test_a_pause_while_two_steps_are_in_flight_loses_no_frame(mode):
    timeline = short_steps()
    pause = IncomingMessage("", "admin", ("pause_generation", {"mode": mode}, queue.SimpleQueue()))
    timeline.arrivals += [(timeline.now + 0.001, pause), (timeline.now + 0.001, take(text=1))]
    timeline.serve(1)
    assert len(timeline.engine.plans) == 36 and timeline.engine.uncollected == 0
    timeline.scheduler.admin("continue_generation", {"torch_empty_cache": False})
    timeline.finish()
    assert timeline.replies["0"].outcome == expected(take(frames=100))


@pytest.mark.parametrize("seed", range(12))
def test_random_traffic_with_early_launches_matches_the_oracle(seed):
    rng = random.Random(seed)
    engine = ExactEngine(
        max_running=rng.choice([2, 4, 16]),
        kv_rows=rng.choice([300, 500, 4000]),
        max_prompt_rows=rng.choice([64, 400]),
    )
    lanes = LanePolicy(ahead_s=1, bulk_wait_s=0.2)
    timeline = short_steps(engine=engine, lanes=lanes, hold_from_streams=rng.choice([1, 12]))
    takes, aborted, at = [take(frames=100), take(voice=1, frames=2)], set(), timeline.now
    for text in range(60):
        at += rng.choice([0.001, 0.01, 0.1]) * rng.random()
        voice = rng.randrange(5)
        request = take(voice, text, rng.randint(1, 120), 10 + 20 * voice, 12, rng.random() < 0.6)
        takes.append(replace(request, lane=rng.choice(["live", "bulk"]), stream=rng.random() < 0.7))
        timeline.arrivals.append((at, takes[-1]))
        if rng.random() < 0.2:
            aborted.add(name := str(rng.randrange(len(takes))))
            timeline.arrivals.append((at + 0.0005, IncomingMessage(name, "abort")))
    while timeline.arrivals or timeline.scheduler.active_request_ids():
        timeline.serve(1)
    timeline.finish()
    assert engine.most_uncollected == 3
    for (name, reply), request in zip(timeline.replies.items(), takes, strict=True):
        frames, reason = expected(request)
        assert reply.frames == frames[: len(reply.frames)]
        assert name in aborted or reply.outcome == (frames, reason)
