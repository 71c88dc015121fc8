"""Where the key comes from, and what YAML makes of it."""

import sys
from pathlib import Path

import httpx
import pytest
from sglang_omni.cli import app as sgl_omni
from typer.testing import CliRunner
from websockets.sync.client import connect

from sglang_drama3.api.key import KEY_VARIABLE
from sglang_drama3.api.settings import ApiSettings
from sglang_drama3.runtime.config import Drama3ServerConfig
from sglang_drama3.runtime.launchers import server
from sglang_drama3.runtime.launchers.command import load_config
from tests.servers import start_server

KEY = "s3cr3t-w0rd"


@pytest.fixture
def config_with(tmp_path):
    def write(key):
        path = tmp_path / "config.yaml"
        path.write_text(f"config_cls: Drama3ServerConfig\napi:\n  api_key: {key}\n")
        return path

    return write


@pytest.mark.parametrize(
    "typed",
    ["", "''", "' '", "~", "none", "no", "on", "0123", "1_000", "12:30", "1.50", "2027-01-01"]
    + [f"{mark}{KEY}" for mark in "#&*!@"]
    + [f"!!{kind} {KEY}" for kind in ("int", "float", "bool", "timestamp")]
    + [f"[{KEY}]", "2027-13-45", "0x_"],
)
def test_a_key_that_yaml_misreads_stops_start_up(config_with, typed):
    with pytest.raises(ValueError, match=r"api_key|not valid YAML") as refusal:
        load_config(config_with(typed), [])
    assert KEY not in str(refusal.value)


@pytest.mark.parametrize("key", ["0123", "no", "1.50", f"*{KEY}"])
def test_a_key_in_quotes_or_in_a_flag_is_kept_as_typed(config_with, key):
    assert load_config(config_with(f"'{key}'"), []).api.api_key == key
    assert load_config(config_with("other"), ["--api.api_key", key]).api.api_key == key


def test_a_flag_without_its_value_does_not_expose_the_key_after_it():
    with pytest.raises(ValueError, match=r"one value: --api\.access_log") as refusal:
        load_config(None, ["--api.access_log", "--api.api_key", KEY])
    assert KEY not in str(refusal.value)


def test_a_program_may_say_that_there_is_no_key():
    assert Drama3ServerConfig(api={"api_key": None}).api.api_key is None


@pytest.mark.parametrize(
    "command",
    [
        "resolve",
        "resolve --show diff",
        "resolve --show provenance",
        "explain",
        "explain api.api_key",
        f"resolve --api.api_key {KEY}1 --api.api_key {KEY}2",
    ],
)
def test_upstreams_commands_print_no_key(config_with, command):
    load_config(None, [])  # registers our class
    result = CliRunner().invoke(
        sgl_omni, ["config", *command.split(), "--config", config_with(KEY)]
    )
    assert "<hidden>" in result.output and KEY not in result.output


@pytest.mark.parametrize("typed", [f"*{KEY}", f"!{KEY}", f"!{KEY}!x", f"!!int {KEY}"])
def test_upstreams_commands_do_not_repeat_a_key_that_is_no_yaml(config_with, typed):
    result = CliRunner().invoke(sgl_omni, ["config", "resolve", "--config", config_with(typed)])
    told = f"{result.output} {result.exception}"
    assert result.exit_code and "quotes" in told and KEY not in told


@pytest.mark.parametrize(
    ("host", "configured", "variable", "key", "warnings"),
    [
        ("0.0.0.0", None, KEY, KEY, 0),
        ("0.0.0.0", "from-file", KEY, "from-file", 0),
        ("0.0.0.0", None, None, None, 1),
        ("::", None, None, None, 1),
        ("localhost", None, None, None, 0),
        ("::1", None, None, None, 0),
    ],
)
def test_the_variable_comes_last_and_an_open_server_warns(
    monkeypatch, caplog, host, configured, variable, key, warnings
):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    if variable:
        monkeypatch.setenv(KEY_VARIABLE, variable)
    assert server._with_key(ApiSettings(api_key=configured), host).api_key == key
    assert caplog.text.count("with no API key") == warnings


async def test_an_empty_variable_stops_start_up(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "")
    with pytest.raises(ValueError, match=f"{KEY_VARIABLE} is empty"):
        await server.run_server(Drama3ServerConfig())


@pytest.mark.slow
def test_the_stock_launcher_takes_the_variable_and_logs_no_key(checkpoint, tmp_path):
    command = [Path(sys.executable).with_name("sgl-omni"), "serve"]
    flags = ["--log-level", "debug", "--api.access_log", "true"]
    options = {"log": tmp_path / "log", "command": command, "env": {KEY_VARIABLE: KEY}}
    with start_server(checkpoint, *flags, **options) as running:
        url, bearer = f"{running.url}/v1/models", {"Authorization": f"Bearer {KEY}"}
        assert httpx.get(url).status_code == 401
        assert httpx.get(url, headers=bearer).status_code == 200
        with connect(f"ws://127.0.0.1:{running.port}/v1/audio/speech/stream?api_key={KEY}"):
            pass
    log = running.log.read_text()
    assert "stream?<hidden>" in log and KEY not in log
