"""The requests of the soak. Each kind asserts what its caller should see."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp
import msgpack
import numpy as np

from benchmarks.soak_caller import AUDITION, SPEECH, TRANSCRIPT, VOICES, Caller, b64

_FRAME_BYTES = 4096
_MSGPACK = {"Content-Type": "application/msgpack"}


async def stream_with_codes(caller: Caller) -> None:
    audio, outcome = await caller.speak(stream=True, references=[caller.reference()])
    assert len(audio) == outcome["usage"]["completion_tokens"] * _FRAME_BYTES


async def file_with_audio(caller: Caller) -> None:
    audio, outcome = await caller.speak(ref_audio=b64(caller.clip()), ref_text=caller.text())
    assert len(audio) == 44 + outcome["usage"]["completion_tokens"] * _FRAME_BYTES


async def known_voice(caller: Caller) -> None:
    voice, cast = caller.member(), caller.cast
    sound = caller.rng.choice(({"vq_codes": cast.codes[voice]}, {"audio": b64(cast.clips[voice])}))
    _, outcome = await caller.speak(
        **AUDITION,
        references=[{"text": TRANSCRIPT} | sound],
        stream=caller.rng.random() < 0.5,
        priority=caller.rng.choice(("live", "bulk")),
    )
    cast.check(voice, outcome)


async def converted(caller: Caller) -> None:
    name = caller.format()
    await caller.speak(
        response_format=name,
        sample_rate=8000 if name.endswith("law") else caller.rng.choice((8000, 24_000, 48_000)),
        speed=caller.rng.uniform(0.5, 2) if caller.ffmpeg else 1,
        volume=caller.rng.uniform(-6, 6),
        stream=caller.rng.random() < 0.5,
    )


async def openai_events(caller: Caller) -> None:
    fields = {"model": "gpt-4o-mini-tts", "voice": "ash", "instructions": "Speak <|voice|> softly"}
    events, _ = await caller.speak(**fields, stream_format="sse", response_format="pcm")
    assert b'"speech.audio.done"' in events.split(b"data: ")[-1]


async def controls(caller: Caller) -> None:
    _, outcome = await caller.speak(
        input=f"**{caller.text()}**",
        text_format="markdown",
        language="French",
        duration_seconds=0.5,
        epsilon_cutoff=0.001,
    )
    (chunk,) = outcome["chunks"]
    assert chunk["text"].endswith(". [language: fr] [audio tokens: 11]"), chunk


async def long_text(caller: Caller) -> None:
    text = caller.text(16)
    audio, outcome = await caller.speak(
        input=text,
        max_new_tokens=4,
        stream=caller.rng.random() < 0.5,
        response_format="pcm",
        parallel_chunks=caller.rng.choice((1, 2, 8)),
        references=caller.rng.choice((None, [caller.reference()])),
    )
    chunks = outcome["chunks"]
    assert len(chunks) > 1 and " ".join(chunk["text"] for chunk in chunks).split() == text.split()
    assert len(audio) == sum(chunk["frames"] for chunk in chunks) * _FRAME_BYTES


async def dialogue(caller: Caller) -> None:
    _, outcome = await caller.speak(
        input=f"<|speaker:0|>{caller.text()} <|speaker:1|>{caller.text()}",
        references=[caller.reference() | {"speaker": speaker} for speaker in range(2)],
        split_turns=True,
        max_new_tokens=4,
    )
    assert len(outcome["chunks"]) == 2


async def retake(caller: Caller) -> None:
    _, first = await caller.speak(max_new_tokens=4)
    await caller.speak(previous_takes=[{"id": first["request_id"]}])


async def decoded_again(caller: Caller) -> None:
    """The audio is that of its own codes, and so no other caller's."""
    audio, outcome = await caller.speak(stream=True)
    body = {"vq_codes": outcome["vq_codes"], "response_format": "pcm"}
    again, _ = await caller.listen("/v1/audio/decode", json=body)
    heard, decoded = (np.frombuffer(data, "<i2").astype(float) for data in (audio, again))
    assert np.linalg.norm(heard - decoded) < 0.2 * np.linalg.norm(decoded)


