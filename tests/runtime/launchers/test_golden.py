"""The golden greedy frames over HTTP, from a server that `launch_server(...)` started."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.runtime.launchers.speech import is_idle, speak
from tests.servers import start_server, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def split_server(tiny, tmp_path_factory):
    command = [sys.executable, "-m", "tests.runtime.launchers.launch_script"]
    log = tmp_path_factory.mktemp("golden") / "server.log"
    with start_server(tiny, log=log, command=command) as server:
        yield server


@pytest.fixture(scope="module")
def cases(golden):
    return json.loads((golden / "requests.json").read_text())["requests"]


def greedy(server, case, **options):
    def clips(key):
        return [{"text": clip["text"], "vq_codes": clip["codes"]} for clip in case[key]]

    return speak(
        server,
        input=case["text"],
        references=clips("references"),
        previous_takes=clips("previous_takes"),
        top_k=1,
        repetition_aware=False,
        max_new_tokens=case["greedy"]["max_frames"],
        **options,
    )


def test_greedy_frames_batched_and_cold_then_alone_and_cached(split_server, cases, golden):
    tensors = load_file(golden / "model.safetensors")
    with ThreadPoolExecutor(len(cases)) as pool:
        batched = list(pool.map(lambda case: greedy(split_server, case, stream=True), cases))
    for case, (streamed, cold) in zip(cases, batched, strict=True):
        whole, cached = greedy(split_server, case)
        name, finish = case["name"], case["greedy"]["finish"]
        for outcome in (cold, cached):
            assert outcome["vq_codes"] == tensors[f"{name}.greedy_frames"][:, 1:].T.tolist(), name
            assert outcome["finish_reason"] == {"eos": "stop", "length": "length"}[finish]
            assert outcome["usage"]["prompt_tokens"] == len(tensors[f"{name}.prompt_rows"])
        assert np.abs(streamed - whole).max() <= 1
        reference_frames = sum(len(clip["codes"][0]) for clip in case["references"])
        assert cached["usage"]["cached_tokens"] >= reference_frames
    wait_until(lambda: is_idle(split_server))


def test_admin_routes_can_pause_the_engine_once_enabled(split_server, cases):
    def post(path, **body):
        return httpx.post(f"{split_server.url}/{path}", json=body, timeout=60)

    assert post("pause_generation", mode="in_place").status_code == 200
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(greedy, split_server, cases[0])
        wait_until(lambda: split_server.metrics()["queued_takes"] == 1)
        assert post("model_info").status_code == 200
        assert post("continue_generation").status_code == 200
        assert len(reply.result()[0])
    assert "does not support" in post("update_weights_from_disk", model_path="other").text
