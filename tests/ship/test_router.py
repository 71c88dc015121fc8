"""SGLang-Omni's Python router, started from our config with two CPU workers and an API key."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

import httpx
import psutil
import pytest
import yaml
from websockets.sync.client import connect

from tests.servers import ROOT, free_port, wait_until
from tests.ship.conftest import write_clip

pytestmark = pytest.mark.slow

KEY, WORKER, SPEECH_ID = "test-key", "X-SGLang-Omni-Worker", "X-SGLang-Omni-Speech-Id"
MANUAL = ROOT / "docs/deployment.md"
FRAMES, FRAME_BYTES = 6, 4096
SHORT = {"input": "Hello there.", "max_new_tokens": FRAMES, "response_format": "pcm"}


@dataclass
class Router:
    client: httpx.Client
    workers: dict[int, psutil.Process]  # by port

    def speak(self, **fields):
        return self.client.post("/v1/audio/speech", json=SHORT | fields)

    def outcome(self, reply):
        route = {"X-SGLang-Omni-Route-Worker": reply.headers[WORKER]}
        path = f"/v1/audio/speech/{reply.headers[SPEECH_ID]}"
        return self.client.get(path, headers=route).raise_for_status().json()

    def ports(self, **fields):
        """Which workers serve four such requests."""
        return {port_of(self.speak(**fields).raise_for_status()) for _ in range(4)}

    def health(self):
        return self.client.get("/health").json()

    def wait_for_voice_list(self):
        self.client.get("/v1/audio/voices").raise_for_status()
        wait_until(lambda: self.health()["voice_routing"]["registry_state"] == "ready")


def port_of(reply):
    return urlsplit(unquote(reply.headers[WORKER])).port


def two_free_ports():
    while True:
        first = free_port()
        if not any(c.laddr.port == first + 1 for c in psutil.net_connections("tcp")):
            return first


def documented_flags():
    return shlex.split(re.search(r"--policy[^`]*", MANUAL.read_text())[0].replace("\\", ""))


def documented_worker_config():
    return yaml.safe_load(re.search(r"```yaml([^`]*)", MANUAL.read_text())[1])


@pytest.fixture(scope="module")
def router(installed, endless, tmp_path_factory):
    folder = tmp_path_factory.mktemp("router")
    write_clip(folder / "voices" / "anna.wav").with_suffix(".txt").write_text("A quiet tone.")
    launcher = yaml.safe_load((installed.presets / "router.yaml").read_text())["launcher"]
    launcher |= {"model_path": str(endless), "worker_base_port": two_free_ports()}
    launcher["worker_gpu_ids"] = ["0", "1"]  # or the router imports torch to count them
    worker = documented_worker_config()
    worker["api"] |= {"api_key": KEY, "voices": {"dir": str(folder / "voices")}}
    (folder / "worker.yaml").write_text(yaml.safe_dump(worker))
    launcher["worker_extra_args"] += " --config worker.yaml --device cpu"
    # Later packets follow the clock, and other packets can round a sample differently.
    launcher["worker_extra_args"] += f" --tts_engine.factory.chunks.first_frames {FRAMES}"
    (folder / "router.yaml").write_text(yaml.safe_dump({"launcher": launcher}))
    port, log = free_port(), folder / "router.log"
    command = [installed.bin("sgl-omni-router-py"), "--launcher-config", folder / "router.yaml"]
    command += ["--host", "127.0.0.1", "--port", str(port), *documented_flags()]
    env = os.environ | installed.env | {"OMP_NUM_THREADS": "1", "SGLANG_OMNI_STRICT_PORT": "1"}
    env |= {"XDG_STATE_HOME": str(folder), "SPEAKER_SAMPLES_DIR": str(folder / "uploads")}
    with log.open("w") as output:
        process = psutil.Popen(command, cwd=folder, env=env, stdout=output, stderr=output)
    workers = {}
    try:
        ready = f"running on http://127.0.0.1:{port}"
        wait_until(lambda: process.poll() is not None or ready in log.read_text(), 600)
        assert process.poll() is None, log.read_text()[-6000:]
        for child in process.children():
            workers[int(child.cmdline()[child.cmdline().index("--port") + 1])] = child
        key = {"Authorization": f"Bearer {KEY}"}
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=key, timeout=120) as client:
            wait_until(lambda: client.get("/health").json()["healthy_workers"] == 2)
            yield Router(client, workers)
    finally:
        process.send_signal(signal.SIGINT)  # after SIGTERM it would leave its workers running
        with contextlib.suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
            process.wait(60)
        for worker in workers.values():
            if worker.is_running():
                os.killpg(worker.pid, signal.SIGKILL)


@pytest.mark.parametrize("stream", [False, True])
def test_requests_spread_and_each_outcome_is_found(router, stream):
    replies = [router.speak(stream=stream, seed=5).raise_for_status() for _ in range(2)]
    assert {port_of(reply) for reply in replies} == set(router.workers)
    assert replies[0].content == replies[1].content
    for reply in replies:
        assert len(reply.content) == FRAMES * FRAME_BYTES
        assert router.outcome(reply)["finish_reason"] == "length"


def test_the_workers_key_is_demanded_through_the_router(router):
    assert (
        httpx.post(router.client.base_url.join("/v1/audio/speech"), json=SHORT).status_code == 401
    )


def test_openai_model_names_reach_a_worker(router):
    reply = router.speak(model="tts-1", voice="alloy").raise_for_status()
    assert reply.headers["X-Sample-Rate"] == "24000"


def test_a_batch_and_a_websocket_session_pass_with_the_key(router):
    body = {"items": [{"input": "One."}, {"input": "Two."}], "max_new_tokens": FRAMES}
    batch = router.client.post("/v1/audio/speech/batch", json=body).raise_for_status().json()
    assert batch["succeeded"] == 2
    url = router.client.base_url.copy_with(scheme="ws", path="/v1/audio/speech/stream")
    key, audio = {"Authorization": f"Bearer {KEY}"}, b""
    with connect(str(url), additional_headers=key, proxy=None, open_timeout=120) as session:
        config = {"max_new_tokens": FRAMES, "response_format": "pcm"}
        session.send(json.dumps({"type": "session.config"} | config))
        session.send(json.dumps({"type": "input.text", "text": "Hello there."}))
        session.send(json.dumps({"type": "input.done"}))
        for message in session:
            audio += message if isinstance(message, bytes) else b""
    assert len(audio) == FRAMES * FRAME_BYTES


def test_a_voice_from_the_shared_folder_spreads(router):
    router.wait_for_voice_list()
    assert router.ports(voice="anna") == set(router.workers)


def test_an_uploaded_voice_stays_on_one_worker_and_can_be_cast_on_any(router, tmp_path):
    clip = write_clip(tmp_path / "ben.wav", 330).read_bytes()
    fields = {"name": "ben", "consent": "yes", "ref_text": "A higher tone."}
    upload = router.client.post("/v1/audio/voices", data=fields, files={"audio_sample": clip})
    upload.raise_for_status()
    router.wait_for_voice_list()
    assert router.ports(voice="ben") == {port_of(upload)}
    assert router.ports(voice="anna") == set(router.workers)
    # The router does not look into `references`, but workers on one host share their store.
    assert router.ports(references=[{"voice": "ben"}]) == set(router.workers)
    router.client.delete("/v1/audio/voices/ben").raise_for_status()
    assert {router.speak(voice="ben").status_code for _ in range(2)} == {400}


def test_a_take_continues_by_id_on_its_own_worker_and_by_codes_on_any(router):
    first = router.speak().raise_for_status()
    for _ in range(2):
        reply = router.speak(previous_takes=[{"id": first.headers[SPEECH_ID]}])
        if port_of(reply) == port_of(first):
            assert reply.status_code == 200
        else:
            assert reply.status_code == 400 and "vq_codes" in reply.text
    take = {"text": SHORT["input"], "vq_codes": router.outcome(first)["vq_codes"]}
    assert router.ports(previous_takes=[take]) == set(router.workers)


def test_killing_a_worker_fails_only_its_open_requests(router):
    """Last, since it leaves one worker."""
    frames, victim = 120, max(router.workers)
    body = SHORT | {"stream": True, "max_new_tokens": frames, "silence_guard": False}

    def finish(reply):
        try:
            return len(reply.read())
        except httpx.TransportError:
            return "broken"

    with contextlib.ExitStack() as stack:
        # Headers come with the first audio, so all four are under way.
        replies = [
            stack.enter_context(router.client.stream("POST", "/v1/audio/speech", json=body))
            for _ in range(4)
        ]
        os.killpg(router.workers[victim].pid, signal.SIGKILL)
        with ThreadPoolExecutor(4) as pool:
            ends = list(pool.map(finish, replies))
    assert {port_of(reply) for reply in replies} == set(router.workers)
    assert ends == ["broken" if port_of(r) == victim else frames * FRAME_BYTES for r in replies]
    assert router.ports() == router.ports(voice="anna") == set(router.workers) - {victim}
