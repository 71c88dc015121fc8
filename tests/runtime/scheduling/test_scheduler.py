"""The real `OmniScheduler`, radix cache and planner, against an exact engine."""

import random
import threading
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from drama3_kernels.operands import DEFERRED
from sglang_drama3.errors import OverloadedError, RequestError
from sglang_drama3.runtime.scheduling.admission import AdmissionPolicy
from sglang_drama3.runtime.scheduling.lanes import LanePolicy
from sglang_drama3.takes import Prompt, Sampling, TakeRequest
from tests.runtime.scheduling.exact import ExactEngine, expected
from tests.runtime.scheduling.harness import Harness
from tests.servers import wait_until


def rows(seed, count):
    return np.random.default_rng(seed).integers(0, 64, (count, 11)).astype(np.int32)


def take(voice=0, text=0, frames=20, voice_rows=70, text_rows=10, ends=False, **options):
    """A system prompt, a voice and a text. The cache point is one row before the text."""
    parts = [rows(0, 5), rows((1, voice), voice_rows), rows((2, text), text_rows)]
    prompt = Prompt(np.concatenate(parts), (4 + voice_rows,))
    return TakeRequest(prompt, Sampling(seed=text, repetition_aware=ends), frames, **options)


def check(harness, *takes):
    replies = harness.run(*takes)
    assert [reply.outcome for reply in replies] == [expected(take) for take in takes]
    return replies


def test_batched_equals_alone():
    harness = Harness(ExactEngine())
    check(harness, *(take(voice=n, text=n, frames=5 + 3 * n) for n in range(20)))
    assert max(len(plan.decode_slots) for plan in harness.engine.plans) == 8
    assert any(plan.prefills and len(plan.decode_slots) for plan in harness.engine.plans)


def test_decode_rows_that_rewrite_their_state_go_first_and_then_the_longest():
    harness = Harness(ExactEngine())
    check(harness, *(take(voice=n, text=n, frames=40, text_rows=5 + 3 * n) for n in range(8)))
    steps = [plan.decode_positions.tolist() for plan in harness.engine.plans]
    for positions in steps:
        rewriting = sorted((at for at in positions if at % DEFERRED == 0), reverse=True)
        assert positions == rewriting + sorted(
            (at for at in positions if at % DEFERRED), reverse=True
        )
    assert any(positions != sorted(positions, reverse=True) for positions in steps)


def test_the_next_step_is_launched_before_the_last_is_collected():
    harness = Harness(ExactEngine())
    check(harness, take(frames=9))
    assert harness.engine.most_uncollected == 2
    assert len(harness.engine.plans) == 9  # a cap wastes no step


def test_end_of_speech_yields_no_frame_and_frees_the_slot():
    replies = check(
        Harness(ExactEngine()), *(take(text=n, frames=60, ends=True) for n in range(99))
    )
    assert {reply.end.finish_reason for reply in replies} == {"stop", "length"}
    assert any(not reply.frames for reply in replies)


def test_a_cache_hit_equals_a_cold_run():
    harness = Harness(ExactEngine())
    cold, hit, other = (check(harness, t)[0] for t in (take(), take(text=1), take(voice=1)))
    assert [reply.end.cached_rows for reply in (cold, hit, other)] == [0, 74, 0]
    assert harness.stats["cache_hits_total"] == 1 and harness.stats["prompt_rows_total"] == 3 * 85


def spans(harness):
    """The prefills of each step since the last call."""
    plans, harness.engine.plans = harness.engine.plans, []
    return [
        [(prefill.start, prefill.end) for prefill in plan.prefills]
        for plan in plans
        if plan.prefills
    ]


