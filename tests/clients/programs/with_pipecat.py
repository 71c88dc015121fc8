import asyncio
from contextlib import asynccontextmanager
from functools import partial

from harness import ENDLESS, KEY, TOKENS, URL, run, served, until
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.frame_processor import FrameDirection, FrameProcessor
from pipecat.services.fish.tts import FishAudioTTSService
from pipecat.services.openai.tts import OpenAITTSService
from pipecat.workers.runner import WorkerRunner

# Pipecat drops audio that comes after this much quiet, and a model on a CPU is slow.
PATIENT = {"stop_frame_timeout_s": 120}


class Speaker(FrameProcessor):
    """Stands in for a transport."""

    seconds = 0.0

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        if isinstance(frame, frames.InterruptionFrame):
            self.seconds = 0.0
        elif isinstance(frame, frames.TTSAudioRawFrame):
            if not self.seconds:
                await self.push_frame(frames.BotStartedSpeakingFrame(), FrameDirection.UPSTREAM)
            self.seconds += len(frame.audio) / 2 / frame.sample_rate
        await self.push_frame(frame, direction)


@asynccontextmanager
async def call(tts, rate):
    speaker, errors, runner = Speaker(), [], WorkerRunner()
    parameters = PipelineParams(audio_out_sample_rate=rate)
    worker = PipelineWorker(Pipeline([tts, speaker]), params=parameters, enable_rtvi=False)
    worker.add_event_handler("on_pipeline_error", lambda _, frame: errors.append(frame))
    await runner.add_workers(worker)
    running = asyncio.create_task(runner.run())
    try:
        yield worker, speaker
    finally:
        await worker.cancel()
        await running
        assert not errors, errors


async def write(worker, tokens):
    text = map(frames.LLMTextFrame, tokens)
    await worker.queue_frames(
        [frames.LLMFullResponseStartFrame(), *text, frames.LLMFullResponseEndFrame()]
    )


async def answer(worker, speaker):
    before = await served()
    await write(worker, TOKENS)

    async def heard_both_sentences():
        new = await served() - before
        heard_all = speaker.seconds > (new["frames"] - 0.1) * 2048 / 44100
        return new["stop"] + new["length"] == 2 and heard_all

    await until(heard_both_sentences)
    return speaker.seconds


def openai():
    return OpenAITTSService(base_url=f"{URL}/v1", api_key=KEY, **PATIENT)


def fish():
    tts = FishAudioTTSService(api_key=KEY, **PATIENT)
    assert tts._base_url.endswith("/v1/tts/live")
    tts._base_url = f"{URL.replace('http', 'ws', 1)}/v1/tts/live"
    return tts


async def speak(service, rate):
    async with call(service(), rate) as (worker, speaker):
        return await answer(worker, speaker)


async def barge_in():
    before = await served()
    async with call(fish(), 24000) as (worker, speaker):

        async def speaking():
            return speaker.seconds

        async def aborted():
            return (await served() - before)["cancelled"] and not speaker.seconds

        await write(worker, [ENDLESS])
        await until(speaking)
        await worker.queue_frame(frames.InterruptionFrame())
        await until(aborted)
        return await answer(worker, speaker)


CASES = {
    "openai": partial(speak, openai, 24000),
    "fish at 8 kHz": partial(speak, fish, 8000),
    "fish barge-in": barge_in,
}
asyncio.run(run(CASES))
