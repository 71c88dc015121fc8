import pytest

from tests.api.scripted import serve_scripted
from tests.script.scripted import write_clip
from tests.speak.studio import KEY, Studio


@pytest.fixture(scope="package")
def front(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("front")
    write_clip(folder / "ben.wav", "I am Ben.", 2)
    settings = {"voices": {"dir": str(folder)}, "api_key": KEY}
    with serve_scripted(checkpoint, folder / "store", **settings) as server:
        yield server


@pytest.fixture
def studio(front, checkpoint, tmp_path, monkeypatch, capsys):
    """In an empty folder with the clip `anna.wav`. The server has the stored voice `ben`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SGLANG_DRAMA3_API_KEY", f"{KEY}\n")  # as read from a file
    monkeypatch.setattr("sglang_drama3.speak.dispatch._FIRST_PAUSE_S", 0.005)
    write_clip(tmp_path / "anna.wav", "I am Anna.", 1)
    return Studio(checkpoint, capsys).use(front)
