"""Live before bulk, on the real scheduler and the exact engine."""

import asyncio
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from sglang_drama3.api.metrics import Metrics
from sglang_drama3.errors import OverloadedError
from sglang_drama3.runtime.scheduling.admission import AdmissionPolicy
from sglang_drama3.runtime.scheduling.lanes import LanePolicy
from tests.runtime.scheduling.exact import ExactEngine, expected
from tests.runtime.scheduling.harness import Harness
from tests.runtime.scheduling.test_scheduler import take


class Traffic(Harness):
    """Checks at the end that every take came out as it would alone."""

    def __init__(self, slots, kv_rows=8192, **options):
        super().__init__(ExactEngine(max_running=slots, kv_rows=kv_rows), **options)
        self._requests = {}

    def live(self, frames=20, **options):
        request = take(text=len(self.replies), frames=frames, **options)
        name = self.submit(request)
        self._requests[name] = request
        return self.replies[name]

    def bulk(self, frames=100, **options):
        return self.live(frames, stream=False, lane="bulk", **options)

    def started(self):
        """The take of each prefill so far, by its number."""
        return [prefill.sampling.seed for plan in self.engine.plans for prefill in plan.prefills]

    def finish(self):
        super().finish()
        for name, request in self._requests.items():
            assert self.replies[name].outcome == expected(request)


def test_a_live_take_joins_the_next_step_though_bulk_fills_every_slot_and_the_queue():
    traffic = Traffic(4, admission=AdmissionPolicy(hold_from_streams=1, hold_ms_per_stream=2))
    for _ in range(9):
        traffic.bulk()
    traffic.turn(50)
    call = traffic.live()
    traffic.turn()
    assert traffic.started() == [0, 1, 2, 3, 9]
    traffic.turn(2)
    assert call.packets
    traffic.finish()
    assert traffic.stats["yields_total,lane=bulk"] == 1 and not call.stalled


def test_the_bulk_take_with_the_least_to_read_again_yields_and_is_the_first_to_return():
    traffic = Traffic(3)
    for text_rows in (90, 10, 10, 10):
        traffic.bulk(200, text_rows=text_rows)
        traffic.turn(20)
    traffic.live()
    traffic.finish()
    assert traffic.started() == [0, 1, 2, 4, 2, 3]


def test_takes_that_yield_give_back_their_vocoder_streams():
    traffic = Traffic(4)
    books = [traffic.bulk(200) for _ in range(4)]
    traffic.turn(50)
    assert all(book.heard for book in books)
    calls = [traffic.live(60) for _ in range(4)]
    traffic.turn(4)
    assert all(call.heard for call in calls) and not any(book.heard for book in books)
    traffic.finish()


def test_a_live_take_gets_pages_from_bulk_and_is_not_the_one_retracted():
    traffic = Traffic(8, kv_rows=420)
    for _ in range(3):
        traffic.bulk(150)
    traffic.turn(80)
    call = traffic.live(100, voice=1)
    traffic.turn(6)
    assert call.packets
    traffic.finish()
    assert traffic.started().count(3) == 1


def test_a_live_take_is_not_held_for_the_sake_of_bulk():
    policy = AdmissionPolicy(hold_from_streams=2, hold_ms_per_stream=50, max_hold_ms=100)
    traffic = Traffic(8, admission=policy)
    for voice in range(2):
        traffic.bulk(voice=voice)
    traffic.turn(3)
    traffic.bulk()
    traffic.turn(3)
    assert traffic.started() == [0, 1]
    traffic.live()
    traffic.turn()
    assert traffic.started() == [0, 1, 3, 2]
    traffic.finish()


@pytest.mark.parametrize("lane", ["live", "bulk"])
def test_either_lane_waits_as_long_for_the_sake_of_live_takes(lane):
    policy = AdmissionPolicy(hold_from_streams=2, hold_ms_per_stream=4.5)
    traffic = Traffic(8, admission=policy, step_s=0.002)
    for voice in range(2):
        traffic.live(100, voice=voice)
    traffic.turn(3)
    getattr(traffic, lane)()
    traffic.turn(5)
    assert traffic.started() == [0, 1]
    traffic.turn()
    assert traffic.started() == [0, 1, 2]
    traffic.finish()


