"""Fish's and OpenAI's SDKs, and Pipecat's and LiveKit's plugins, with only the address changed."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.api.helpers import listen
from tests.api.scripted import FRAME, RATE
from tests.servers import ROOT

PYTHON = ROOT / "build" / "clients" / "bin" / "python"
PADDING_S = 0.06  # that mp3 adds to a file
OPUS_PACKET_S = 0.02

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PYTHON.exists(), reason="needs build/clients, which .ci/run installs"),
]


def run(*command, cwd=None):
    # No key, address or proxy of the developer's may lead a client elsewhere.
    environment = {name: os.environ[name] for name in ("HOME", "PATH") if name in os.environ}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=cwd)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@pytest.mark.parametrize("client", ["fish_sdk", "livekit", "openai", "pipecat"])
def test_a_client_plays_all_that_was_spoken_at_the_right_speed(server, client):
    program = Path(__file__).parent / "programs" / f"with_{client}.py"
    results = json.loads(run(PYTHON, program, server.url).splitlines()[-1])
    assert results
    for name, result in results.items():
        assert "error" not in result, f"{name}: {result['error']}"
        heard, served = result["heard"], result["served"]
        spoken = served.get("frames", 0) * FRAME / RATE
        assert (heard > 0) != name.endswith("refusal"), name
        if name.endswith("barge-in"):
            assert served["cancelled"] == 1 and heard < spoken, name
        else:
            # LiveKit's decoder drops the packet by which it recognises a stream.
            dropped = OPUS_PACKET_S if (client, name) == ("livekit", "fish websocket opus") else 0
            assert spoken - 0.005 <= heard + dropped <= spoken + PADDING_S, name
            assert served.keys() <= {"frames", "stop", "length"}, name


def test_the_manuals_examples_run_as_pasted(server, tmp_path):
    page = (ROOT / "docs" / "voice-agents.md").read_text()
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        command = [PYTHON, "-c"] if language == "python" else ["bash", "-ec"]
        run(*command, code.replace("127.0.0.1:8000", f"127.0.0.1:{server.port}"), cwd=tmp_path)
    for name in ("whole.mp3", "live.mp3"):
        assert listen((tmp_path / name).read_bytes())[2] == "mp3"
    assert (tmp_path / "hold.ulaw").stat().st_size
