"""A speech server for the benchmark's tests: `python mock_server.py PORT BEHAVIOUR`."""

import asyncio
import os
import sys
from itertools import count

from aiohttp import web

FRAME = bytes(4096)
NUMBERS = count(1)


async def speech(request):
    body, number = await request.json(), next(NUMBERS)
    frames = body["max_new_tokens"]
    if not body["stream"]:
        await asyncio.sleep(0.02)
        return web.Response(body=FRAME * frames)
    if rate := body.get("sample_rate"):
        audio = bytes(2 * round(frames * 2048 * rate / 44100))
        return web.Response(body=audio, headers={"X-Sample-Rate": str(rate)})
    behaviour = sys.argv[2]
    if behaviour == "dies" and number > 13:  # the warm-up and the requests of one stream
        os._exit(1)
    reply = web.StreamResponse(headers={"X-SGLang-Omni-Speech-Id": str(number)})
    await reply.prepare(request)
    first = 1 if behaviour == "stalls" else frames
    await reply.write(FRAME * first)
    if behaviour == "stalls":
        await asyncio.sleep(0.5)
        await reply.write(FRAME * (frames - first))
    if behaviour == "breaks" and number % 4 == 0:
        request.transport.abort()
    return reply


async def outcome(request):
    usage = {"prompt_tokens": 100, "cached_tokens": 25}
    guard = [{"kind": "silence"}] if sys.argv[2] == "guards" else []
    return web.json_response({"finish_reason": "length", "usage": usage, "guard": guard})


async def models(request):
    return web.json_response({"data": [{"owned_by": sys.argv[2]}]})


async def health(request):
    return web.Response()


if __name__ == "__main__":
    app = web.Application(client_max_size=1 << 22)
    app.router.add_post("/v1/audio/speech", speech)
    app.router.add_get("/v1/audio/speech/{id}", outcome)
    app.router.add_get("/v1/models", models)
    app.router.add_get("/health", health)
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]))
