"""The `sglang-drama3` command, up to the point where it would launch a server."""

import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest

from sglang_drama3.cli import presets
from sglang_drama3.cli.main import main
from sglang_drama3.model.config import ModelConfig
from sglang_drama3.runtime.launchers import command as launch


@pytest.fixture
def launched(monkeypatch):
    seen = SimpleNamespace()

    def serve(model_path, device, host, port, api, flags):
        vars(seen).update(model=model_path, device=device, place=(host, port), api=api, flags=flags)
        seen.config = ModelConfig.load(model_path) if isinstance(model_path, Path) else None

    monkeypatch.setattr(launch, "serve", serve)
    return seen


def status(line):
    try:
        return main(shlex.split(line))
    except SystemExit as stop:
        return stop.code


def test_the_default_is_loopback_and_leaves_all_else_to_the_config(launched):
    assert status("serve") == 0
    assert launched.place == ("127.0.0.1", 8000)
    assert (launched.model, launched.device, launched.api, launched.flags) == (None, None, {}, [])


def test_api_flags_become_settings_and_dotted_flags_pass_on(launched):
    line = "serve --api-key k --voices-dir cast --voice-map alloy=anna ash=ben --no-access-log"
    assert status(f"{line} --config drama3_split --vocoder.gpu 1") == 0
    assert launched.api == {
        "api_key": "k",
        "voices": {"dir": "cast"},
        "voice_map": {"alloy": "anna", "ash": "ben"},
        "access_log": False,
    }
    preset = str(presets.FOLDER / "drama3_split.yaml")
    assert launched.flags == ["--config", preset, "--vocoder.gpu", "1"]


@pytest.mark.parametrize("way", ["file", "dotted", "flag", "variable"])
def test_the_demo_keeps_the_store_that_its_user_chose(launched, monkeypatch, tmp_path, way):
    config = tmp_path / "config.yaml"
    config.write_text("config_cls: Drama3ServerConfig\ndevice: cuda\napi: {voices: {store_dir: a}}")
    if way == "variable":
        monkeypatch.setenv("SPEAKER_SAMPLES_DIR", "a")
    flags = {"file": f"--config {config}", "dotted": "--api.voices.store_dir a"}
    flags |= {"flag": "--voices-store-dir a", "variable": ""}
    assert status(f"serve --demo {flags[way]}") == 0
    assert launched.api == ({"voices": {"store_dir": "a"}} if way == "flag" else {})
    assert launched.device == (None if way == "file" else "cpu")


def test_the_demo_warns_of_noise_and_leaves_nothing_behind(launched, capsys):
    assert status("serve --demo") == 0
    assert "the audio is noise" in capsys.readouterr().err
    assert launched.device == "cpu" and launched.config and not launched.model.exists()
    assert Path(launched.api["voices"]["store_dir"]).parent == launched.model.parent


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sing", "invalid choice"),
        ("serve --port 70000", "1 to 65535"),
        ("serve --demo --model-path x", "not allowed with"),
        ("serve --config b300", "drama3_b300"),
        ("serve --max-requests 0", "max_requests"),
        ("serve --api-key ''", "api_key"),
        ("serve --voice-map alloy", "KEY=VALUE"),
    ],
)
def test_a_mistake_is_named_and_nothing_starts(launched, capsys, line, message):
    assert status(line) in (1, 2)
    assert message in capsys.readouterr().err and not vars(launched)


@pytest.mark.parametrize("command", ["serve", "speak", "verify", "tune"])
def test_each_command_has_help(command, capsys):
    assert status(f"{command} --help") == 0
    assert f"usage: sglang-drama3 {command}" in capsys.readouterr().out
