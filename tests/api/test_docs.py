"""The manual names all that the server takes, and api.md's examples work as pasted."""

import re
import subprocess

import pytest

from sglang_drama3.api.requests.models import Reference, SessionConfig
from sglang_drama3.api.settings import ApiSettings
from tests.api.helpers import listen
from tests.servers import ROOT

DOCS = (ROOT / "docs" / "api.md").read_text()
MANUAL = "".join(page.read_text() for page in ROOT.glob("docs/**/*.md"))


def test_every_route_field_and_setting_is_named(scripted):
    paths = scripted.client.get("/openapi.json").json()["paths"]
    names = {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods}
    for model in (SessionConfig, Reference):
        names |= {*model.model_fields, *model.spellings}
    names |= ApiSettings.model_fields.keys() - {"script", "voices"}
    assert {name for name in names if f"`{name}`" not in MANUAL} == set()


@pytest.mark.slow
def test_examples(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", DOCS, re.MULTILINE | re.DOTALL):
        code = code.replace("http://127.0.0.1:8000", server.url)
        if language == "python":
            exec(code, names)
        elif code.startswith("curl"):
            subprocess.run(["bash", "-ec", code], check=True)
    names["server"].close()
    for name in ("hello.wav", "hello.mp3", "line0.flac", "line1.flac"):
        samples, _, container = listen((tmp_path / name).read_bytes())
        assert len(samples) and name.endswith(container)
    assert (tmp_path / "phone.pcm").stat().st_size
