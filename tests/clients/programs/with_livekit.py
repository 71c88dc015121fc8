import asyncio
from contextlib import aclosing
from functools import partial

import aiohttp
from harness import BRIEF, ENDLESS, KEY, LINE, TOKENS, URL, run, served, until
from livekit.agents import APIConnectOptions
from livekit.plugins import fishaudio, openai

ONCE = APIConnectOptions(max_retry=0, timeout=60)  # a retry would hide a failure


async def seconds(stream):
    async with stream:
        return sum([event.frame.duration async for event in stream])


def turn(tts, tokens):
    stream = tts.stream(conn_options=ONCE)
    for token in tokens:
        stream.push_text(token)
    stream.end_input()
    return stream


async def synthesize(tts):
    return await seconds(tts.synthesize(LINE, conn_options=ONCE))


async def one_turn(tts):
    return await seconds(turn(tts, TOKENS))


async def two_turns(tts):
    return await one_turn(tts) + await one_turn(tts)


async def barge_in(tts):
    before = await served()
    async with turn(tts, [ENDLESS]) as stream:
        await anext(stream)
    heard = await one_turn(tts)

    async def aborted():
        return (await served() - before)["cancelled"]

    await until(aborted)
    return heard


async def with_openai(**options):
    async with aclosing(openai.TTS(base_url=f"{URL}/v1", api_key=KEY, **options)) as tts:
        return await synthesize(tts)


async def with_fish(use, **options):
    async with aiohttp.ClientSession() as session:
        tts = fishaudio.TTS(base_url=URL, api_key=KEY, http_session=session, **options)
        async with aclosing(tts):
            return await use(tts)


CASES = {
    "openai": with_openai,
    "openai tts-1 pcm": partial(with_openai, model="tts-1", response_format="pcm"),
    "fish": partial(with_fish, synthesize),
    "fish websocket": partial(with_fish, two_turns),
    "fish websocket mp3": partial(with_fish, one_turn, output_format="mp3", **BRIEF),
    "fish websocket opus": partial(with_fish, one_turn, output_format="opus", **BRIEF),
    "fish barge-in": partial(with_fish, barge_in),
}
asyncio.run(run(CASES))
