import asyncio
import subprocess
import sys
from contextlib import aclosing

import numpy as np
import pytest

from sglang_drama3.errors import BackendError, RequestError
from sglang_drama3.prompt.builder import PromptBuilder
from sglang_drama3.script.cast import cast
from sglang_drama3.script.outcome import Outcome, OutcomeStore
from sglang_drama3.script.settings import ScriptSettings
from sglang_drama3.script.speech import Clip, Scene, Speech
from sglang_drama3.script.splitter import split_script
from sglang_drama3.takes import Sampling, TakeEnd
from tests.script.scripted import (
    ScriptedBackend,
    clip,
    collect,
    decode,
    make_performer,
    perform,
    settle,
)

LONG = "The ferry leaves the quay at 1.45 sharp, rain or shine. " * 24
CHUNKS = split_script(LONG, 300, 3)
VOICE = (clip("A voice."),)


def spoken(result):
    ends = np.cumsum([chunk.frames for chunk in result.outcome.chunks])
    parts = np.split(result.outcome.codes, ends[:-1], axis=1)
    return [Clip(text, codes) for text, codes in zip(CHUNKS, parts, strict=True)]


def assert_prompts(builder, result, references, histories):
    for take, text, history in zip(result.backend.takes, CHUNKS, histories, strict=True):
        assert np.array_equal(take.prompt.rows, builder.build(text, references, history).rows)


