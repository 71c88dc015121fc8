"""Starts real servers on the CPU, on loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import httpx

ROOT = Path(__file__).resolve().parents[1]
OUR_COMMAND = (sys.executable, "-m", "sglang_drama3", "serve")
READY_TIMEOUT_S = 600


@dataclass
class Server:
    port: int
    process: subprocess.Popen
    log: Path

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def metrics(self):
        """The samples of /metrics that have no label, without their `drama3_` prefix."""
        lines = httpx.get(f"{self.url}/metrics", timeout=60).raise_for_status().text.splitlines()
        pairs = (line.split() for line in lines if line.startswith("drama3_") and "{" not in line)
        return {name.removeprefix("drama3_"): float(value) for name, value in pairs}

    def log_tail(self):
        return self.log.read_text(errors="replace")[-6000:]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, timeout_s=60):
    """Polls until `condition()` is true, and returns that value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {timeout_s} s"
        time.sleep(0.02)
    return value


@contextlib.contextmanager
def start_server(model, *flags, log, command=None, env=None):
    """Runs `command` (ours by default) in a process group of its own, until /health is 200.

    Uploaded voices are stored beside `log`.
    """
    port, log = free_port(), Path(log)
    arguments = [*(command or OUR_COMMAND), "--model-path", model, "--device", "cpu"]
    arguments += ["--host", "127.0.0.1", "--port", port, *flags]
    environment = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "PYTHONUNBUFFERED": "1",
        "SGLANG_OMNI_STRICT_PORT": "1",
        "SPEAKER_SAMPLES_DIR": str(log.with_suffix(".voices")),
        **(env or {}),
    }
    with log.open("wb") as output:
        process = subprocess.Popen(
            [str(argument) for argument in arguments],
            stdout=output,
            stderr=subprocess.STDOUT,
            cwd=ROOT,
            env=environment,
            start_new_session=True,
        )
    server = Server(port, process, log)
    try:
        wait_until(lambda: _is_ready(server), READY_TIMEOUT_S)
        yield server
    finally:
        _stop(process)


def _is_ready(server):
    assert server.process.poll() is None, f"the server exited:\n{server.log_tail()}"
    try:
        with socket.create_connection(("127.0.0.1", server.port), timeout=5):
            return httpx.get(f"{server.url}/health", timeout=5).status_code == 200
    except (OSError, httpx.TransportError):
        return False


def _stop(process):
    if process.poll() is not None:
        return
    process.terminate()
    try:
        process.wait(30)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
