"""Under a path prefix, and behind a real nginx with the manual's config."""

import json
import os
import re
import shutil
import socket
import subprocess

import httpx
import numpy as np
import pytest
from websockets.sync.client import connect

from tests.api.helpers import LINE, SPEECH, VOICES, sine, sound_file, speak, upload
from tests.api.scripted import serve_scripted, tone, wait_until
from tests.servers import ROOT, free_port

KEY = "s3cr3t-w0rd"
NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
behind_nginx = [pytest.mark.slow, pytest.mark.skipif(not NGINX, reason="needs nginx")]


@pytest.mark.parametrize(
    ("prefix", "sent"), [("/tts", ""), ("/tts/", "/tts"), ("/a/b", "/a/b"), ("/v1", "")]
)
def test_a_proxy_may_strip_the_prefix_or_leave_it(start, prefix, sent):
    client = start(root_path=prefix, api_key=KEY).client
    assert client.get(f"{sent}/health").status_code == client.get(f"{sent}/").status_code == 200
    assert client.get(sent + VOICES).status_code == 401
    client.headers["Authorization"] = f"Bearer {KEY}"
    assert client.get(sent + VOICES).status_code == 200
    assert f"'{prefix.rstrip('/')}/openapi.json'" in client.get(f"{sent}/docs").text


@pytest.fixture(scope="module", params=[pytest.param("nginx", marks=behind_nginx)])
def _proxied(checkpoint, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("nginx"), free_port()
    site = re.search(r"```nginx([^`]*)", (ROOT / "docs/deployment.md").read_text())[1]
    with serve_scripted(checkpoint, folder / "store", root_path="/tts", api_key=KEY) as server:
        site = site.replace("8080", f"127.0.0.1:{port}").replace(":8000/", f":{server.port}/")
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        scratch = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
        (folder / "nginx.conf").write_text(
            "daemon off; master_process off; pid nginx.pid; events {}"
            f"http {{ access_log off; {scratch} {site.replace('/var/log/nginx/', '')} }}"
        )
        command = [NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
        server.url, server.log = f"http://127.0.0.1:{port}/tts", folder / "drama3.log"
        bearer = {"Authorization": f"Bearer {KEY}"}
        with (
            subprocess.Popen(command) as nginx,
            httpx.Client(base_url=server.url, headers=bearer, timeout=60) as server.client,
        ):
            try:
                wait_until(lambda: is_listening(port))
                yield server
            finally:
                nginx.terminate()


@pytest.fixture
def proxied(_proxied):
    _proxied.backend.reset()
    return _proxied


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_the_docs_load_their_schema_and_call_the_right_place(proxied):
    client = proxied.client
    path = re.search(r"url: '(.*?)'", client.get("/docs").text)[1]
    schema = client.get(client.base_url.join(path)).raise_for_status().json()
    assert schema["servers"] == [{"url": "/tts"}] and SPEECH in schema["paths"]
    assert client.get("/v1/models/").headers["location"] == f"{proxied.url}/v1/models"
    assert httpx.head(f"{proxied.url}/health").status_code == 200


def test_files_pass_both_ways(proxied):
    own_page = {"Origin": proxied.url.removesuffix("/tts")}
    upload(proxied.client, "anna", sound_file(sine(30))).raise_for_status()
    reply = speak(proxied.client, voice="anna", response_format="pcm")
    assert np.array_equal(np.frombuffer(reply.content, "<i2"), tone(24))
    proxied.client.delete(f"{VOICES}/anna", headers=own_page).raise_for_status()


@pytest.mark.parametrize("delivery", [{"stream": True}, {"stream_format": "sse"}])
def test_a_stream_arrives_before_it_ends_and_a_hang_up_gets_through(proxied, delivery):
    proxied.backend.script.hold_at = 4
    with proxied.client.stream("POST", SPEECH, json={"input": LINE} | delivery) as reply:
        assert next(reply.raise_for_status().iter_bytes())
    wait_until(lambda: proxied.backend.running == 0)


def test_a_stream_that_fails_does_not_look_complete(proxied):
    proxied.backend.script.fail_at = 8
    with pytest.raises(httpx.RemoteProtocolError):
        speak(proxied.client, stream=True)


def test_a_session_works_and_its_key_is_not_logged(proxied):
    with connect(f"ws{proxied.url[4:]}{SPEECH}/stream?api_key={KEY}") as session:
        session.send(json.dumps({"type": "session.config", "stream_audio": True}))
        session.send(json.dumps({"type": "input.text", "text": LINE}))
        session.send(json.dumps({"type": "input.done"}))
        audio = b"".join(message for message in session if isinstance(message, bytes))
    assert audio == tone(24).tobytes()
    wait_until(lambda: "/stream 101" in proxied.log.read_text())
    assert KEY not in proxied.log.read_text()
