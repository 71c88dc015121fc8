"""The real web application on a real uvicorn, in front of a backend that follows a script."""

import asyncio
import contextlib
import socket
import threading
from dataclasses import dataclass

import numpy as np
import uvicorn

from sglang_drama3.api.app import create_app
from sglang_drama3.api.http.server import uvicorn_config
from sglang_drama3.api.settings import ApiSettings
from sglang_drama3.errors import BackendError
from sglang_drama3.takes import AudioPacket, TakeEnd
from tests.servers import wait_until

RATE, FRAME, PITCH = 44100, 2048, 440.0
MODEL_NAME = "scripted"
_TONE = (8000 * np.sin(2 * np.pi * PITCH / RATE * np.arange(FRAME * 2048))).astype(np.int16)


def tone(frames):
    """What a scripted take of this length sounds like."""
    return _TONE[: frames * FRAME]


@dataclass
class Script:
    frames: int = 24  # until end-of-speech
    chunk_frames: int = 4
    pause_s: float = 0.0  # before each chunk
    hold_at: int | None = None  # waits at this frame until the test sets it to None
    fail_at: int | None = None
    error: Exception | None = None


class ScriptedBackend:
    def __init__(self):
        self.reset()
        self.running = 0

    def reset(self):
        self.script = Script()
        self.takes, self.clips, self.decodes, self.frames_made = [], [], [], 0

    async def generate(self, take):
        script = self.script
        self.takes.append(take)
        self.running += 1
        frames = min(script.frames, take.max_frames)
        codes = np.random.default_rng(take.sampling.seed % 2**64).integers(64, size=(10, frames))
        try:
            for start in range(0, frames, script.chunk_frames):
                await asyncio.sleep(script.pause_s)
                while script.hold_at is not None and start >= script.hold_at:
                    await asyncio.sleep(0.005)
                if script.fail_at is not None and start >= script.fail_at:
                    raise script.error or BackendError("the vocoder died")
                end = min(frames, start + script.chunk_frames)
                self.frames_made += end - start
                samples = _TONE[start * FRAME : end * FRAME]
                yield AudioPacket(codes[:, start:end].astype(np.int32), samples)
            yield TakeEnd("stop" if frames < take.max_frames else "length", 3, 0.25)
        finally:
            self.running -= 1

    async def encode(self, samples):
        self.clips.append(samples)
        rng = np.random.default_rng(int(np.abs(samples).sum()))
        return rng.integers(64, size=(10, -(-len(samples) // FRAME))).astype(np.int32)

    async def decode(self, codes, lead_in=None, lane="bulk"):
        self.decodes.append((codes, lead_in, lane))
        return tone(codes.shape[1])

    async def stats(self):
        if self.script.fail_at == 0:
            raise BackendError("the engine died")
        totals = {"frames_total": self.frames_made, "encodes_total": len(self.clips)}
        return {"running_takes": self.running, "queued_takes": 0} | totals


class ScriptedServer:
    def __init__(self, folder, settings):
        self.backend, self.healthy = ScriptedBackend(), True
        self.app = create_app(self.backend, folder, MODEL_NAME, settings, lambda: self.healthy)
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        config = uvicorn_config(self.app, settings, log_config=None, timeout_graceful_shutdown=1)
        self.uvicorn = uvicorn.Server(config)

    async def serve(self):
        self.loop = asyncio.get_running_loop()
        with contextlib.suppress(SystemExit):
            await self.uvicorn.serve([self.listener])


@contextlib.contextmanager
def serve_scripted(folder, store, **settings):
    voices = {"store_dir": str(store)} | settings.pop("voices", {})
    server = ScriptedServer(folder, ApiSettings(voices=voices, **settings))
    thread = threading.Thread(target=asyncio.run, args=(server.serve(),), daemon=True)
    thread.start()
    try:
        wait_until(lambda: server.uvicorn.started or not thread.is_alive())
        if not server.uvicorn.started:
            raise RuntimeError("the server refused to start")
        yield server
    finally:
        server.uvicorn.should_exit = True
        thread.join()
        server.listener.close()
