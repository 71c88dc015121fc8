import httpx
import pytest

from sglang_drama3.prompt.builder import PromptBuilder
from tests.api.scripted import serve_scripted
from tests.script.scripted import ScriptedBackend, write_clip


@pytest.fixture(scope="session")
def builder(checkpoint):
    return PromptBuilder.load(checkpoint)


@pytest.fixture(scope="package")
def front(checkpoint, tmp_path_factory):
    """The web application, with the voice `anna`."""
    folder = tmp_path_factory.mktemp("front")
    write_clip(folder / "anna.wav", "I am Anna.", 1)
    settings = {"voices": {"dir": str(folder)}, "max_requests": 40}
    with (
        serve_scripted(checkpoint, folder / "store", **settings) as server,
        httpx.Client(base_url=server.url, timeout=300) as server.client,
    ):
        yield server


@pytest.fixture
def play(front, builder, monkeypatch):
    """Puts a backend that follows these patterns behind `front`."""

    def start(*script):
        backend = ScriptedBackend(builder, script)
        monkeypatch.setattr(front.backend, "generate", backend.generate)
        monkeypatch.setattr(front.backend, "decode", backend.decode)
        return backend

    return start