def test_a_stream_yields_only_once_it_is_far_ahead_and_never_runs_dry():
    traffic = Traffic(1, step_s=0.01)
    story = traffic.live(400)
    traffic.turn(20)
    call = traffic.live(400)
    traffic.turn(60)
    assert not call.packets
    traffic.turn(80)
    assert call.packets and story.end is None
    traffic.finish()
    assert traffic.stats["yields_total,lane=live"] >= 2
    assert not story.stalled and not call.stalled


@pytest.mark.parametrize(("step_s", "stream"), [(0.03, True), (0.002, False)])
def test_no_live_take_yields_if_the_device_could_not_carry_both_or_it_is_not_streamed(
    step_s, stream
):
    traffic = Traffic(1, step_s=step_s)
    traffic.live(400, stream=stream)
    traffic.turn(350)
    traffic.live()
    traffic.finish()
    assert traffic.started() == [0, 1]


def test_streams_are_served_by_when_they_run_dry():
    traffic = Traffic(1)
    traffic.bulk(5)
    replies = [traffic.live(40, ahead_s=ahead_s) for ahead_s in (9, 0, 0.9, 5, 0.5)]
    traffic.finish()
    assert traffic.started() == [5, 3, 2, 4, 1, 0]
    assert [reply.packets[0].shape[1] for reply in replies[:2]] == [32, 1]


@pytest.mark.parametrize(("slots", "share"), [(1, 1), (16, 2)])
def test_bulk_gets_its_share_of_a_server_that_live_takes_crowd(slots, share):
    traffic = Traffic(slots, lanes=LanePolicy(bulk_wait_s=0.05))
    calls = [traffic.live(10) for _ in range(12 * slots)]
    books = [traffic.bulk(60) for _ in range(4)]
    traffic.turn(105)
    assert sum(book.end is not None for book in books) == share and calls[-1].end is None
    traffic.finish()
    assert traffic.stats["yields_total,lane=bulk"] == 0


def test_bulk_is_not_starved_by_streams_that_have_audio_in_hand():
    traffic = Traffic(1, lanes=LanePolicy(bulk_wait_s=0.05))
    stories = [traffic.live(10, ahead_s=20) for _ in range(12)]
    book = traffic.bulk(10)
    traffic.turn(60)
    assert book.end and not stories[-1].end
    traffic.finish()


def test_a_queue_full_of_bulk_refuses_bulk_but_not_live_takes():
    harness = Harness(ExactEngine(max_running=1), max_queued=1)
    lanes = ["bulk"] * 3 + ["live"] * 3
    replies = harness.run(*(take(text=n, lane=lane) for n, lane in enumerate(lanes)))
    assert [isinstance(reply.error, OverloadedError) for reply in replies] == [0, 0, 1] * 2


def test_bulk_does_not_yield_its_share():
    traffic = Traffic(8)
    for _ in range(8):
        traffic.bulk()
    traffic.turn(5)
    for _ in range(12):
        traffic.live()
    traffic.finish()
    assert traffic.stats["yields_total,lane=bulk"] == 7


def test_a_take_that_has_yielded_can_be_aborted():
    harness = Harness(ExactEngine(max_running=1))
    book = harness.submit(take(frames=200, stream=False, lane="bulk"))
    harness.turn(40)
    call = harness.submit(take(text=1))
    harness.turn()
    harness.abort(book)
    harness.finish()
    assert harness.replies[book].end is None
    assert harness.replies[call].outcome == expected(take(text=1))


def test_metrics_show_the_waiting_time_by_lane():
    traffic = Traffic(1, step_s=0.01)
    traffic.bulk(5)
    traffic.live(30)
    traffic.finish()

    async def stats():
        return traffic.stats

    text = asyncio.run(Metrics(SimpleNamespace(stats=stats)).render()).decode()
    families = {family.name: family for family in text_string_to_metric_families(text)}
    waits = families["drama3_queue_wait_seconds"]
    values = {
        (s.name.rpartition("_")[2], *sorted(s.labels.values())): s.value for s in waits.samples
    }
    assert waits.type == "histogram" and families["drama3_yields"].type == "counter"
    assert values["sum", "live"] == 0 and values["sum", "bulk"] == pytest.approx(0.3)
    assert (values["bucket", "0.25", "bulk"], values["bucket", "0.5", "bulk"]) == (0, 1)
    assert values["count", "bulk"] == values["bucket", "+Inf", "live"] == 1
