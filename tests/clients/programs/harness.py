"""Runs a program's cases against the server in `sys.argv[1]`, and prints what each one heard."""

import asyncio
import io
import json
import sys
import traceback
import wave
from collections import Counter

import av
import httpx
import numpy as np

URL = sys.argv[1]
KEY = "unused"
TOKENS = ["Hello", " there", ".", " How", " are", " you", " today", "?"]  # two sentences
LINE = "".join(TOKENS)
BRIEF = {"max_new_tokens": 6}  # for cases that are not about the defaults
ENDLESS = "This is one of very many sentences. " * 200


async def served():
    """The server's totals: `frames` delivered, and requests by how they ended."""
    async with httpx.AsyncClient(timeout=60) as client:
        lines = (await client.get(f"{URL}/metrics")).text.splitlines()
    totals = Counter()
    for line in lines:
        if line.startswith(("drama3_delivered_frames_total", "drama3_requests_total")):
            name, value = line.split()
            totals[name.split('"')[1] if '"' in name else "frames"] = int(float(value))
    return totals


async def until(condition):
    async with asyncio.timeout(120):
        while not await condition():
            await asyncio.sleep(0.05)


def clip():
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, 16000, 0, "NONE", ""))
        writer.writeframes((9000 * np.sin(np.arange(8000) / 9)).astype("<i2").tobytes())
    return file.getvalue()


def file_seconds(data):
    with av.open(io.BytesIO(data)) as file:
        return sum(frame.samples / frame.sample_rate for frame in file.decode(audio=0))


async def run(cases):
    """A case returns the seconds of audio that its client gave it."""
    results = {}
    for name, case in cases.items():
        before = await served()
        try:
            results[name] = {"heard": await case()}
        except Exception:
            results[name] = {"error": traceback.format_exc()}
        results[name]["served"] = await served() - before
    print(json.dumps(results))
