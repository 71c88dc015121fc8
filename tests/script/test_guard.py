import random
import re

import numpy as np
import pytest

from sglang_drama3.errors import EmptyTakeError
from sglang_drama3.script.length import expected_frames
from sglang_drama3.takes import Sampling
from tests.script.scripted import clip, pattern, perform

LINE = "[sighs] Fine. I will wait for the last train, [pause] then."
STUCK = "." * 3000
REDRAWN, ENDED, TRIMMED = (("silence", action) for action in ("redrawn", "ended", "trimmed"))


def talk(frames):
    return "#" * frames


def hum(frames):
    return "~" * frames


def pause(frames):
    return "." * frames


@pytest.mark.parametrize("frames", [1, 65, 78, 79, 127])
async def test_a_pause_that_ends_is_kept_whole(builder, frames):
    take = talk(20) + pause(frames) + talk(20)
    result = await perform(builder, [take], LINE)
    assert (result.pattern, result.events, len(result.backend.takes)) == (take, [], 1)


async def test_a_stuck_take_is_redrawn_from_the_start_of_its_pause(builder):
    script = [talk(20) + STUCK, talk(20) + pause(5) + talk(15)]
    result = await perform(builder, script, LINE, max_new_tokens=2048)
    assert result.pattern == talk(20) + pause(78 + 5) + talk(15)
    assert len(set(result.outcome.codes[0, 20:98])) > 40
    assert (result.events, result.outcome.finish_reason) == ([REDRAWN], "stop")
    assert result.outcome.guard[0].frame == 98
    first, redraw = result.backend.takes
    spoken = result.outcome.codes[:, :20]
    assert np.array_equal(redraw.prompt.rows, builder.extend(first.prompt, spoken).rows)
    assert redraw.sampling.seed != first.sampling.seed
    assert result.backend.frames < 20 + 128 + 16 + 20
    # Later prompts do not hear the silence that was given up.
    assert pattern(result.outcome.takes[0].codes) == script[1]


async def test_a_pause_is_stuck_at_exactly_128_frames(builder):
    result = await perform(builder, [talk(20) + pause(128) + talk(20), talk(30)], LINE)
    assert (result.pattern, result.events) == (talk(20) + pause(78) + talk(10), [REDRAWN])


async def test_breaths_do_not_end_a_pause(builder):
    breathing = (pause(30) + talk(2)) * 100
    result = await perform(builder, [talk(20) + breathing, talk(30)], LINE)
    assert (result.pattern, result.events) == (talk(20) + breathing[:78] + talk(10), [REDRAWN])


async def test_a_redraw_adds_no_long_pause_to_the_one_that_was_heard(builder):
    result = await perform(builder, [talk(20) + STUCK, talk(20) + pause(100) + talk(9)], LINE)
    assert (result.pattern, result.events) == (talk(20) + pause(78) + talk(9), [REDRAWN, TRIMMED])


async def test_room_tone_after_the_line_ends_the_take(builder):
    result = await perform(builder, [talk(60) + STUCK], LINE, max_new_tokens=2048)
    assert (result.pattern, result.events) == (talk(60) + pause(78), [REDRAWN] * 6 + [ENDED])
    assert result.outcome.finish_reason == "stop"
    assert len(result.backend.seeds) == 7


async def test_a_silent_tail_is_trimmed(builder):
    result = await perform(builder, [talk(60) + pause(100)], LINE)
    assert (result.pattern, result.events) == (talk(60) + pause(78), [TRIMMED])


async def test_redraws_stay_within_max_new_tokens(builder):
    script = [talk(20) + STUCK, talk(20) + STUCK, talk(3000)]
    result = await perform(builder, script, LINE, max_new_tokens=160)
    assert (result.pattern, result.events) == (talk(20) + pause(78) + talk(62), [REDRAWN] * 2)
    assert result.outcome.finish_reason == "length"


async def test_babble_ends_at_a_pause_or_at_the_bound(builder):
    text = "ten letters"  # 28.5 frames expected
    endless = await perform(builder, [talk(3000)], text, max_new_tokens=2048)
    assert endless.pattern == talk(86 + 128)
    pausing = await perform(builder, [(talk(25) + pause(12)) * 100], text)
    assert pausing.pattern == (talk(25) + pause(12)) * 2 + talk(25) + pause(10)
    for result in (endless, pausing):
        assert (result.events, result.outcome.finish_reason) == ([("babble", "ended")], "length")


