import asyncio

import httpx
from harness import BRIEF, KEY, LINE, URL, clip, file_seconds, run
from openai import OpenAI


async def new_voice():
    audio = OpenAI(base_url=f"{URL}/v1", api_key=KEY, max_retries=0).audio
    voice = audio.voices.create(name="from-the-sdk", consent="cons_1", audio_sample=clip())
    try:
        assert (voice.name, voice.object) == ("from-the-sdk", "audio.voice") and voice.created_at
        reply = audio.speech.create(
            model="tts-1", voice={"id": voice.id}, input=LINE, extra_body=BRIEF
        )
    finally:
        httpx.delete(f"{URL}/v1/audio/voices/from-the-sdk", timeout=60).raise_for_status()
    return file_seconds(reply.content)


asyncio.run(run({"a new voice": new_voice}))
