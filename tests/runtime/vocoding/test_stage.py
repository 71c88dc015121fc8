"""The vocoder stage around the real codec, a turn at a time."""

import threading

import numpy as np
import pytest
import torch
from sglang_omni.pipeline.stage.stream_queue import StreamItem
from sglang_omni.proto import OmniRequest, StagePayload
from sglang_omni.scheduling.message import IncomingMessage

from sglang_drama3.codec.decoder import StreamDecoder
from sglang_drama3.runtime.transport import wire
from sglang_drama3.runtime.vocoding.stage import VocoderScheduler
from tests.codec.helpers import assert_same_samples


@pytest.fixture(scope="module")
def decoder(checkpoint):
    return StreamDecoder(checkpoint, "cpu", max_streams=4)


def codes(seed, frames):
    return np.random.default_rng(seed).integers(0, 128, (10, frames)).astype(np.int32)


def send(vocoder, name, packet, due=0.0, **metadata):
    item = StreamItem(0, torch.from_numpy(packet), "tts_engine", {"due": due, **metadata})
    vocoder.inbox.put(IncomingMessage(name, "stream_chunk", item))


def send_payload(vocoder, name, params=None):
    payload = StagePayload(name, OmniRequest(None, params or {}), None)
    vocoder.inbox.put(IncomingMessage(name, "new_request", payload))


def output(vocoder):
    while vocoder.turn():
        pass
    return [vocoder.outbox.get() for _ in range(vocoder.outbox.qsize())]


def audio_of(messages):
    return np.concatenate([wire.unpack_array(message.data[1]) for message in messages])


def order(messages):
    return [f"{message.request_id}:{message.type}" for message in messages]


def test_ready_streams_share_one_call_and_end_after_their_audio(decoder):
    vocoder = VocoderScheduler(decoder, None, 4, 64)
    for name in "ab":
        send(vocoder, name, codes(0, 2))
    for name in "abc":
        send_payload(vocoder, name)
    assert order(output(vocoder)) == ["c:result", "a:stream", "b:stream", "a:result", "b:result"]
    assert vocoder.stats()["vocoder_calls_total"] == 1 and decoder.open_streams == 0


def test_a_call_waits_for_the_rest_of_a_step_but_not_for_ever(decoder, monkeypatch):
    vocoder = VocoderScheduler(decoder, None, 4, 64)
    send(vocoder, "alone", codes(0, 2), more=True)
    assert order(output(vocoder)) == ["alone:stream"]

    monkeypatch.setattr("sglang_drama3.runtime.vocoding.stage._GATHER_S", 60)
    send(vocoder, "a", codes(0, 2), more=True)
    threading.Timer(0.1, send, (vocoder, "b", codes(0, 2))).start()
    assert order(output(vocoder)) == ["a:stream", "b:stream"]
    assert vocoder.stats()["vocoder_calls_total"] == 2
    for name in ("alone", "a", "b"):
        vocoder.abort(name)
    assert not output(vocoder)


def test_the_most_urgent_packet_goes_first_and_an_abort_frees_its_stream(decoder):
    vocoder = VocoderScheduler(decoder, None, 2, 3)
    for name, due in (("late", 3.0), ("urgent", 1.0), ("next", 2.0)):
        send(vocoder, name, codes(0, 2), due)
    assert order(output(vocoder)) == ["urgent:stream", "next:stream"]  # the decoder is full
    vocoder.abort("urgent")
    assert order(output(vocoder)) == ["late:stream"]
    vocoder.abort("next")
    vocoder.abort("late")
    send(vocoder, "late", codes(0, 2))  # it was on its way
    assert not output(vocoder) and decoder.open_streams == vocoder.stats()["vocoder_streams"] == 0


def test_a_lead_in_is_silent_and_leaves_no_seam(decoder):
    vocoder, frames = VocoderScheduler(decoder, None, 4, 12), codes(1, 20)
    send(vocoder, "whole", frames)
    send(vocoder, "joined", frames[:, :17], lead_in=True)
    send(vocoder, "joined", frames[:, 17:])
    audio = {"whole": [], "joined": []}
    for name in audio:
        send_payload(vocoder, name)
    for message in output(vocoder):
        if message.type == "stream":
            audio[message.request_id].append(wire.unpack_array(message.data[1]))
    whole, joined = (np.concatenate(parts).astype(int) for parts in audio.values())
    assert len(joined) == 3 * 2048 and np.abs(whole[17 * 2048 :] - joined).max() <= 1