def test_a_lone_seeded_take_ends_with_the_same_steps_on_a_miss_and_a_hit():
    harness, plain = Harness(ExactEngine(max_prompt_rows=64)), take(text_rows=100)
    seeded = replace(
        plain,
        prompt=replace(plain.prompt, cache_points=(74, 90)),
        sampling=replace(plain.sampling, seeded=True),
    )
    check(harness, seeded)
    miss = spans(harness)
    assert miss == [[(0, 64)], [(64, 74)], [(74, 90)], [(90, 154)], [(154, 175)]]
    (hit,) = check(harness, seeded)
    assert hit.end.cached_rows == 90 and spans(harness) == miss[3:]


def test_other_takes_spend_no_step_on_a_cache_point():
    def seeded(plain):
        return replace(plain, sampling=replace(plain.sampling, seeded=True))

    harness, uncached = Harness(ExactEngine()), Harness(ExactEngine(snapshots=0))
    check(harness, take())
    assert spans(harness) == [[(0, 85)]]
    check(harness, seeded(take(voice=1)), seeded(take(voice=2)))
    assert spans(harness) == [[(0, 85), (0, 85)]]
    check(uncached, seeded(take()))
    assert spans(uncached) == [[(0, 85)]]


@pytest.mark.parametrize("row", [5, 40, 74])  # 74 is past the cache point, but the tower sees it
def test_prompts_that_differ_in_any_column_never_mix(row):
    harness, original = Harness(ExactEngine(snapshots=16)), take()
    check(harness, original)
    for column in range(11):
        changed = original.prompt.rows.copy()
        changed[row, column] ^= 1
        (reply,) = check(harness, replace(original, prompt=replace(original.prompt, rows=changed)))
        assert reply.end.cached_rows == 0


def test_the_deepest_of_two_cache_points_is_used():
    harness, first = Harness(ExactEngine()), take(text_rows=30)
    first = replace(first, prompt=replace(first.prompt, cache_points=(74, 90)))
    replies = [check(harness, t)[0] for t in (first, first, take(text=1))]
    assert [reply.end.cached_rows for reply in replies] == [0, 90, 74]


def test_the_least_recently_used_snapshot_goes():
    harness = Harness(ExactEngine(snapshots=2))
    hits = [bool(check(harness, take(voice=v))[0].end.cached_rows) for v in (0, 1, 0, 2, 0, 1)]
    assert hits == [False, False, True, False, True, False]
    assert harness.stats["cached_pages"] == 2 * 74


def test_without_snapshots_nothing_is_cached():
    harness = Harness(ExactEngine(snapshots=0))
    assert [check(harness, take())[0].end.cached_rows for _ in range(2)] == [0, 0]


def test_takes_of_one_cold_voice_prefill_it_once():
    replies = check(Harness(ExactEngine()), *(take(text=n) for n in range(6)))
    assert [reply.end.cached_rows for reply in replies] == [0] + [74] * 5


