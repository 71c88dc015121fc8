"""`speak` through SGLang-Omni's Python router, in front of two servers."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest

from tests.api.scripted import serve_scripted, wait_until
from tests.script.scripted import write_clip
from tests.servers import free_port


def workers_behind(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health").json()["healthy_workers"]


@pytest.mark.slow
def test_a_long_clip_is_read_by_every_worker(studio, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("sglang_drama3.speak.render.JOBS_PER_WORKER", 4)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    write_clip(Path("long.wav"), "A long clip.", 1, seconds=15)  # the router pins such a body
    with ExitStack() as stack:
        workers = [stack.enter_context(serve_scripted(checkpoint, tmp_path / n)) for n in "ab"]
        for worker in workers:
            studio.use(worker)
        port = free_port()
        command = [Path(sys.executable).with_name("sgl-omni-router-py"), "--host", "127.0.0.1"]
        command += ["--port", str(port), "--policy", "least_request"]
        command += ["--health-check-interval-secs", "1", "--worker-urls", *(w.url for w in workers)]
        router = stack.enter_context(subprocess.Popen(command))
        stack.callback(router.terminate)
        studio.url = f"http://127.0.0.1:{port}"
        wait_until(lambda: workers_behind(studio.url) == 2, 300)

        studio.held.add("Line")
        script = "".join(f"Line {n}.\n\n" for n in range(20))
        run = stack.enter_context(ThreadPoolExecutor()).submit(
            studio.speak, "--voice", "long.wav", script=script
        )
        stack.callback(studio.held.clear)
        wait_until(lambda: studio.running == 8 or run.done())
        metrics = [httpx.get(f"{worker.url}/metrics").text for worker in workers]
        studio.held.clear()
        assert run.result() == 0
    assert all("drama3_open_requests 4.0" in text for text in metrics)
    assert len({asked.voice for asked in studio.asked}) == 1
    assert len(studio.said) == 20
