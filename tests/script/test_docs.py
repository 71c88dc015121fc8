"""The examples of docs/voices-and-scripts.md and controls.md, as pasted but for the port."""

import re
import subprocess

import httpx
import numpy as np
import pytest
import soundfile

from sglang_drama3.script.settings import GuardSettings, ScriptSettings
from tests.script.scripted import write_clip
from tests.servers import ROOT

DOCS = (ROOT / "docs" / "voices-and-scripts.md").read_text()


def run_examples(page, server):
    """Returns the names that the Python examples define."""
    names = {}
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        code = code.replace("127.0.0.1:8000", f"127.0.0.1:{server.port}")
        if language == "python":
            exec(code, names)
        elif not code.startswith("sglang-drama3 serve"):  # test_server.py starts that one
            subprocess.run(["bash", "-ec", code], check=True)
    names["server"].close()
    return names


@pytest.mark.slow
def test_the_examples_of_controls(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_examples((ROOT / "docs" / "controls.md").read_text(), server)
    for name in ("train.wav", "monday.wav", "ferry.wav", "tuesday.mp3", "ferry.flac"):
        assert soundfile.info(name).duration > 0.4
    assert names["outcome"]["span"]["start_frame"] == 3
    assert "keeper" not in httpx.get(f"{server.url}/v1/audio/voices").text


@pytest.mark.slow
def test_examples(server, tmp_path, monkeypatch):
    write_clip(tmp_path / "anna.wav", "I am Anna.\n", 1)
    write_clip(tmp_path / "ben.wav", "I am Ben.\n", 2)
    monkeypatch.chdir(tmp_path)
    names = run_examples(DOCS, server)
    for name in ("morning", "evening", "door", "friday", "again", "story"):
        assert soundfile.info(f"{name}.wav").frames >= 10 * 2048
    assert (tmp_path / "story.pcm").stat().st_size >= 20 * 4096
    first, again = (np.frombuffer(names[n].content[44:], np.int16) for n in ("reply", "again"))
    assert np.abs(first.astype(int) - again).max() <= 1
    assert httpx.get(f"{server.url}/v1/audio/voices").text.count("anna") == 0


def test_the_tables_give_every_default():
    documented = dict(re.findall(r"^\| `(\w+)` \| (-?\d+) \|", DOCS, re.MULTILINE))
    defaults = ScriptSettings().model_dump(exclude={"guard"}) | GuardSettings().model_dump()
    assert {name: float(value) for name, value in documented.items()} == defaults


@pytest.mark.slow
def test_the_readmes_requests(server, tmp_path):
    readme = (ROOT / "README.md").read_text().replace(":8000", f":{server.port}")
    requests = "".join(re.findall(r"^```bash\n(curl.*?)^```", readme, re.MULTILINE | re.DOTALL))
    subprocess.run(["bash", "-ec", requests], cwd=tmp_path, check=True)
    httpx.delete(f"{server.url}/v1/audio/voices/anna").raise_for_status()
    assert soundfile.info(tmp_path / "live.mp3").duration > 0.2