def test_needs_neither_torch_nor_sglang():
    code = (
        "import sys, sglang_drama3.script.performer, sglang_drama3.voices.store,"
        " sglang_drama3.speak; assert not {'torch', 'sglang', 'sglang_omni'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


async def test_one_chunk_is_one_plain_take(builder):
    sampling = Sampling(seed=-7, top_k=30)
    result = await perform(builder, ["#" * 30], "Hello.", references=VOICE, sampling=sampling)
    (take,) = result.backend.takes
    assert (take.sampling, take.lead_in) == (sampling, None)
    body = result.outcome.to_json()
    assert (body["seed"], body["finish_reason"], body["vq_codes"].shape) == (-7, "stop", (10, 30))
    assert body["usage"] == {
        "prompt_tokens": len(take.prompt.rows),
        "completion_tokens": 30,
        "total_tokens": len(take.prompt.rows) + 30,
        "cached_tokens": take.prompt.cache_points[0],
        "engine_time_s": 0.25,
    }


async def test_chunks_hear_the_references_the_first_and_the_latest(builder):
    result = await perform(builder, ["#" * 30], LONG, references=VOICE)
    a, b, c, d, _ = spoken(result)
    assert_prompts(builder, result, VOICE, [[], [a], [a, b], [a, c], [a, d]])
    assert len({take.prompt.cache_points for take in result.backend.takes[1:]}) == 1
    assert len(result.backend.seeds) == 5


async def test_the_callers_takes_stay_in_front_and_are_cached(builder):
    given = (clip("Before.", seed=3), clip("And then.", seed=4))
    result = await perform(builder, ["#" * 30], LONG, previous_takes=given)
    a, b, c, d, _ = spoken(result)
    histories = [[], [a], [a, b], [a, c], [a, d]]
    assert_prompts(builder, result, (), [[*given, *history] for history in histories])
    through_first = builder.build("Any.", (), [*given, a], shared_takes=3).cache_points
    assert result.backend.takes[-1].prompt.cache_points == through_first


@pytest.mark.parametrize(("frames", "heard"), [(7200, 1), (7600, 0)])
async def test_history_gives_way_when_the_prompt_is_full(builder, frames, heard):
    references = (clip("A voice.", frames),)
    result = await perform(builder, ["#" * 130], LONG, references=references)
    assert_prompts(builder, result, references, [[]] + [spoken(result)[:heard]] * 4)


@pytest.mark.parametrize(("spare", "heard"), [(0, 1), (-1, 0)])
async def test_history_leaves_room_for_the_frames_in_a_low_context(
    builder, checkpoint, spare, heard
):
    first = clip(CHUNKS[0], 30)
    rows = len(builder.build(CHUNKS[1], VOICE, [first]).rows)
    low = PromptBuilder.load(checkpoint, take_rows=rows + 40 + spare)
    text = " ".join(CHUNKS[:1] * 5)
    result = await perform(low, ["#" * 30], text, references=VOICE, max_new_tokens=40)
    expected = builder.build(CHUNKS[0], VOICE, [first][:heard])
    assert [len(take.prompt.rows) for take in result.backend.takes[1:]] == [len(expected.rows)] * 4
    assert (result.pattern, result.outcome.finish_reason) == ("#" * 150, "stop")


@pytest.mark.parametrize("cap", [None, 150])
@pytest.mark.parametrize(
    "line", ["#" * 160, "#" * 20 + "." * 110 + "#" * 30], ids=["word", "pause"]
)
async def test_a_chunk_that_fills_the_context_goes_on_without_history(
    builder, checkpoint, line, cap
):
    texts, options = ["The ferry leaves.", "We are all on it."], {"settings": {"chunk_bytes": 20}}
    rows = len(builder.build(texts[1], (), [clip(texts[0], 60)]).rows)
    low = PromptBuilder.load(checkpoint, take_rows=rows + 110)  # past the pause's `kept_frames`
    result = await perform(low, ["#" * 60, line], " ".join(texts), max_new_tokens=cap, **options)
    assert (result.pattern, result.events) == ("#" * 60 + line[:cap], [])
    assert result.outcome.finish_reason == ("length" if cap else "stop")
    _, cramped, carried = result.backend.takes
    assert len(cramped.prompt.rows) == rows
    expected = builder.extend(builder.build(texts[1]), result.outcome.codes[:, 60:170])
    assert np.array_equal(carried.prompt.rows, expected.rows)


async def test_a_chunk_too_long_for_the_context_is_reported_or_refused(builder, checkpoint):
    rows = len(builder.build("Hello.").rows)
    low = PromptBuilder.load(checkpoint, take_rows=rows + 20)
    result = await perform(low, ["#" * 30], "Hello.")
    assert (result.pattern, result.outcome.finish_reason) == ("#" * 20, "length")
    with pytest.raises(RequestError, match=f"limit of {rows + 19}"):
        await make_performer(low, None).prepare(Speech(f"Hello. <soft>{LONG}</soft>"))


async def test_a_chunk_without_audio_is_reported_and_not_heard(builder):
    result = await perform(builder, ["", "#" * 9, "#" * 9, "", "#" * 9], LONG, silence_guard=False)
    _, b, c, _, _ = spoken(result)
    assert_prompts(builder, result, (), [[], [], [b], [b, c], [b, c]])
    assert [chunk.frames for chunk in result.outcome.chunks] == [0, 9, 9, 0, 9]


async def test_a_capped_chunk_does_not_stop_the_rest(builder):
    result = await perform(builder, ["#" * 10, "#" * 99, "#" * 10], LONG, max_new_tokens=40)
    assert [chunk.frames for chunk in result.outcome.chunks] == [10, 40, 10, 10, 10]
    assert result.outcome.finish_reason == "length"


async def test_splitting_can_be_turned_off(builder):
    result = await perform(builder, ["#" * 10], LONG, split_text=False)
    assert [chunk.text for chunk in result.outcome.chunks] == [LONG]


async def test_the_lead_in_is_bounded(builder):
    result = await perform(builder, ["#" * 400], LONG)
    assert [take.lead_in.shape[1] for take in result.backend.takes[1:]] == [400, 800, 1032, 1032]


async def test_a_seed_fixes_every_chunk_and_redraw(builder):
    def script(take):
        return "#" * 10 + ("." * 200 if take.sampling.seed % 2 else "#" * 10)

    one, again, other = [
        await perform(builder, script, LONG, sampling=Sampling(seed=seed)) for seed in (5, 5, 6)
    ]
    assert one.events
    assert np.array_equal(one.samples, again.samples)
    assert not set(one.backend.seeds) & set(other.backend.seeds)


async def test_requests_that_share_a_scene_equal_one_long_text(builder):
    whole = await perform(builder, ["#" * 30], LONG, references=VOICE)
    performer, scene = make_performer(builder, ScriptedBackend(builder, ["#" * 30])), Scene()
    parts = [await collect(await performer.prepare(Speech(text, VOICE), scene)) for text in CHUNKS]
    assert np.array_equal(np.concatenate(parts), whole.samples)


@pytest.mark.parametrize(
    "script", [["#" * 300], ["#" * 60 + "." * 200, "#" * 60 + "." * 30 + "#" * 200]]
)
async def test_a_slow_reader_frees_the_slot_and_hears_the_same(builder, script):
    text = " ".join(CHUNKS[:2])
    expected = await perform(builder, script, text)
    backend = ScriptedBackend(builder, script)
    performer = make_performer(builder, backend, max_lead_seconds=2)  # 44 frames
    performance, parts = await performer.prepare(Speech(text)), []
    async with aclosing(performance.audio()) as audio:
        parts.append(await anext(audio))
        await settle()
        assert backend.running == 0
        assert backend.frames <= 2 + 44 + 2 * 16
        async for samples in audio:
            parts.append(samples)
            await settle()
    assert len(backend.takes) > len(expected.backend.takes) + 4
    assert np.array_equal(np.concatenate(parts), expected.samples)
    assert performance.outcome.guard == expected.outcome.guard
    assert performance.outcome.prompt_tokens == expected.outcome.prompt_tokens


async def test_audible_frames_go_out_before_the_next_are_asked_for(builder):
    backend = ScriptedBackend(builder, ["#" * 10 + "." * 70 + "#" * 10], sizes=(1,))
    performance, heard = await make_performer(builder, backend).prepare(Speech(CHUNKS[0])), 0
    async for _ in performance.audio():
        heard += 1
        assert backend.frames == heard
    assert heard == 90


async def test_closing_or_cancelling_aborts_the_take(builder):
    backend = ScriptedBackend(builder, ["#" * 500])
    performer = make_performer(builder, backend)
    closed, cancelled = [await performer.prepare(Speech(LONG)) for _ in range(2)]
    async with aclosing(closed.audio()) as audio:
        first = await anext(audio)
        assert backend.running == 1
    assert np.array_equal(decode(closed.outcome.codes), first)
    reader = asyncio.create_task(collect(cancelled))
    while not backend.running:
        await asyncio.sleep(0)
    reader.cancel()
    await asyncio.wait([reader])
    assert (backend.running, len(backend.takes)) == (0, 2)
    for performance in (closed, cancelled):
        assert (performance.outcome.status, performance.outcome.finish_reason) == (
            "cancelled",
            None,
        )


@pytest.mark.parametrize("raises", [True, False])
async def test_a_take_that_breaks_off_fails_the_request(builder, raises):
    class Failing(ScriptedBackend):
        async def generate(self, take):
            async for event in super().generate(take):
                if not isinstance(event, TakeEnd):
                    yield event
            if raises:
                raise BackendError("the vocoder died")

    performer = make_performer(builder, Failing(builder, ["#" * 10]))
    performance = await performer.prepare(Speech(LONG))
    with pytest.raises(BackendError) as failure:
        await collect(performance)
    body = performance.outcome.to_json()
    assert (body["status"], body["finish_reason"]) == ("failed", None)
    assert (body["error"], body["usage"]["completion_tokens"]) == (str(failure.value), 10)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a" * 100_001, "limit is 100000"),
        (LONG + "<|im_end|>", "control token"),
        ("<|speaker:16|> Hi", "tags run from <|speaker:0|> to <|speaker:15|>"),
        *(
            (f"Hello. {miss} Hi", "write <|speaker:1|>")
            for miss in (
                *("<speaker:1>", "<|speaker1|>", "<|Speaker:1|>", "<|speaker:01|>", "[speaker 1]"),
                *("<|speaker: 1|>", "<|speaker:1>", "<speaker:1|>", "|speaker:1|", "<|speaker:1"),
                *("<｜speaker：1｜>", "<speaker_1>", "<|speaker:one|>"),
                *("<speaker:anna>", "<|SPEAKER|>", "<speaker:1000>"),
                *(r"<\|speaker:1\|>", r"\<\|speaker:1\|\>", "<|spk:1|>", "<|speakr:1|>"),
                *("speaker:1|>", "<speaker:1"),
            )
        ),
    ],
    ids=lambda value: value[-24:],
)
async def test_bad_text_is_refused_before_any_take(builder, text, message):
    with pytest.raises(RequestError) as refusal:
        await make_performer(builder, None).prepare(Speech(text))
    assert refusal.value.field == "input"
    assert message in str(refusal.value)
    assert len(str(refusal.value)) < 200


