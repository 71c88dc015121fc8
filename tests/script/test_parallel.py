"""`perform` checks, for every request here, that the audio equals one decode of all its codes."""

import asyncio
import random
from contextlib import aclosing

import numpy as np
import pytest

from sglang_drama3.errors import BackendError, EmptyTakeError
from sglang_drama3.script.speech import Clip, Scene, Speech, derive_seed
from sglang_drama3.takes import Sampling
from tests.script.scripted import (
    ScriptedBackend,
    clip,
    collect,
    decode,
    make_performer,
    perform,
    settle,
)

VOICE = (clip("A voice."),)
SMALL = {"chunk_bytes": 64}


def text(chunks):
    return " ".join(f"Ferry number {n} leaves the quay, rain or shine." for n in range(chunks))


def chunk_of(take):
    return next(n for n in range(100) if derive_seed(0, n, 0) == take.sampling.seed)


def spoken(outcome):
    ends = np.cumsum([chunk.frames for chunk in outcome.chunks])
    parts = np.split(outcome.codes, ends[:-1], axis=1)
    return [Clip(chunk.text, codes) for chunk, codes in zip(outcome.chunks, parts, strict=True)]


class Paced(ScriptedBackend):
    """A take needs `turns(take)` turns of the event loop for a packet."""

    def __init__(self, builder, script, turns):
        super().__init__(builder, script)
        self._turns = turns

    async def step(self, take, frames):
        for _ in range(self._turns(take)):
            await asyncio.sleep(0)


async def prepare(builder, backend, chunks, settings=None, scene=None, **fields):
    performer = make_performer(builder, backend, **SMALL, **(settings or {}))
    return await performer.prepare(Speech(text(chunks), VOICE, **fields), scene)


@pytest.mark.parametrize("stream", [False, True])
async def test_chunks_run_side_by_side_and_hear_the_references(builder, stream):
    fields = {"references": VOICE, "parallel_chunks": 4, "stream": stream}
    result = await perform(builder, ["#" * 40], text(10), settings=SMALL, **fields)
    assert result.backend.most_running == 4
    assert " ".join(chunk.text for chunk in result.outcome.chunks) == text(10)
    firsts = {chunk_of(take): take for take in reversed(result.backend.takes)}
    for number, chunk in enumerate(result.outcome.chunks):
        assert np.array_equal(firsts[number].prompt.rows, builder.build(chunk.text, VOICE).rows)
    assert [len(take.codes[0]) for take in result.outcome.takes] == [40, 40]


async def test_without_references_the_first_chunk_runs_alone_and_all_hear_it(builder):
    backend = ScriptedBackend(builder, ["#" * 40])
    running = []
    backend.step = lambda take, _: (running.append(backend.running), asyncio.sleep(0))[1]
    fields = {"parallel_chunks": 8, "stream": False}
    result = await perform(builder, backend, text(6), settings=SMALL, **fields)
    assert (running[:4], backend.most_running) == ([1] * 4, 5)
    first, *later = spoken(result.outcome)
    for take, chunk in zip(backend.takes[1:], later, strict=True):
        assert np.array_equal(take.prompt.rows, builder.build(chunk.text, (), [first]).rows)


async def test_a_speaker_with_no_reference_keeps_the_voice_of_their_first_chunk(builder):
    script = "".join(f"<|speaker:{n}|>{text(1)}" for n in (0, 0, 1, 0, 1, 1))
    fields = {"references": VOICE, "parallel_chunks": 8, "stream": False}
    result = await perform(builder, ["#" * 20], script, settings=SMALL, **fields)
    chunks = spoken(result.outcome)
    for take in result.backend.takes:
        number = chunk_of(take)
        expected = builder.build(chunks[number].text, VOICE, chunks[2:3] * (number > 3))
        assert np.array_equal(take.prompt.rows, expected.rows)


@pytest.mark.parametrize("seed", range(8))
async def test_nothing_depends_on_timing(builder, seed):
    def script(take):
        rng = random.Random(take.sampling.seed)
        pause = rng.choice([0, 0, 20, 100, 140])
        return "#" * rng.randint(5, 40) + "." * pause + "#" * rng.randint(5, 30)

    rng = random.Random(seed)
    fields = {"references": VOICE * (seed % 2), "sampling": Sampling(seed=seed)}
    fields |= {"max_new_tokens": rng.choice([26, 150, None]), "settings": SMALL}
    even = await perform(builder, script, text(7), parallel_chunks=7, stream=False, **fields)
    for width, stream in ((2, True), (7, True), (3, False)):
        backend = Paced(builder, script, lambda _: rng.choice([1, 1, 3, 20]))
        other = await perform(
            builder, backend, text(7), parallel_chunks=width, stream=stream, **fields
        )
        assert np.array_equal(other.samples, even.samples)
        assert other.outcome.chunks == even.outcome.chunks
        assert other.outcome.guard == even.outcome.guard
        assert set(backend.seeds) == set(even.backend.seeds)
        assert backend.most_running <= width