async def infill(caller: Caller) -> None:
    codes = caller.reference()["vq_codes"]
    body = caller.body(vq_codes=codes, prefix_frames=10, suffix_frames=30, format="wav")
    body["transcript"] = body.pop("input")
    _, outcome = await caller.listen("/v1/audio/infill", json=body)
    edited, end = np.array(outcome["vq_codes"]), outcome["span"]["end_frame"]
    kept = np.delete(edited, np.s_[10:end], axis=1)
    assert np.array_equal(kept, np.delete(codes, np.s_[10:30], axis=1))


async def batch(caller: Caller) -> None:
    items = [caller.body(), caller.body(speed=9), caller.body()]
    reply = await caller.call("POST", f"{SPEECH}/batch", json={"items": items})
    assert [result["status"] for result in reply["results"]] == ["success", "error", "success"]


async def session(caller: Caller) -> None:
    async with caller.websocket(caller.text(2)) as socket:
        kinds = [m.json()["type"] async for m in socket if m.type is aiohttp.WSMsgType.TEXT]
    assert kinds == ["session.configured", *["audio.start", "audio.done"] * 2, "session.done"]


async def fish_request(caller: Caller) -> None:
    voice = caller.member()
    reference = {"text": TRANSCRIPT, "audio": caller.cast.clips[voice]}
    body = msgpack.packb(AUDITION | {"references": [reference], "format": "pcm"})
    caller.cast.check(voice, (await caller.listen("/v1/tts", data=body, headers=_MSGPACK))[1])


async def fish_session(caller: Caller) -> None:
    request = {"text": "", "format": "pcm", "max_new_tokens": 4}
    async with caller.session.ws_connect(f"{caller.url}/v1/tts/live") as socket:
        await socket.send_bytes(msgpack.packb({"event": "start", "request": request}))
        await socket.send_bytes(msgpack.packb({"event": "text", "text": caller.text()}))
        await socket.send_bytes(msgpack.packb({"event": "stop"}))
        audio = b""
        while (message := msgpack.unpackb(await socket.receive_bytes()))["event"] == "audio":
            audio += message["audio"]
    assert audio and (message["event"], message["reason"]) == ("finish", "stop"), message


async def stored_voice(caller: Caller) -> None:
    """The second upload replaces the first."""
    name = f"soak-{caller.rng.getrandbits(48):x}"
    for voice in (caller.member(), caller.member()):
        form = aiohttp.FormData({"name": name, "consent": "generated", "ref_text": TRANSCRIPT})
        form.add_field("audio_sample", caller.cast.clips[voice], filename="clip.wav")
        await caller.call("POST", VOICES, data=form)
        caller.cast.check(voice, (await caller.speak(**AUDITION, voice=name))[1])
    await caller.call("DELETE", f"{VOICES}/{name}")


async def designed_voice(caller: Caller) -> None:
    name = f"soak-{caller.rng.getrandbits(48):x}"
    _, outcome = await caller.speak(voice_description=caller.text(), max_new_tokens=4)
    await caller.call("POST", VOICES, json={"name": name, "take_id": outcome["request_id"]})
    await caller.speak(voice=name, max_new_tokens=4)
    await caller.call("DELETE", f"{VOICES}/{name}")


async def bad_field(caller: Caller) -> None:
    mistakes: list[tuple[str, Any]] = [("pitch", 3), ("top_p", 2), ("voice", "nobody")]
    mistakes += [("priority", "urgent"), ("parallel_chunks", 999), ("text_format", "html")]
    mistakes += [("input", "<speaker:1> Hi."), ("ref_audio_codes", [[1 << 20]] * 10)]
    field, value = caller.rng.choice(mistakes)
    await caller.refused(field, json=caller.body() | {field: value})


async def bad_json(caller: Caller) -> None:
    value = caller.rng.choice((b'"caf\xe9"', b'"\\ud800"', b"[" * 5000, b"NaN"))
    await caller.refused("input", data=b'{"input": %b}' % value)


async def bad_msgpack(caller: Caller) -> None:
    body = caller.rng.choice((msgpack.packb(caller.body())[:-1], b"\xdd\x7f\xff\xff\xff", b"\xc1"))
    await caller.refused("body", "/v1/tts", data=body, headers=_MSGPACK)


