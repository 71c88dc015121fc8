"""Checkpoint resolution, against a mock hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

from sglang_drama3 import hub
from sglang_drama3.errors import CheckpointError
from sglang_drama3.synthetic.sizes import SIZES, model_config

COMMITS = {
    "main": "a" * 40,
    "v1": "b" * 40,
    "first": "e0a9218a".ljust(40, "0"),
    "retrained": "78e5ab79e49aa9a25abe8799eff2c4d73a1c3216",
}
CONFIG = model_config(SIZES["tiny"])


def files_of(repository, commit):
    config = CONFIG
    if repository == "acme/int4":
        config = CONFIG | {"quantization_config": {"quant_method": "drama3-int4"}}
    return {
        "config.json": json.dumps(config).encode(),
        "model.safetensors": f"weights of {commit}".encode(),
        "codec.pth": b"codec",
        "trailer.mp4": b"not needed",
    }


class MockHub(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = urlsplit(self.path).path.removeprefix("/api/models").strip("/").split("/")
        repository, action, revision = "/".join(parts[:2]), parts[2], parts[3]
        commit = COMMITS.get(revision, revision)
        if repository == "acme/gated":
            return self.answer(401, headers={"X-Error-Code": "GatedRepo"})
        if repository == "acme/missing":
            return self.answer(404, headers={"X-Error-Code": "RepoNotFound"})
        if commit not in COMMITS.values():
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = files_of(repository, commit)
        if action == "revision":
            siblings = [{"rfilename": name} for name in files]
            info = {"id": repository, "sha": commit, "siblings": siblings}
            return self.answer(200, json.dumps(info).encode())
        digests = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if action == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": digests[name]}
                for name, data in files.items()
            ]
            return self.answer(200, json.dumps(tree).encode())
        if self.command == "GET":
            self.server.fetched.append(parts[4])
        self.answer(200, files[parts[4]], {"X-Repo-Commit": commit, "ETag": digests[parts[4]]})

    do_HEAD = do_GET

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def mock_hub(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), MockHub)
    server.fetched = []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    yield server
    server.shutdown()
    server.server_close()


def test_a_folder_is_used_in_place(tmp_path):
    folder = tmp_path / "weights@home"
    folder.mkdir()
    assert hub.resolve(str(folder)) == folder


@pytest.mark.parametrize("path", ["/no/such", "./nothing", "drama-3", "a/b/c", __file__])
def test_a_wrong_path_is_not_taken_for_a_hub_id(mock_hub, path):
    with pytest.raises(CheckpointError, match="neither a folder nor a hub id"):
        hub.resolve(path)


def test_only_the_checkpoint_is_fetched_and_only_once(mock_hub, capsys):
    folder = hub.resolve("acme/tts")
    assert "Downloading" in capsys.readouterr().err
    assert hub.resolve("acme/tts") == folder
    assert sorted(mock_hub.fetched) == ["codec.pth", "config.json", "model.safetensors"]
    assert (folder / "codec.pth").read_bytes() == b"codec"


def test_a_revision_selects_its_own_weights(mock_hub):
    for suffix, revision in (("", "main"), ("@v1", "v1")):
        weights = hub.resolve(f"acme/tts{suffix}") / "model.safetensors"
        assert weights.read_text().endswith(COMMITS[revision])


def test_a_cached_checkpoint_resolves_offline(mock_hub, monkeypatch):
    folder = hub.resolve("acme/tts")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert hub.resolve("acme/tts") == folder
    with pytest.raises(CheckpointError, match="not in the local cache"):
        hub.resolve("acme/other")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("acme/gated", "accept its licence"),
        ("acme/missing", "no such repository"),
        ("acme/tts@v9", "no revision 'v9'"),
        ("acme/int4", "quant_method is 'drama3-int4'.*built-in backend"),
    ],
)
def test_a_refusal_comes_before_the_weights(mock_hub, model, message):
    with pytest.raises(CheckpointError, match=message):
        hub.resolve(model)
    assert set(mock_hub.fetched) <= {"config.json"}


@pytest.mark.parametrize("model", ["fishaudio/drama-3-int4", "FishAudio/Drama-3-INT4@v1"])
def test_the_int4_checkpoint_is_refused_by_name(mock_hub, model):
    with pytest.raises(CheckpointError, match=r"INT4.*built-in backend.*SGLANG_DRAMA3_DISABLE=1"):
        hub.resolve(model)
    assert mock_hub.fetched == []


@pytest.mark.parametrize(
    ("model", "warning"),
    [
        ("fishaudio/drama-3@retrained", None),
        ("acme/tts", None),
        ("fishaudio/drama-3@first", "is the first revision, e0a9218a, whose takes stall"),
        ("fishaudio/drama-3", "is at revision aaaaaaaa"),
    ],
)
def test_another_revision_is_served_with_a_warning_ahead_of_the_download(
    mock_hub, capsys, model, warning
):
    assert (hub.resolve(model) / "model.safetensors").exists()
    before = capsys.readouterr().err.partition("Downloading")[0]
    if warning is None:
        assert "Warning" not in before
    else:
        assert warning in before and f"fishaudio/drama-3@{COMMITS['retrained']}" in before


@pytest.mark.parametrize(
    ("name", "shards", "warned"),
    [("copy", 8, True), ("copy", 15, False), (COMMITS["first"], 1, True)],
)
def test_a_folder_of_the_first_revision_is_noticed(tmp_path, capsys, name, shards, warned):
    (folder := tmp_path / name).mkdir()
    for number in range(shards):
        (folder / f"model-{number}.safetensors").touch()
    assert hub.resolve(folder) == folder
    assert ("e0a9218a, whose takes stall" in capsys.readouterr().err) == warned


def test_a_full_disk_is_noticed_before_the_weights(mock_hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10))
    with pytest.warns(UserWarning), pytest.raises(CheckpointError, match="HF_HOME"):
        hub.resolve("acme/tts")
    assert mock_hub.fetched == ["config.json"]