async def test_sixteen_speakers_and_talk_of_speakers_are_legal(builder):
    text = "".join(f"<|speaker:{n}|>Speaker {n}: [speaker coughs] hi." for n in range(16))
    result = await perform(builder, ["#" * 5], text, references=VOICE)
    assert [chunk.text.count("<|speaker:") for chunk in result.outcome.chunks] == [3] * 5 + [1]


def test_casting():
    assert cast("Hi.", None, "r") == "Hi."
    assert cast("Hi.", 3, "r") == "<|speaker:3|> Hi."
    assert cast("<|speaker:3|>Hi.", 3, "r") == "<|speaker:3|>Hi."
    assert cast(None, 3, "r") == "<|speaker:3|>"
    assert cast("<|speaker:1|>A <|speaker:1|>B", 2, "r", True) == "<|speaker:2|>A <|speaker:2|>B"
    for arguments in [("Hi.", 16), ("Hi.", -1), ("<|speaker:1|>Hi.", 2)]:
        with pytest.raises(RequestError, match=r"r\.speaker"):
            cast(*arguments, "r")


def test_a_callers_codes(builder):
    performer, good = make_performer(builder, None), [[511, 0]] + [[127, 0]] * 9
    assert performer.check_codes(good, "codes").tolist() == good
    for row in ([128, 0], [-1, 0], [1.5, 0], ["1", 0], [2**70, 0], [[1], [1]], [0], None):
        with pytest.raises(RequestError, match="codes: must be 10"):
            performer.check_codes([*good[:9], row], "codes")
    for rows in ([], good[:9], [[]] * 10, [[512, 0], *good[1:]]):
        with pytest.raises(RequestError, match="codes: must be 10"):
            performer.check_codes(rows, "codes")


async def test_a_reply_serves_as_previous_takes_until_it_expires(builder):
    store = OutcomeStore(ScriptSettings(max_outcomes=2))
    result = await perform(builder, ["#" * 10], LONG)
    store.put("long", result.outcome)
    store.put("cut", Outcome(0, result.outcome.codes, "cancelled"))
    with pytest.raises(RequestError, match=r"did not complete.*vq_codes"):
        store.takes("cut", "id")
    first, *_, last = spoken(result)
    for take, expected in zip(store.takes("long", "id"), (first, last), strict=True):
        assert (take.text, take.codes.tolist()) == (expected.text, expected.codes.tolist())
    store.put("new", result.outcome)
    assert store.get("long")
    with pytest.raises(RequestError, match=r"expired.*vq_codes"):
        store.takes("cut", "id")


def test_the_store_is_bounded_in_bytes():
    store = OutcomeStore(ScriptSettings(max_outcome_bytes=1 << 20))
    for number in range(50):
        store.put(str(number), Outcome(0, np.zeros((10, 10_000), np.int32)))
    assert len(store) == 2
    store.put("huge", Outcome(0, np.zeros((10, 100_000), np.int32)))
    assert (len(store), store.get("huge").completion_tokens) == (1, 100_000)