@pytest.mark.parametrize("line", ["#" * 122, "#" * 10 + "." * 100 + "#" * 12])
async def test_a_draft_can_be_taken_over_at_any_packet(builder, line):
    for turns in range(1, 14):
        backend = Paced(builder, ["#" * 9, line], lambda take, n=turns: n if take.stream else 2)
        fields = {"references": VOICE, "parallel_chunks": 2, "max_new_tokens": 122}
        result = await perform(builder, backend, text(2), settings=SMALL, **fields)
        assert result.pattern == "#" * 9 + line
        assert [chunk.finish_reason for chunk in result.outcome.chunks] == ["stop", "length"]


async def test_only_the_chunk_that_is_being_heard_is_live(builder):
    backend = Paced(builder, ["#" * 60], lambda take: 1 if take.lane == "live" else 1000)
    fields = {"references": VOICE, "parallel_chunks": 3, "lane": "live"}
    await perform(builder, backend, text(3), settings=SMALL, **fields)
    lanes = [(chunk_of(take), take.lane, take.stream) for take in backend.takes]
    ahead = [(1, "bulk", False), (2, "bulk", False)]
    assert lanes == [(0, "live", True), *ahead, (1, "live", True), (2, "live", True)]


async def test_a_take_is_told_of_the_earlier_audio_that_its_listener_has(builder):
    backend = ScriptedBackend(builder, ["#" * 200])
    performance = await prepare(builder, backend, 2)
    performance.follow(1000)
    await collect(performance)
    first, second = (take.ahead_s for take in backend.takes)
    assert 900 < first <= 1000
    assert first < second


async def test_a_whole_file_runs_each_chunk_once_however_far_ahead(builder):
    backend = Paced(builder, ["#" * 100], lambda take: 1 if chunk_of(take) else 5)
    fields = {"references": VOICE, "parallel_chunks": 32, "stream": False, "lane": "bulk"}
    await perform(builder, backend, text(14), settings=SMALL | {"max_lead_seconds": 2}, **fields)
    assert (len(backend.takes), backend.most_running, backend.frames) == (14, 14, 1400)
    assert backend.decodes == [(640, "bulk"), (640, "bulk"), (20, "bulk")]


async def test_a_reader_who_stops_holds_no_slot_and_little_audio(builder):
    backend = ScriptedBackend(builder, ["#" * 200])
    performance = await prepare(builder, backend, 40, {"max_lead_seconds": 2}, parallel_chunks=8)
    async with aclosing(performance.audio()) as audio:
        await anext(audio)
        await settle()
        assert (backend.running, len(backend.seeds), backend.decodes) == (0, 16, [])
        heard = 0
        while heard < 250 * 2048:
            heard += len(await anext(audio))
        await settle()
        assert backend.running == 0
        assert sum(frames for frames, _ in backend.decodes) == 2 * 640


@pytest.mark.parametrize("packets", [1, 4, 5, 7])
async def test_a_hang_up_frees_every_slot_and_the_outcome_is_what_was_heard(builder, packets):
    backend = Paced(builder, ["#" * 40, "#" * 300], lambda take: 3)
    performance = await prepare(builder, backend, 12, parallel_chunks=6)
    async with aclosing(performance.audio()) as audio:
        heard = np.concatenate([await anext(audio) for _ in range(packets)])
        assert backend.running >= 5
    takes, outcome = len(backend.takes), performance.outcome
    assert (backend.running, outcome.status) == (0, "cancelled")
    await settle()
    assert len(backend.takes) == takes
    assert np.array_equal(heard, decode(outcome.codes))
    assert sum(chunk.frames for chunk in outcome.chunks) == outcome.completion_tokens


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("error", [BackendError, EmptyTakeError])
async def test_a_failed_draft_fails_the_request_in_its_turn(builder, stream, error):
    def script(take):
        if take.sampling.seed not in [derive_seed(0, 2, redraw) for redraw in range(7)]:
            return "#" * 30
        if error is BackendError:
            raise BackendError("the engine died")
        return ""

    backend = ScriptedBackend(builder, script)
    performance = await prepare(builder, backend, 6, parallel_chunks=4, stream=stream)
    with pytest.raises(error):
        await collect(performance)
    outcome = performance.outcome
    assert (backend.running, outcome.status) == (0, "failed")
    assert [chunk.frames for chunk in outcome.chunks] == [30, 30]


async def test_a_shared_scene_keeps_its_seam_and_its_voice(builder):
    backend, scene = ScriptedBackend(builder, ["#" * 30]), Scene()
    performer = make_performer(builder, backend, **SMALL)
    speech = Speech(text(3), parallel_chunks=3, stream=False)
    performances = [await performer.prepare(speech, scene) for _ in range(2)]
    samples = np.concatenate([await collect(each) for each in performances])
    codes = np.concatenate([each.outcome.codes for each in performances], axis=1)
    assert np.array_equal(samples, decode(codes))
    assert (backend.most_running, len(backend.seeds)) == (3, 6)
    expected = builder.build(text(1), (), spoken(performances[0].outcome)[:1])
    assert np.array_equal(backend.takes[3].prompt.rows, expected.rows)
