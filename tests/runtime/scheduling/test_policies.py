"""Packet sizes and admission groups."""

import random

import pytest

from sglang_drama3.runtime.scheduling.admission import AdmissionPolicy, Candidate, Group
from sglang_drama3.runtime.scheduling.lanes import LanePolicy
from sglang_drama3.runtime.scheduling.pacing import Pacer, PacketPolicy
from tests.servers import ROOT

FRAME_S = 2048 / 44100


def packets(steps, running):
    """(time, frames) of each packet of a take whose steps last this long."""
    pacer, sent, now, pending = Pacer(PacketPolicy(), FRAME_S, True), [], 0.0, 0
    for step in steps:
        now, pending = now + step, pending + 1
        if pacer.is_due(pending, running, now, step):
            pacer.sent(pending, now)
            sent.append((now, pending))
            pending = 0
    return sent


def test_a_lone_stream_starts_with_one_frame_and_soon_reaches_the_largest_packet():
    sizes = [frames for _, frames in packets([0.0025] * 120, running=1)]
    assert sizes[:2] == [1, 1] and sizes[2] < 8 and sizes[3:] == [32, 32, 32]


def test_the_first_packet_grows_with_load_as_far_as_the_listener_needs():
    loads = [(8, 0.005), (8, 0.01), (24, 0.005), (48, 0.005), (48, 0.01), (256, 0.025), (256, 0.04)]
    sizes = [packets([step] * 40, running)[0][1] for running, step in loads]
    assert sizes == [1, 2, 2, 2, 3, 3, 4]


@pytest.mark.parametrize(("running", "step_ms"), [(1, 2.1), (4, 3.3), (16, 6), (50, 10), (256, 25)])
def test_a_single_frame_leaves_half_the_margin_and_other_packets_all_of_it(running, step_ms):
    (first, heard), *later = packets([step_ms / 1000] * 200, running)
    for left, frames in later:
        assert heard * FRAME_S - (left - first) >= (0.04 if heard == 1 else 0.08)
        heard += frames


@pytest.mark.parametrize(
    ("running", "step_ms"),
    [(1, 2.5), (8, 4), (16, 7), (31, 9), (39, 9), (64, 10), (128, 13), (256, 25)],
)
def test_no_stream_stalls_despite_prompt_steps_and_late_deliveries(running, step_ms):
    rng = random.Random(running)
    for _ in range(50):
        steps = [(step_ms + rng.choice([0, 0, 12])) / 1000 for _ in range(300)]
        (first, heard), *later = packets(steps, running)
        for left, frames in later:
            assert left + 0.03 - first <= heard * FRAME_S
            heard += frames
        assert len(later) < 25


def test_a_device_slower_than_real_time_sends_small_packets_steadily():
    assert {frames for _, frames in packets([0.1] * 50, running=1)} == {2}


def test_the_hold_starts_under_load_and_is_bounded():
    holds = [AdmissionPolicy().hold_s(running) for running in (0, 8, 32, 1000)]
    assert holds == [0, 0, 0.016, 0.06]


@pytest.mark.parametrize(
    ("rows", "places", "group"),
    [
        ([30, 30], 9, Group([0, 1], [], False)),
        ([50, 40], 9, Group([0, 1], [], True)),
        ([10, 10, 10], 2, Group([0, 1], [], True)),
        ([60, 60, 10], 9, Group([0], [], True)),  # nothing is cut, and nothing overtakes
        ([60, 500, 10], 9, Group([0, 1], [], True)),  # what must be cut anyway starts now
        ([500, 10], 9, Group([0], [], True)),
    ],
)
def test_groups(rows, places, group):
    assert AdmissionPolicy().group(map(Candidate, rows), places, row_budget=100) == group


def test_only_one_prompt_of_a_group_caches_a_prefix():
    candidates = [Candidate(10, name) for name in ("a", "a", None, "b", None)]
    assert AdmissionPolicy().group(candidates, 9, 100) == Group([0, 2, 3, 4], [1], False)


@pytest.mark.parametrize("policy", [AdmissionPolicy(), PacketPolicy(), LanePolicy()])
def test_the_manual_gives_every_default(policy):
    page = (ROOT / "docs" / "architecture.md").read_text()
    assert [name for name, value in policy if f"| `{name}` | {value:g} |" not in page] == []
