"""A client of `/v1/audio/speech/stream`."""

import contextlib
import json

from websockets.sync.client import connect

from tests.api.helpers import SPEECH


def address(client, query=""):
    return f"ws://{client.base_url.netloc.decode()}{SPEECH}/stream{query}"


def send(socket, kind, **fields):
    socket.send(json.dumps({"type": kind} | fields))


def receive(socket):
    message = socket.recv(120)
    return {"type": "audio", "data": message} if isinstance(message, bytes) else json.loads(message)


def until(socket, kind):
    messages = [receive(socket)]
    while messages[-1]["type"] != kind:
        messages.append(receive(socket))
    return messages


def of(kind, messages):
    return [message for message in messages if message["type"] == kind]


@contextlib.contextmanager
def session(client, **config):
    key = {name: value for name, value in client.headers.items() if name == "authorization"}
    with connect(address(client), additional_headers=key, close_timeout=0.1) as socket:
        send(socket, "session.config", **config)
        socket.configured = receive(socket)
        assert socket.configured["type"] == "session.configured", socket.configured
        yield socket


def spoken(client, fragments, **config):
    with session(client, **config) as socket:
        for fragment in fragments:
            send(socket, "input.text", text=fragment)
        send(socket, "input.done")
        return until(socket, "session.done")


def sentences(messages):
    return [start["sentence_text"] for start in of("audio.start", messages)]


def heard_frames(take):
    """Of the references and earlier takes in its prompt."""
    return take.prompt.rows[:, 1:].any(axis=1).sum()
