"""Clips to send, and ways to look at what comes back."""

import base64
import contextlib
import io
import json
import socket

import av
import numpy as np
import soundfile
from prometheus_client.parser import text_string_to_metric_families

from tests.api.scripted import RATE

SPEECH = "/v1/audio/speech"
VOICES = "/v1/audio/voices"
LINE = "Hello there, how are you?"
# Many chunks, so it outlasts any socket buffer.
LONG_TEXT = "This sentence is here only to make the passage a little longer than it was. " * 1000


def speak(client, **fields):
    return client.post(SPEECH, json={"input": LINE} | fields)


def outcome(client, reply):
    found = client.get(f"{SPEECH}/{reply.headers['x-sglang-omni-speech-id']}")
    return found.raise_for_status().json()


def assert_refused(reply, field, status=400):
    """A short JSON error that names the field. Returns its message."""
    assert reply.status_code == status, reply.text[:300]
    assert len(reply.content) < 1000
    error = reply.json()["error"]
    assert error["param"] == field
    return error["message"]


def codes(frames=8, fill=1):
    return [[fill] * frames for _ in range(10)]


def sine(seconds=0.5, rate=RATE, pitch=300.0):
    return 0.3 * np.sin(2 * np.pi * pitch / rate * np.arange(round(seconds * rate)))


def sound_file(samples=None, rate=RATE, container="WAV", subtype=None):
    buffer = io.BytesIO()
    samples = sine(rate=rate) if samples is None else samples
    soundfile.write(buffer, samples, rate, format=container, subtype=subtype)
    return buffer.getvalue()


def compressed(container, codec, samples=None, rate=48000, layout="mono"):
    samples = (sine(rate=rate) if samples is None else samples).astype(np.float32)
    buffer = io.BytesIO()
    with av.open(buffer, "w", container) as file:
        stream = file.add_stream(codec, rate=rate, layout=layout)
        planes = np.tile(samples, (av.AudioLayout(layout).nb_channels, 1))
        frame = av.AudioFrame.from_ndarray(planes, format="fltp", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    return buffer.getvalue()


def amr(pattern, wide=False):
    """An AMR file, built frame by frame since PyAV cannot encode one. Each frame lasts 20 ms.

    `#` is a frame of sound. A pause is coded as `~`, which describes the background noise, and
    `.`, which holds no data.
    """
    magic, sound, noise = (
        (b"#!AMR-WB\n", (2, 32), (9, 5)) if wide else (b"#!AMR\n", (7, 31), (8, 5))
    )
    frames = ({"#": sound, "~": noise, ".": (15, 0)}[mark] for mark in pattern)  # (type, bytes)
    return magic + b"".join(bytes([kind << 3 | 4]) + b"\x55" * size for kind, size in frames)


def remuxed(data, container):
    buffer = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(buffer, "w", container) as file:
        stream = file.add_stream_from_template(source.streams.audio[0], opaque=True)
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                file.mux(packet)
    return buffer.getvalue()


def b64(data):
    return base64.b64encode(data).decode()


def data_uri(data, media_type="audio/wav"):
    return f"data:{media_type};base64,{b64(data)}"


def listen(data):
    """(samples in -1..1, rate, FFmpeg's name for the container)."""
    with av.open(io.BytesIO(data)) as file:
        convert = av.AudioResampler(format="flt")
        frames = [out for frame in file.decode(audio=0) for out in convert.resample(frame)]
        samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
        return samples, frames[0].sample_rate, file.format.name


def pitch(samples, rate):
    spectrum = np.abs(np.fft.rfft(samples * np.hanning(len(samples))))
    return spectrum.argmax() * rate / len(samples)


def events(lines):
    return [json.loads(line.removeprefix("data: ")) for line in lines if line]


def metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").raise_for_status().text)
    samples = (sample for family in families for sample in family.samples)
    values = [s.value for s in samples if s.name == f"drama3_{name}" and s.labels == labels]
    return values[0] if values else None


def upload(client, name, data=None, filename="clip.wav", media_type="audio/wav", **fields):
    form = {"name": name, "consent": "on file", "ref_text": "A short clip."} | fields
    return client.post(
        VOICES,
        data={key: value for key, value in form.items() if value is not None},
        files={"audio_sample": (filename, sound_file() if data is None else data, media_type)},
    )


@contextlib.contextmanager
def raw_request(client, body, path=SPEECH, length=None, version="1.1", kind=None):
    """A socket that has sent a POST, and takes only a few kilobytes until it is read."""
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    lines = [f"POST {path} HTTP/{version}", "Host: test", f"Content-Length: {length or len(body)}"]
    if kind:
        lines.append(f"Content-Type: {kind}")
    if key := client.headers.get("authorization"):
        lines.append(f"Authorization: {key}")
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(120)
        connection.connect((client.base_url.host, client.base_url.port))
        connection.sendall("\r\n".join([*lines, "", ""]).encode() + body)
        yield connection
