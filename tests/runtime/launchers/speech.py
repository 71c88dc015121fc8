"""Plain speech requests: one take each, as PCM."""

import httpx
import numpy as np

PLAIN = {"response_format": "pcm", "split_text": False, "silence_guard": False}
FRAME_BYTES = 4096


def speak(server, **body):
    """Returns the samples and the outcome."""
    reply = httpx.post(f"{server.url}/v1/audio/speech", json=PLAIN | body, timeout=300)
    assert reply.status_code == 200, reply.text
    outcome = httpx.get(f"{server.url}/v1/audio/speech/{reply.headers['X-SGLang-Omni-Speech-Id']}")
    return np.frombuffer(reply.content, np.int16).astype(int), outcome.json()


def open_stream(server, **body):
    body = PLAIN | {"input": "Go on.", "stream": True} | body
    return httpx.stream("POST", f"{server.url}/v1/audio/speech", json=body, timeout=300)


def is_idle(server):
    stats = server.metrics()
    return (
        stats["free_slots"] == stats["slots"]
        and stats["free_pages"] + stats["cached_pages"] == stats["pages"]
        and stats["vocoder_streams"] == 0
    )
