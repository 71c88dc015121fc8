"""Both stages together, with a vocoder that is slower than the engine, as on a busy GPU."""

import random
from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import pytest
from sglang_omni.pipeline.stage.stream_queue import StreamItem
from sglang_omni.scheduling.message import IncomingMessage

from sglang_drama3.runtime.transport import wire
from sglang_drama3.runtime.vocoding.stage import VocoderScheduler
from tests.runtime.scheduling.exact import ExactEngine, expected
from tests.runtime.scheduling.harness import FRAME_S, Harness
from tests.runtime.scheduling.test_scheduler import take

SLOTS, STREAMS, CALL_FRAMES = 16, 20, 64
STEP_S, CALL_S, DECODED_FRAME_S = 0.01, 0.002, 0.001


class Pipeline(Harness):
    """The harness's replies are what leaves the engine, and `heard` what leaves the vocoder."""

    def __init__(self):
        super().__init__(ExactEngine(max_running=SLOTS, kv_rows=16384), step_s=STEP_S)
        self.vocoder = VocoderScheduler(self, None, STREAMS, CALL_FRAMES, lambda: self.busy_until)
        self.busy_until, self.open_streams = self.now, 0
        self.asked, self.heard, self.ended = {}, {}, set()

    def open(self):
        self.open_streams += 1
        assert self.open_streams <= STREAMS
        return 0

    def close(self, handle):
        self.open_streams -= 1

    def prime(self, handle, codes):
        self.busy_until += CALL_S

    def launch(self, packets):
        self.busy_until += CALL_S + DECODED_FRAME_S * sum(codes.shape[1] for _, codes in packets)
        return SimpleNamespace(samples=lambda: [np.zeros(1, np.int16)] * len(packets))

    def ask(self, frames, **options):
        request = take(text=len(self.replies), frames=frames, voice_rows=8, **options)
        name = self.submit(request)
        self.asked[name], self.heard[name] = (self.now, request), []
        return name

    def _deliver(self):
        while self.busy_until < self.now:  # with what the last step sent
            if not self.vocoder.turn():
                self.busy_until = self.now
            while not self.vocoder.outbox.empty():
                message = self.vocoder.outbox.get()
                if message.type == "result":
                    self.ended.add(message.request_id)
                else:
                    frames = wire.unpack_array(message.data[0]).T.tolist()
                    self.heard[message.request_id].append((self.busy_until, frames))
        for message in self.scheduler.outbox.queue:
            kind, data = "new_request", message.data
            if message.type == "stream":
                kind, data = "stream_chunk", StreamItem(0, data, "tts_engine", message.metadata)
            self.vocoder.inbox.put(IncomingMessage(message.request_id, kind, data))
        super()._deliver()


@pytest.mark.parametrize(("burst", "first_audio_s"), [(1, 0.15), (6, 0.35)])
def test_calls_play_through_while_bulk_queues_for_seconds_at_the_vocoder(burst, first_audio_s):
    pipeline, rng, calls = Pipeline(), random.Random(0), []
    files = [pipeline.ask(rng.randint(100, 200), stream=False, lane="bulk") for _ in range(60)]
    pipeline.turn(350)
    for _ in range(3):
        calls += [pipeline.ask(40) for _ in range(burst)]
        pipeline.turn(70)
    while len(pipeline.ended) < len(pipeline.asked):
        assert pipeline.now < 1020
        pipeline.turn()

    assert max(pipeline.heard[n][-1][0] - pipeline.replies[n].times[-1] for n in files) > 2
    for name in calls:
        times, packets = zip(*pipeline.heard[name], strict=True)
        assert times[0] - pipeline.asked[name][0] < first_audio_s
        in_hand = accumulate(len(frames) * FRAME_S for frames in packets)
        assert all(at - times[0] < s for at, s in zip(times[1:], in_hand, strict=False))
    for name, (_, request) in pipeline.asked.items():
        frames = [frame for _, packet in pipeline.heard[name] for frame in packet]
        assert frames == expected(request)[0]
    assert pipeline.open_streams == 0