async def bad_audio(caller: Caller) -> None:
    garbage = caller.ffmpeg and caller.rng.random() < 0.5
    data = caller.rng.randbytes(50_000) if garbage else caller.clip(level=0)
    await caller.refused("ref_audio", json=caller.body(ref_audio=b64(data)))


async def unknown_take(caller: Caller) -> None:
    await caller.refused("id", "/v1/audio/infill", json={"id": "gone", "transcript": "Hello."})
    await caller.refused("take_id", VOICES, json={"take_id": "gone", "name": "nobody"})


async def large_body(caller: Caller) -> None:
    async with caller.by_hand(b"", 1 << 30) as reply:
        assert b" 413 " in await reply.readline()


async def leave_a_stream(caller: Caller) -> None:
    body = caller.endless_body(stream=True, response_format=caller.format())
    async with caller.post_by_hand(body | {"parallel_chunks": caller.rng.choice((1, 4))}) as reply:
        assert b" 200 " in await reply.readline()


async def leave_early(caller: Caller) -> None:
    """While the clip is decoded or encoded, in the queue, in the first steps, or after yielding."""
    body = caller.endless_body(ref_audio=b64(caller.clip()))
    async with caller.post_by_hand(body | {"parallel_chunks": caller.rng.choice((1, 4))}):
        await asyncio.sleep(10 ** caller.rng.uniform(-3, 0))


async def leave_the_codec(caller: Caller) -> None:
    bodies = {"encode": {"audio": b64(caller.clip())}}
    bodies["decode"] = {"vq_codes": caller.reference()["vq_codes"]}
    route = caller.rng.choice(list(bodies))
    async with caller.post_by_hand(bodies[route], f"/v1/audio/{route}"):
        await asyncio.sleep(10 ** caller.rng.uniform(-3, -1))


async def leave_mid_body(caller: Caller) -> None:
    async with caller.by_hand(b'{"input": "', 1000):
        await asyncio.sleep(0.01)


async def leave_a_session(caller: Caller) -> None:
    async with caller.websocket(caller.text(50)) as socket:
        async for message in socket:
            if message.type is aiohttp.WSMsgType.BINARY:
                return
    raise AssertionError("the session sent no audio")


async def barge_in(caller: Caller) -> None:
    """Nothing of the old turn follows the answer, and the next turn has its own voice."""
    voice = caller.member()
    reference = {"text": TRANSCRIPT, "vq_codes": caller.cast.codes[voice]}
    config = AUDITION | {"type": "session.config", "input": None, "references": [reference]}
    async with caller.websocket(caller.text(50), "input.commit") as socket:
        await asyncio.sleep(10 ** caller.rng.uniform(-3, -0.5))
        await socket.send_json({"type": "input.cancel"})
        await socket.send_json(config)
        await socket.send_json({"type": "input.text", "text": AUDITION["input"]})
        await socket.send_json({"type": "input.done"})
        text = aiohttp.WSMsgType.TEXT
        events = [m.json() if m.type is text else {"type": "audio"} async for m in socket]
    kinds = [event["type"] for event in events]
    last = ["audio.cancelled", "session.configured", "audio.start", "audio", "audio.done"]
    assert kinds[-6:] == [*last, "session.done"] and "error" not in kinds, kinds[-8:]
    caller.cast.check(voice, await caller.call("GET", f"{SPEECH}/{events[-2]['id']}"))


_GOOD = [stream_with_codes, known_voice, known_voice, file_with_audio, converted, openai_events]
_GOOD += [controls, long_text, dialogue, retake, decoded_again, infill, batch, session]
_GOOD += [fish_request, fish_session, stored_voice, designed_voice]
_BAD = [bad_field, bad_json, bad_msgpack, bad_audio, unknown_take, large_body]
_CANCELLED = [leave_a_stream, leave_early, leave_the_codec, leave_mid_body, leave_a_session]
KINDS: list[tuple[str, Callable[[Caller], Awaitable[None]]]] = [
    *(("good", kind) for kind in _GOOD),
    *(("bad", kind) for kind in _BAD),
    *(("cancelled", kind) for kind in (*_CANCELLED, barge_in)),
]