async def test_a_length_hint_is_honoured(builder):
    result = await perform(builder, [talk(450) + pause(20) + talk(100)], "Ah. [audio tokens: 500]")
    assert (result.outcome.completion_tokens, result.events) == (570, [])


async def test_a_hinted_take_may_spend_its_spare_time_on_a_pause(builder):
    take = talk(20) + pause(280)
    result = await perform(builder, [take], "Ah, well.", duration_frames=300)
    assert (result.pattern, result.events) == (take, [])
    stuck = await perform(builder, [talk(20) + STUCK, talk(30)], "Ah, well.", duration_frames=300)
    assert stuck.events == [REDRAWN]


async def test_long_instructions_do_not_loosen_the_bound_on_babble(builder):
    brief, wordy = [
        await perform(builder, [talk(3000)], "Hi.", instructions="Be calm. " * n) for n in (1, 60)
    ]
    assert (wordy.pattern, wordy.events) == (brief.pattern, [("babble", "ended")])


@pytest.mark.parametrize("sizes", [(1,), (2, 8, 16), (128,)])
async def test_a_hum_is_redrawn_from_where_it_began(builder, sizes):
    result = await perform(builder, [talk(60) + hum(3000), talk(80)], LINE * 2, sizes)
    assert result.events == [("hum", "redrawn")]
    assert re.fullmatch("#{60}~{75,96}#{20}", result.pattern)
    assert pattern(result.outcome.takes[0].codes) == talk(80)


@pytest.mark.parametrize("sizes", [(1,), (2, 8, 16), (128,)])
async def test_a_whole_file_has_none_of_the_hum(builder, sizes):
    script = [talk(130) + hum(3000), talk(150)]
    result = await perform(builder, script, LINE * 2, sizes, stream=False)
    assert (result.pattern, result.events) == (talk(150), [("hum", "redrawn")])
    assert result.outcome.guard[0].frame == 130
    assert np.array_equal(result.outcome.takes[0].codes, result.outcome.codes)


async def test_nor_has_it_that_of_a_chunk_which_ran_ahead(builder):
    fields = {"references": (clip("Loud."),), "parallel_chunks": 3, "stream": False}
    settings = {"chunk_bytes": 64, "guard": {"max_redraws": 1}}
    result = await perform(
        builder, [talk(60) + hum(200)], f"{LINE} " * 3, (32,), settings, **fields
    )
    assert result.events == [("hum", "redrawn"), ("hum", "ended")] * 3
    assert result.pattern.replace("~", "") == talk(180)
    assert result.pattern.count("~") < 10  # where a hum starts is a guess


async def test_a_hum_that_every_redraw_repeats_is_heard_once(builder):
    result = await perform(builder, [talk(60) + hum(3000)], LINE * 2)
    assert result.events == [("hum", "redrawn")] * 6 + [("hum", "ended")]
    assert result.pattern.count("~") < 2 * 96


async def test_a_take_of_nothing_but_hum_is_empty(builder):
    with pytest.raises(EmptyTakeError):
        await perform(builder, [hum(3000)], LINE)


async def test_a_short_hum_is_speech(builder):
    take = talk(30) + hum(60) + talk(30)
    result = await perform(builder, [take], LINE)
    assert (result.pattern, result.events) == (take, [])


@pytest.mark.parametrize("frames", [30, 200])
@pytest.mark.parametrize("given", ["references", "previous_takes"])
async def test_quiet_speech_from_a_quiet_voice_is_not_silence(builder, frames, given):
    voice = {given: (clip("So quiet.", mark="q"),)}
    result = await perform(builder, ["q" * frames], LINE * 2, **voice)
    assert (result.pattern, result.events) == ("q" * frames, [])
    assert len(result.backend.decodes) == 1


async def test_the_same_level_after_a_loud_voice_is_silence(builder):
    script = [talk(20) + "q" * 3000, talk(30)]
    result = await perform(builder, script, LINE, references=(clip("Loud."),))
    assert result.events == [REDRAWN]


async def test_a_healthy_take_never_measures_its_voice(builder):
    script = [talk(40) + pause(30) + talk(40)]
    result = await perform(builder, script, LINE, references=(clip("Loud."),))
    assert result.backend.decodes == []


