"""What the stages say of their calls, and what counts as a hang."""

from types import SimpleNamespace

import numpy as np
import pytest

from sglang_drama3.runtime.transport import wire
from sglang_drama3.runtime.transport.client import PipelineBackend
from sglang_drama3.runtime.transport.watchdog import until_hang
from sglang_drama3.runtime.vocoding.stage import VocoderScheduler
from tests.runtime.scheduling.exact import ExactEngine
from tests.runtime.scheduling.harness import Harness
from tests.runtime.scheduling.test_scheduler import take
from tests.runtime.vocoding.test_stage import codes, send, send_payload


def running(scheduler):
    return scheduler.admin(wire.CALLS_ACTION)["data"]["calls"]


@pytest.mark.parametrize(
    ("harmless", "stuck", "found"),
    [
        ([[]] * 30, [["step 1"]] * 11, "step 1"),
        ([[f"step {n // 10}"] for n in range(30)], [["step 3"]] * 11, "step 3"),
        ([], [[f"step {n}", "encode 1"] for n in range(11)], "encode 1"),
        ([], [["step 1"], None] * 10 + [["step 1"]], "step 1"),
        (([None] * 10 + [[]]) * 3, [None] * 11, "a query to the stages"),
    ],
    ids=["idle", "slow", "beside work", "some answers", "no answer"],
)
async def test_only_one_call_that_outlasts_the_limit_is_a_hang(harmless, stuck, found):
    answers = harmless + stuck

    async def ask(timeout_s):
        return answers.pop(0)

    assert await until_hang(ask, 0.001) == found
    assert not answers


@pytest.mark.parametrize("error", [TimeoutError, RuntimeError])
async def test_stages_that_do_not_answer_are_not_taken_for_idle(error):
    async def admin(action, timeout_s):
        raise error

    assert await PipelineBackend(SimpleNamespace(admin=admin)).running_calls(1) is None


def test_the_engine_names_each_launch_and_wait_but_nothing_while_idle_or_paused():
    harness, seen = Harness(ExactEngine()), []
    scheduler, launch = harness.scheduler, harness.engine.launch

    def watched(call):
        seen.extend(running(scheduler))
        return call()

    def watched_launch(plan):
        step = watched(lambda: launch(plan))
        return SimpleNamespace(rows=lambda: watched(step.rows))

    harness.engine.launch = watched_launch
    harness.submit(take(frames=5))
    harness.turn(2)
    scheduler.admin("pause_generation", {"mode": "in_place"})
    harness.turn(2)
    assert scheduler.active_request_ids() and not running(scheduler)
    scheduler.admin("continue_generation", {})
    harness.finish()
    assert len(set(seen)) == 2 * 5 and not running(scheduler)


def test_the_vocoder_names_each_codec_call():
    seen = []

    def watched(result):
        return lambda *_: seen.extend(running(vocoder)) or result

    audio = SimpleNamespace(samples=watched([np.zeros(2048, np.int16)]))
    decoder = SimpleNamespace(open_streams=0, open=int, prime=watched(None), launch=watched(audio))
    encoder = SimpleNamespace(batch_size=lambda _: 1, encode_batch=watched([codes(0, 1)]))
    vocoder = VocoderScheduler(decoder, encoder, 4, 64)
    send(vocoder, "take", codes(0, 1), lead_in=True)
    send(vocoder, "take", codes(0, 1))
    assert vocoder.turn() and vocoder.turn()
    send_payload(vocoder, "clip", {"samples": wire.pack_array(np.zeros(9, np.float32))})
    vocoder.turn()
    assert [vocoder.outbox.get(timeout=60).type for _ in range(2)] == ["stream", "result"]
    assert seen == ["codec call 1", "codec call 2", "codec call 2", "clip encode 1"]
    assert not running(vocoder)
    vocoder.stop()
