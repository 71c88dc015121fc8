"""How a reference gets to the server: inline, or by a path or URL that the operator allows."""

import base64
import contextlib
import http.server
import os
import textwrap
import threading

import numpy as np
import pytest

from sglang_drama3.api.requests.media import is_public
from tests.api.helpers import (
    assert_refused,
    b64,
    compressed,
    data_uri,
    metric,
    outcome,
    sine,
    sound_file,
    speak,
)
from tests.api.scripted import FRAME, RATE

ENCODE = "/v1/audio/encode"
CLIP = sound_file(sine()[:-2])  # its base64 needs padding


def encoded(client, audio):
    return client.post(ENCODE, json={"audio": audio}).raise_for_status().json()["vq_codes"]


@pytest.fixture
def host():
    """A web server on loopback that records what it is asked for."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def setup(self):
            mock.connections += 1
            super().setup()

        def do_GET(self):
            mock.paths.append(self.path)
            moved = {"/moved": "/clip", "/loop": "/loop", "/away": f"http://localhost:{port}/clip"}
            self.send_response(302 if self.path in moved else 404 if self.path == "/none" else 200)
            self.send_header("Location", moved.get(self.path, ""))
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(CLIP * (30 if self.path == "/large" else self.path == "/clip"))

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as mock:
        port = mock.server_port
        mock.connections, mock.paths, mock.url = 0, [], f"http://127.0.0.1:{port}"
        threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
        yield mock
        mock.shutdown()


def test_base64_is_read_however_it_is_dressed(client):
    plain = b64(CLIP)
    forms = [
        plain,
        plain.rstrip("="),
        base64.urlsafe_b64encode(CLIP).decode(),
        "\r\n".join(textwrap.wrap(plain, 76)) + "\n",
        *(data_uri(CLIP, kind) for kind in ("", "application/octet-stream")),
        data_uri(CLIP, "video/webm;codecs=vp8,opus"),
    ]
    expected = encoded(client, data_uri(CLIP))
    assert plain.endswith("=")
    assert np.shape(expected) == (10, -(-len(sine()) // FRAME))
    for form in forms:
        assert encoded(client, form) == expected


def test_audio_and_its_codes_give_the_same_take(client):
    fields = {"seed": 1, "max_new_tokens": 3}
    forms = [
        {"ref_audio_codes": encoded(client, b64(CLIP)), "ref_text": "Hi."},
        {"ref_audio": b64(CLIP), "ref_text": "Hi."},
        {"references": [{"data": b64(CLIP), "media_type": "audio/wav", "text": "Hi."}]},
        {"references": [{"audio_path": data_uri(CLIP), "text": "Hi."}]},
    ]
    takes = [outcome(client, speak(client, **fields, **form)) for form in forms]
    assert len({(str(take["vq_codes"]), take["usage"]["prompt_tokens"]) for take in takes}) == 1


def test_other_containers_and_rates_work_without_a_transcript(client):
    for data in (compressed("ipod", "aac"), sound_file(rate=44056)):
        assert speak(client, ref_audio=b64(data), max_new_tokens=3).status_code == 200


def test_the_encode_route_also_takes_a_file(client):
    reply = client.post(ENCODE, files={"audio_sample": CLIP}).json()
    assert reply["vq_codes"] == encoded(client, b64(CLIP))
    assert (reply["frames"], reply["duration_s"]) == (len(reply["vq_codes"][0]), 0.5)
    assert_refused(client.post(ENCODE, json={}), "audio")


def test_a_clip_is_judged_by_its_length_not_its_size(client):
    data = sound_file(np.tile(sine(40, 48000)[:, None], 2), 48000, subtype="PCM_24")
    assert len(data) > 10 << 20
    assert speak(client, ref_audio=data_uri(data), max_new_tokens=3).status_code == 200


@pytest.mark.parametrize(
    "audio",
    [
        "",
        "data:audio/wav,RIFF",
        "data:audio/wav;base64,%%%%",
        "é" * 300_000,
        b64(bytes(200_000)),
        b64(sound_file(np.zeros(RATE))),
        b64(sound_file(np.full(RATE, np.nan), subtype="FLOAT")),
        b64(sound_file(np.array([0.5]))),
        b64(sound_file(sine() * 32768, subtype="FLOAT")),
        b64(CLIP[:24] + bytes(4) + CLIP[28:]),
        b64(sound_file(sine(61, 8000), 8000, "FLAC")),
        "http://[",
    ],
    ids=range(12),
)
def test_bad_audio_gets_a_short_refusal(client, audio):
    assert_refused(speak(client, ref_audio=audio), "ref_audio")


def test_lengths_are_added_up_before_anything_is_encoded(client):
    minute, before = b64(sound_file(sine(59, 4000), 4000)), metric(client, "encodes_total")
    assert_refused(speak(client, references=[{"audio": minute}] * 16), "references[6]")
    assert (metric(client, "encodes_total"), metric(client, "pending_encodes") or 0) == (before, 0)


def test_a_clip_is_encoded_once(client):
    audio, before = b64(sound_file(sine(pitch=123))), metric(client, "encodes_total")
    for _ in range(2):
        speak(client, references=[{"audio": audio}] * 2, max_new_tokens=3).raise_for_status()
    assert metric(client, "encodes_total") == before + 1


def test_paths_are_off_by_default_and_all_fail_alike(client, clips):
    paths = [clips / "anna.wav", (clips / "anna.wav").as_uri(), clips, clips / "none", "anna.wav"]
    messages = {assert_refused(speak(client, ref_audio=str(path)), "ref_audio") for path in paths}
    assert len(messages) == 1
    assert "allowed_media_paths" in messages.pop()


def test_an_allowed_path_equals_the_same_bytes_inline(strict, clips):
    path = clips / "anna.wav"
    inline = encoded(strict, b64(path.read_bytes()))
    assert encoded(strict, str(path)) == encoded(strict, path.as_uri()) == inline
    assert speak(strict, references=[{"audio_path": str(path)}], max_new_tokens=3).is_success


def test_paths_are_confined_and_all_fail_alike(strict, clips, tmp_path):
    outside = clips.with_name("clips-private")
    outside.mkdir(exist_ok=True)
    (outside / "secret.wav").write_bytes(CLIP)
    inside = clips / tmp_path.name
    inside.mkdir()
    (inside / "link").symlink_to(outside / "secret.wav")
    (inside / "loop").symlink_to(inside / "loop")
    (inside / "large").write_bytes(bytes(2 << 20))
    os.mkfifo(inside / "pipe")
    paths = [outside / "secret.wav", clips / ".." / outside.name / "secret.wav", inside]
    paths += [inside / name for name in ("link", "loop", "large", "pipe", "none", "nul\0.wav")]
    messages = {assert_refused(speak(strict, ref_audio=str(path)), "ref_audio") for path in paths}
    assert len(messages) == 1


def test_an_allowed_folder_may_be_a_pattern_that_matches_later(start, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    client = start(allowed_media_paths=["$TMPDIR/seedtts_*"]).client
    for name, status in (("seedtts_en_1/wavs", 200), ("other/seedtts_en_1", 400)):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "a.wav").write_bytes(CLIP)
        assert speak(client, ref_audio=str(tmp_path / name / "a.wav")).status_code == status


def test_a_blank_folder_opens_nothing(start, clips, monkeypatch):
    monkeypatch.chdir(clips)
    monkeypatch.setenv("CLIPS", "")
    client = start(allowed_media_paths=["", "$CLIPS"]).client
    assert_refused(speak(client, ref_audio=str(clips / "anna.wav")), "ref_audio")


def test_urls_are_off_by_default(client, host):
    message = assert_refused(speak(client, ref_audio=f"{host.url}/clip"), "ref_audio")
    assert "allowed_media_domains" in message
    assert host.connections == 0


def test_a_listed_host_is_fetched_within_limits(strict, host):
    assert encoded(strict, f"{host.url}/moved") == encoded(strict, b64(CLIP))
    host.paths.clear()
    urls = [f"{host.url}/{path}" for path in ("none", "large", "loop", "away")] + ["http://["]
    assert len({assert_refused(speak(strict, ref_audio=url), "ref_audio") for url in urls}) == 1
    assert "/clip" not in host.paths  # the redirect to a host that is not listed


def test_a_wildcard_does_not_reach_private_addresses(start, host):
    client = start(allowed_media_domains=["*"]).client
    for url in (host.url, host.url.replace("127.0.0.1", "localhost")):
        assert_refused(speak(client, ref_audio=f"{url}/clip"), "ref_audio")
    assert host.connections == 0


def test_which_addresses_count_as_public():
    private = ["127.0.0.1", "10.1.2.3", "169.254.0.1", "100.64.0.1", "0.0.0.0", "224.0.0.1"]
    private += ["::1", "fd00::1", "::ffff:10.1.2.3", "64:ff9b::a01:203", "2130706433"]
    assert not any(map(is_public, private))
    assert all(map(is_public, ["93.184.216.34", "2606:2800:220:1::1"]))
