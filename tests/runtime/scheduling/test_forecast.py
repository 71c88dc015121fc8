"""The loop listens for new takes while a step runs, yet never leaves the device idle."""

import queue
from types import SimpleNamespace

import numpy as np
import pytest

from sglang_drama3.engine.plan import StepPlan
from sglang_drama3.runtime.scheduling.admission import AdmissionPolicy
from sglang_drama3.runtime.scheduling.forecast import Forecast
from tests.runtime.scheduling.exact import ExactEngine, expected
from tests.runtime.scheduling.harness import Harness
from tests.runtime.scheduling.test_scheduler import take

STEP_S = 0.01


class Timeline(Harness):
    """Time passes only while the scheduler launches, waits for a step, or waits on its inbox."""

    def __init__(self, launch_s=0.001, **policy):
        super().__init__(ExactEngine(), AdmissionPolicy(**policy))
        self.step_s, self.ends_at, self.idle_s = STEP_S, None, 0.0
        self.arrivals = []  # (time, take)
        launch, get = self.engine.launch, self.scheduler.inbox.get

        def timed_launch(plan):
            self.now += launch_s
            start = max(self.now, self.ends_at or self.now)
            self.lead_s = start - self.now  # before the end of the running step
            self.idle_s += start - (self.ends_at or start)
            step, self.ends_at = launch(plan), (end := start + self.step_s)

            def rows():
                self.now = max(self.now, end)
                return step.rows()

            return SimpleNamespace(rows=rows)

        def timed_get(timeout):
            if self.arrivals and self.arrivals[0][0] <= self.now + timeout:
                at, request = self.arrivals.pop(0)
                self.now = max(self.now, at)
                self.submit(request)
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
