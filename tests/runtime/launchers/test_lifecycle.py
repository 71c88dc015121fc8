"""Disconnects, SIGTERM, and a stage that dies or hangs. Each test ends the server it starts."""

import os
import signal
import sys
import time

import httpx
import psutil
import pytest

from tests.runtime.launchers.speech import FRAME_BYTES, is_idle, open_stream
from tests.servers import start_server, wait_until

pytestmark = pytest.mark.slow


def workers(server):
    children = psutil.Process(server.process.pid).children()
    return [child for child in children if "spawn_main" in " ".join(child.cmdline())]


def health(server):
    try:
        return httpx.get(f"{server.url}/health").status_code
    except httpx.TransportError:
        return None


def test_a_disconnect_frees_its_slot_and_sigterm_to_the_group_drains(endless, tmp_path):
    with start_server(endless, log=tmp_path / "log") as server:
        with open_stream(server, max_new_tokens=2000) as reply:
            next(reply.iter_bytes())
        wait_until(lambda: is_idle(server))
        assert server.metrics()["aborts_total"] == 1

        stages = workers(server)
        with open_stream(server, max_new_tokens=150) as reply:
            packets = reply.iter_bytes()
            first = next(packets)
            os.killpg(server.process.pid, signal.SIGTERM)
            wait_until(lambda: health(server) != 200)
            assert len(first) + sum(map(len, packets)) == 150 * FRAME_BYTES
        assert server.process.wait(60) == 0, server.log_tail()
        assert len(stages) == 1 and not stages[0].is_running()


def test_a_dead_stage_breaks_open_streams_and_ends_the_server(endless, tmp_path):
    with start_server(endless, "--vocoder.process", "vocoder", log=tmp_path / "log") as server:
        stages = workers(server)
        with open_stream(server, max_new_tokens=2000) as reply:
            packets = reply.iter_bytes()
            next(packets)
            stages[-1].kill()
            with pytest.raises(httpx.TransportError):
                list(packets)
        assert health(server) != 200
        assert server.process.wait(60) == 1 and "died" in server.log_tail()
        assert len(stages) == 2 and not any(stage.is_running() for stage in stages)


def test_a_step_that_hangs_counts_as_a_dead_stage_and_idleness_does_not(endless, tmp_path):
    limit_s, hang = 8, tmp_path / "hang"
    command = [sys.executable, "-m", "tests.runtime.launchers.hanging_script", "serve"]
    options = {"log": tmp_path / "log", "command": command, "env": {"HANG_FILE": str(hang)}}
    with start_server(endless, "--hang_timeout_s", limit_s, **options) as server:
        stages = workers(server)
        time.sleep(1.5 * limit_s)
        assert health(server) == 200
        with open_stream(server, max_new_tokens=2000) as reply:
            packets = reply.iter_bytes()
            next(packets)
            hang.touch()
            with pytest.raises(httpx.RemoteProtocolError):
                list(packets)
        assert health(server) != 200
        assert server.process.wait(60) == 1
        assert "serve: a stage hung: engine call" in server.log_tail()
        assert len(stages) == 1 and not stages[0].is_running()