@pytest.mark.parametrize(
    "greedy", [{"temperature": 0}, {"top_k": 1}, {"top_p": 1e-6}, {"epsilon_cutoff": 0.9}]
)
async def test_a_retry_of_a_greedy_take_samples(builder, greedy):
    result = await perform(builder, ["", talk(30)], LINE, sampling=Sampling(**greedy))
    first, retry = (take.sampling for take in result.backend.takes)
    assert first == Sampling(**greedy)
    assert min(retry.temperature, retry.top_p) >= 0.7
    assert retry.top_k in (0, 30)
    assert retry.epsilon_cutoff <= 0.001


@pytest.mark.parametrize(
    "text",
    [
        "Доброе утро, как вы сегодня?",
        "早上好，你今天怎么样？",
        "おはようございます、お元気ですか？",
        "좋은 아침입니다, 오늘 어떠세요?",
        "صباح الخير، كيف حالك اليوم؟",
        "सुप्रभात, आज आप कैसे हैं?",
        "สวัสดีตอนเช้า วันนี้เป็นอย่างไร",
        "እንደምን አደርክ ዛሬ እንዴት ነህ",
        "$7,777,777",
    ],
)
def test_every_script_counts_about_as_much_as_english(text):
    assert 0.7 < expected_frames(text) / expected_frames("Good morning, how are you today?") < 3


@pytest.mark.parametrize("nothing", ["", talk(2), pause(40)])
async def test_a_take_with_next_to_no_audio_is_retried(builder, nothing):
    result = await perform(builder, [nothing, talk(30)], LINE)
    assert (result.pattern, result.events) == (nothing + talk(30), [("empty", "redrawn")])
    first, retry = result.backend.takes
    assert np.array_equal(first.prompt.rows, retry.prompt.rows)


async def test_retries_are_bounded(builder):
    with pytest.raises(EmptyTakeError, match="no speech in 3 tries"):
        await perform(builder, [""], LINE, settings={"guard": {"max_redraws": 2}})


async def test_the_error_quotes_the_words_and_not_the_instructions(builder):
    with pytest.raises(EmptyTakeError, match=r"begins 'Hello\.'"):
        await perform(builder, [""], "Hello.", instructions="Be calm.")


@pytest.mark.parametrize("cue", ["[pause]", "[a long pause, in which she thinks the offer over]"])
async def test_a_cue_alone_may_be_silent_but_not_missing(builder, cue):
    result = await perform(builder, ["", pause(20)], cue)
    assert (result.pattern, result.events) == (pause(20), [("empty", "redrawn")])


@pytest.mark.parametrize("take", ["", talk(5) + pause(400) + talk(400)])
async def test_the_guard_can_be_turned_off(builder, take):
    result = await perform(builder, [take], "Hi.", silence_guard=False)
    assert (result.pattern, result.events, len(result.backend.takes)) == (take, [], 1)


async def test_loud_takes_that_end_at_their_cap_raise_no_event(builder):
    words = " ".join(["w12345"] * 11)
    result = await perform(builder, [talk(3000)], words, max_new_tokens=500)
    assert (result.pattern, result.events, len(result.backend.takes)) == (talk(500), [], 1)


@pytest.mark.parametrize("seed", range(25))
async def test_random_takes(builder, seed):
    def script(take):
        rng = random.Random(take.sampling.seed)
        lengths = [0, 1, 2, 3, 20, 50, 77, 78, 79, 127, 128, 300]
        runs = range(rng.randint(0, 5))
        parts = [talk(rng.choice(lengths[:6])) + pause(rng.choice(lengths)) for _ in runs]
        parts.insert(rng.randint(0, 5), hum(rng.choice(lengths)))
        return talk(3) + "".join(parts)

    cap = random.Random(seed).choice([1, 90, 150, 300, 2048])
    fields = {"sampling": Sampling(seed=seed), "max_new_tokens": cap}
    results = [
        await perform(builder, script, LINE, sizes, stream=stream, **fields)
        for stream in (True, False)
        for sizes in ((1,), (200,))
    ]
    hummed = any(kind == "hum" for kind, _ in results[0].events)  # which only a stream delivers
    for result, like in zip(results[1:], (0, 2 * hummed, 2), strict=True):
        assert np.array_equal(result.samples, results[like].samples)
        assert result.outcome.guard == results[like].outcome.guard
        assert result.outcome.finish_reason == results[like].outcome.finish_reason
        assert len(result.pattern) <= cap
        assert not re.search(r"\.{128}", result.pattern)
        assert len(result.backend.seeds) <= 7