def test_no_step_waits_for_a_tail_while_slots_are_spare_and_prefixes_only_start_alike():
    harness = Harness(ExactEngine(snapshots=32))
    for n in range(12):  # each comes as the one before reaches its cap
        plain = take(voice=n // 2, text=n, frames=4, text_rows=30)
        plain.prompt.rows[75:80] = 1
        harness.submit(replace(plain, prompt=replace(plain.prompt, cache_points=(74, 90))))
        harness.turn(4)
    harness.finish()
    assert [reply.end.cached_rows for reply in harness.replies.values()] == [0, 74] * 6
    assert not any(b.rewrites_slots_of(a) for a, b in pairwise(harness.engine.plans))


def test_duplicate_pages_are_remapped():
    harness = Harness(ExactEngine(), AdmissionPolicy(max_hold_ms=0, twin_rows=1000))
    check(harness, *(take(text=n) for n in range(3)))
    assert [len(pages) for plan in harness.engine.plans for _, pages in plan.remaps] == [74, 74]


@pytest.mark.parametrize("budget", [1, 7, 37, 74, 84])
def test_chunked_prefill_changes_nothing(budget):
    harness = Harness(ExactEngine(max_prompt_rows=budget))
    check(harness, take(), take(text=1), take(voice=1))
    assert any(not prefill.is_last for plan in harness.engine.plans for prefill in plan.prefills)


def test_retraction_changes_nothing():
    harness = Harness(ExactEngine(kv_rows=600))
    check(harness, *(take(voice=n % 3, text=n, frames=200) for n in range(6)))
    assert harness.stats["retractions_total"] > 0


def test_a_long_prompt_gives_way_when_decoding_uses_up_its_pages():
    harness = Harness(ExactEngine(kv_rows=500, max_prompt_rows=2))
    first, second = take(frames=300, voice_rows=2), take(voice=1, frames=2, voice_rows=360)
    check(harness, first, second)
    starts = [prefill.start for plan in harness.engine.plans for prefill in plan.prefills]
    assert starts.count(0) > 2


@pytest.mark.parametrize("turns", range(7))
def test_an_abort_at_any_moment_harms_no_other_take(turns):
    harness, other = Harness(ExactEngine(max_prompt_rows=40)), take(text=1)
    aborted, kept = harness.submit(take(frames=400)), harness.submit(other)
    harness.turn(turns)
    harness.abort(aborted)
    harness.finish()
    assert harness.replies[aborted].end is None and harness.stats["aborts_total"] == 1
    assert harness.replies[kept].outcome == expected(other)


@pytest.mark.parametrize("seed", range(12))
def test_random_traffic_matches_the_oracle(seed):
    rng = random.Random(seed)
    engine = ExactEngine(
        max_running=rng.choice([1, 3, 16]),
        kv_rows=rng.choice([260, 500, 4000]),
        snapshots=rng.choice([1, 2, 6]),
        max_prompt_rows=rng.choice([9, 64, 400]),
        max_prefills=rng.choice([1, 2, 8]),
    )
    admission = AdmissionPolicy(max_hold_ms=0, twin_rows=rng.choice([8, 1000]))
    harness = Harness(engine, admission, lanes=LanePolicy(ahead_s=1, bulk_wait_s=0.2))
    takes, aborted = {}, set()
    for text in range(60):
        voice = rng.randrange(5)
        request = take(
            voice, text % 7, rng.randint(1, 120), 10 + 20 * voice, 12, rng.random() < 0.6
        )
        points = (*request.prompt.cache_points, len(request.prompt.rows) - rng.choice([1, 4]))
        request = replace(request, prompt=replace(request.prompt, cache_points=points))
        request = replace(request, lane=rng.choice(["live", "bulk"]), stream=rng.random() < 0.7)
        takes[harness.submit(request)] = request
        harness.turn(rng.choice([0, 0, 1, 5, 20]))
        if rng.random() < 0.2:
            aborted.add(name := rng.choice(list(takes)[-6:]))
            harness.abort(name)
    harness.finish()
    for name, request in takes.items():
        reply, (frames, reason) = harness.replies[name], expected(request)
        assert reply.frames == frames[: len(reply.frames)]
        assert name in aborted or reply.outcome == (frames, reason)


def test_packets_start_small_and_grow_unless_nobody_listens():
    heard, whole = check(Harness(ExactEngine()), take(frames=100), take(frames=100, stream=False))
    assert heard.packets[0].shape[1] == 1 and max(packet.shape[1] for packet in heard.packets) <= 32
    assert [packet.shape[1] for packet in whole.packets] == [32, 32, 32, 4]


def test_a_packet_that_is_half_ready_joins_the_codec_call_of_another():
    harness = Harness(ExactEngine())
    names = [harness.submit(take(voice=0, frames=40, stream=False))]
    harness.turn(10)
    names += [harness.submit(take(voice=v, frames=n, stream=False)) for v, n in ((1, 10), (2, 12))]
    harness.finish()
    sizes = [[packet.shape[1] for packet in harness.replies[name].packets] for name in names]
    assert sizes == [[20, 20], [10], [12]]


def test_the_first_packet_counts_the_takes_that_still_wait():
    harness = Harness(ExactEngine(max_running=64, kv_rows=10**4), step_s=0.1)
    first, *_ = check(harness, *(take(voice=n, frames=6, voice_rows=9) for n in range(99)))
    assert first.packets[0].shape[1] == 4


def test_prompts_wait_under_load_until_they_fill_a_step():
    policy = AdmissionPolicy(hold_from_streams=1, hold_ms_per_stream=1e9, max_hold_ms=1e9)
    harness = Harness(ExactEngine(max_prompt_rows=280), policy)
    for voice in range(4):
        harness.submit(take(voice, frames=50))
        harness.turn(3)
    harness.finish()
    assert [len(plan.prefills) for plan in harness.engine.plans if plan.prefills] == [1, 3]


def test_a_full_queue_refuses_new_takes_but_serves_running_streams_first():
    harness, lead_in = Harness(ExactEngine(max_running=1), max_queued=1), rows(3, 300)[:, :10].T
    names = [harness.submit(take(text=n)) for n in range(3)]
    harness.turn()
    names.append(harness.submit(take(text=3, lead_in=lead_in)))
    harness.finish()
    first, queued, refused, continued = (harness.replies[name] for name in names)
    assert isinstance(refused.error, OverloadedError) and first.end and queued.end
    assert np.array_equal(np.concatenate(continued.lead_in, axis=1), lead_in)
    seeds = [prefill.sampling.seed for plan in harness.engine.plans for prefill in plan.prefills]
    assert seeds == [0, 3, 1]


@pytest.mark.parametrize("sizes", [{"context": 100}, {"kv_rows": 102}])
def test_a_take_ends_where_the_engine_is_full(sizes):
    fits, too_long = Harness(ExactEngine(**sizes)).run(take(frames=999), take(text_rows=25))
    assert fits.outcome == expected(take(frames=15))
    assert isinstance(too_long.error, RequestError) and too_long.error.field == "input"


@pytest.mark.parametrize(("column", "value"), [(0, 200), (0, -1), (10, 64)])
def test_rows_that_would_fault_the_device_are_refused(column, value):
    bad = take()
    bad.prompt.rows[3, column] = value
    refused, served = Harness(ExactEngine()).run(bad, take())
    assert isinstance(refused.error, RequestError) and served.outcome == expected(take())


@pytest.mark.parametrize("mode", ["in_place", "retract", "abort"])
@pytest.mark.parametrize("turns", [1, 3, 8])
def test_pausing(mode, turns):
    harness, takes = Harness(ExactEngine(max_prompt_rows=60)), [take(0), take(1), take(2)]
    names = [harness.submit(request) for request in takes]
    harness.turn(turns)
    assert harness.scheduler.admin("pause_generation", {"mode": mode})["success"]
    harness.turn(5)
    assert len(harness.engine.plans) == turns
    assert harness.scheduler.admin("continue_generation", {"torch_empty_cache": False})["success"]
    harness.finish()
    for name, request in zip(names, takes, strict=True):
        reply = harness.replies[name]
        assert reply.error if mode == "abort" else reply.outcome == expected(request)


def test_on_its_own_thread_it_wakes_for_work_aborts_admin_and_stop():
    harness = Harness(ExactEngine(context=10**5, kv_rows=10**5))
    scheduler = harness.scheduler
    thread = threading.Thread(target=scheduler.start, daemon=True)
    thread.start()
    name = harness.submit(take(frames=10**5))
    wait_until(lambda: harness.stats["frames_total"])
    scheduler.abort(name)
    wait_until(lambda: harness.stats["aborts_total"])
    assert scheduler.admin("model_info")["data"]["running_takes"] == 0
    assert not scheduler.admin("update_weights_from_disk", {"model_path": "x"})["success"]
    scheduler.stop()
    thread.join(60)
    assert not thread.is_alive()
