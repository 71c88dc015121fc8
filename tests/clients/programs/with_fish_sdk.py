import asyncio
from functools import partial

import fish_audio_sdk
from fishaudio import AsyncFishAudio, FishAudio, ReferenceAudio, TTSConfig
from fishaudio.exceptions import BadRequestError, WebSocketError
from fishaudio.types import Prosody
from harness import BRIEF, KEY, LINE, TOKENS, URL, clip, file_seconds, run

tts = FishAudio(api_key=KEY, base_url=URL).tts
brief = TTSConfig(**BRIEF)
reference = ReferenceAudio(audio=clip(), text="A clip.")


async def convert(**options):
    return file_seconds(tts.convert(text=LINE, **options))


async def slow_pcm():
    config = TTSConfig(
        format="pcm", sample_rate=16000, prosody=Prosody(speed=0.5, volume=-6), **BRIEF
    )
    return 0.5 * len(tts.convert(text=LINE, config=config)) / 2 / 16000


async def websocket(**options):
    return file_seconds(b"".join(tts.stream_websocket(iter(TOKENS), **options)))


async def async_websocket():
    async def tokens():
        for token in TOKENS:
            yield token

    async with AsyncFishAudio(api_key=KEY, base_url=URL) as client:
        parts = [
            part async for part in client.tts.stream_websocket(tokens(), format="wav", config=brief)
        ]
    return file_seconds(b"".join(parts))


async def older_websocket():
    session = fish_audio_sdk.WebSocketSession(KEY, base_url=URL)
    return file_seconds(b"".join(session.tts(fish_audio_sdk.TTSRequest(text=""), TOKENS)))


async def refusal(case, kind):
    try:
        await case(reference_id="nobody")
    except kind as error:
        assert "there is no voice 'nobody'" in str(error), error
        return 0
    raise AssertionError("the SDK raised nothing")


CASES = {
    "defaults": convert,
    "a reference": partial(
        convert, references=[reference], format="wav", language="en", config=brief
    ),
    "greedy opus": partial(
        convert, config=TTSConfig(format="opus", opus_bitrate=24, top_p=0, **BRIEF)
    ),
    "slow pcm": slow_pcm,
    "websocket": websocket,
    "websocket with a reference": partial(
        websocket, references=[reference], format="opus", config=brief
    ),
    "async websocket": async_websocket,
    "older websocket": older_websocket,
    "refusal": partial(refusal, convert, BadRequestError),
    "websocket refusal": partial(refusal, websocket, WebSocketError),
}
asyncio.run(run(CASES))
