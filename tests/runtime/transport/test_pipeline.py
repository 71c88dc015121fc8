"""`PipelineBackend` on real stages in two processes, with a model that never stops talking."""

import asyncio
import contextlib
from dataclasses import replace

import numpy as np
import pytest
import pytest_asyncio
from sglang_omni.pipeline.mp_runner import MultiProcessPipelineRunner

from sglang_drama3.clips.recording import Recording
from sglang_drama3.codec.encoder import Encoder
from sglang_drama3.errors import OverloadedError, RequestError
from sglang_drama3.model.config import ModelConfig
from sglang_drama3.runtime.launchers.command import load_config
from sglang_drama3.runtime.launchers.placement import placed
from sglang_drama3.runtime.transport.client import PipelineBackend
from sglang_drama3.takes import Prompt, Sampling, TakeRequest
from tests.servers import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

FLAGS = """--device cpu --env_defaults.OMP_NUM_THREADS 1 --tts_engine.engine.max_running_requests 4
    --tts_engine.engine.max_queued_requests 2 --tts_engine.engine.max_total_tokens 700
    --tts_engine.engine.chunked_prefill_size 96 --tts_engine.factory.chunks.max_frames 8"""


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def backend(endless):
    flags = ["--model-path", str(endless), *FLAGS.split()]
    config = load_config(ROOT / "server_configs/drama3_split.yaml", flags)
    runner = MultiProcessPipelineRunner(placed(config, gpus=0))
    await runner.start(timeout=600)
    yield PipelineBackend(runner.coordinator)
    await runner.stop()


@pytest_asyncio.fixture(autouse=True, loop_scope="module")
async def nothing_is_left_of_any_request(backend):
    yield
    await until(
        backend,
        lambda stats: (
            stats["free_slots"] == stats["slots"]
            and stats["free_pages"] + stats["cached_pages"] == stats["pages"]
            and stats["queued_takes"] == stats["vocoder_streams"] == 0
        ),
    )
    coordinator = backend._coordinator
    assert not (coordinator.requests or coordinator.stream_queues or coordinator.completion_futures)


async def until(backend, condition):
    async with asyncio.timeout(120):
        while not condition(await backend.stats()):
            await asyncio.sleep(0.05)


def take(seed, frames, rows=30):
    prompt = np.zeros((rows, 11), np.int32)
    prompt[:, 0] = np.random.default_rng(seed).integers(0, 256, rows)
    return TakeRequest(Prompt(prompt, (rows - 5,)), Sampling(seed=seed), frames)


def joined(items):
    *packets, end = items
    codes = np.concatenate([packet.codes for packet in packets], axis=1)
    return codes, np.concatenate([packet.samples for packet in packets]).astype(int), end


async def hear(backend, request):
    return joined([item async for item in backend.generate(request)])


def assert_same(got, wanted):
    assert np.array_equal(got[0], wanted[0]) and np.abs(got[1] - wanted[1]).max() <= 1


async def test_streamed_audio_equals_whole_audio_and_a_cache_hit_a_cold_run(backend):
    streamed = await hear(backend, take(1, 20))
    whole = await hear(backend, replace(take(1, 20), stream=False))
    assert_same(streamed, whole)
    assert len(whole[1]) == 20 * 2048 and whole[2].finish_reason == "length"
    assert (streamed[2].cached_rows, whole[2].cached_rows) == (0, 25)


async def test_batching_chunked_prefill_and_retraction_change_nothing_in_the_real_model(backend):
    takes = [take(seed, 50, rows=142) for seed in range(10, 14)]
    together = await asyncio.gather(*(hear(backend, request) for request in takes))
    assert (await backend.stats())["retractions_total"] > 0
    for request, got in zip(takes, together, strict=True):
        assert_same(got, await hear(backend, request))


async def test_a_take_continued_from_its_frames_is_the_same_take(backend, endless):
    request = take(2, 30)
    codes, samples, _ = await hear(backend, request)
    heard = codes[:, :20]
    tokens = heard[:1] + ModelConfig.load(endless).semantic_start
    rows = np.concatenate([request.prompt.rows, np.concatenate([tokens, heard]).T])
    rest = await hear(backend, replace(request, prompt=Prompt(rows), max_frames=10, lead_in=heard))
    assert_same(rest, (codes[:, 20:], samples[20 * 2048 :]))


async def test_a_lead_in_too_large_for_one_message_arrives_first(backend):
    lead_in = np.random.default_rng(0).integers(0, 128, (10, 500)).astype(np.int32)
    plain = await hear(backend, take(3, 2))
    led = await hear(backend, replace(take(3, 2), lead_in=lead_in))
    assert np.array_equal(plain[0], led[0]) and len(led[1]) == len(plain[1])
    assert np.abs(plain[1] - led[1]).max() > 1


async def test_closing_or_cancelling_aborts_the_take_and_a_full_queue_refuses(backend):
    async with contextlib.aclosing(backend.generate(take(4, 600))) as stream:
        await anext(stream)
    await until(backend, lambda stats: stats["running_takes"] == 0)
    tasks = [asyncio.create_task(hear(backend, take(seed, 600))) for seed in range(6)]
    await until(backend, lambda stats: stats["queued_takes"] + stats["running_takes"] == 6)
    with pytest.raises(OverloadedError):
        await hear(backend, take(9, 5))
    for task in tasks:
        task.cancel()


async def test_a_prompt_that_is_too_long_is_the_callers_error(backend):
    with pytest.raises(RequestError, match="input: the prompt has 800 rows"):
        await hear(backend, take(5, 5, rows=800))


async def test_encoding_crosses_the_pipeline_unchanged(backend, endless):
    samples = np.random.default_rng(0).uniform(-0.5, 0.5, 30_000).astype(np.float32)
    encoder, recording = Encoder(endless, "cpu"), Recording(samples, 24_000, 44_100)
    assert np.array_equal(await backend.encode(samples), encoder.encode(samples))
    codes = await backend.encode_recording(recording)
    assert np.array_equal(codes, encoder.encode(recording.resampled()))