def test_a_take_that_yields_gives_its_stream_back_and_resumes_without_a_seam(decoder):
    vocoder, frames = VocoderScheduler(decoder, None, 1, 64), codes(2, 9)
    send(vocoder, "bulk", frames[:, :5], 1.0)
    send(vocoder, "bulk", codes(0, 1), 1.0, release=True)
    send(vocoder, "live", frames, 2.0)
    send_payload(vocoder, "live")
    _, whole, _ = messages = output(vocoder)
    assert order(messages) == ["bulk:stream", "live:stream", "live:result"]
    assert decoder.open_streams == 0
    send(vocoder, "bulk", frames[:, :5], lead_in=True)
    send(vocoder, "bulk", frames[:, 5:])
    send_payload(vocoder, "bulk")
    rest, _ = output(vocoder)
    assert_same_samples(audio_of([rest]), audio_of([whole])[5 * 2048 :])


def test_given_codes_are_decoded_behind_their_lead_in_and_after_live_packets(decoder):
    vocoder, frames = VocoderScheduler(decoder, None, 4, 8), codes(3, 14)
    given = {"codes": wire.pack_array(frames[:, 4:]), "lead_in": wire.pack_array(frames[:, :4])}
    send_payload(vocoder, "given", given | {"lane": "bulk"})
    send(vocoder, "take", frames)
    send_payload(vocoder, "take")
    messages = output(vocoder)
    assert order(messages)[2:] == ["take:result", "given:stream", "given:stream", "given:result"]
    assert_same_samples(audio_of(messages[3:5]), audio_of(messages[:2])[4 * 2048 :])


class HeldEncoder:
    """Takes two clips at a time, each when let. A clip of NaN fails its batch."""

    def __init__(self):
        self.batches, self.started, self.let = [], threading.Semaphore(0), threading.Event()

    def batch_size(self, clips):
        return 2

    def encode_batch(self, clips):
        self.batches.append([len(clip) for clip in clips])
        self.started.release()
        self.let.wait(60)
        if any(np.isnan(clip).any() for clip in clips):
            raise MemoryError("no room")
        return [codes(0, len(clip)) for clip in clips]


@pytest.fixture
def held(decoder):
    """A vocoder whose encoder is busy with the clip "first"."""
    encoder = HeldEncoder()
    vocoder = VocoderScheduler(decoder, encoder, 4, 64)
    send_clip(vocoder, "first", 1)
    assert encoder.started.acquire(timeout=60)
    yield vocoder, encoder
    vocoder.stop()


def send_clip(vocoder, name, size, value=0.0):
    send_payload(vocoder, name, {"samples": wire.pack_array(np.full(size, value, np.float32))})
    vocoder.turn()


def answers(vocoder, count):
    return [vocoder.outbox.get(timeout=60) for _ in range(count)]


def test_waiting_clips_share_a_call_and_hold_up_no_stream(held):
    vocoder, encoder = held
    for size, name in enumerate("abc", 2):
        send_clip(vocoder, name, size)
    send(vocoder, "take", codes(0, 1))
    send_payload(vocoder, "take")
    assert order(output(vocoder)) == ["take:stream", "take:result"]
    encoder.let.set()
    results = answers(vocoder, 4)
    assert order(results) == ["first:result", "a:result", "b:result", "c:result"]
    assert [wire.unpack_array(each.data.data).shape[1] for each in results] == [1, 2, 3, 4]
    assert encoder.batches == [[1], [2, 3], [4]] and vocoder.stats()["encodes_total"] == 4


def test_a_failing_clip_fails_alone(held):
    vocoder, encoder = held
    send_clip(vocoder, "bad", 2, np.nan)
    send_clip(vocoder, "good", 3)
    encoder.let.set()
    assert order(answers(vocoder, 3)) == ["first:result", "bad:error", "good:result"]


def test_an_aborted_clip_stops_counting_at_once_and_is_not_encoded(held):
    vocoder, encoder = held
    send_clip(vocoder, "left", 2)
    send_clip(vocoder, "stays", 3)
    assert vocoder.stats()["pending_encodes"] == 3
    vocoder.abort("first")
    vocoder.abort("left")
    assert vocoder.stats()["pending_encodes"] == 1
    encoder.let.set()
    assert order(answers(vocoder, 1)) == ["stays:result"]
    assert encoder.batches == [[1], [3]] and vocoder.stats()["pending_encodes"] == 0
