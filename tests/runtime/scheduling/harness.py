"""Drives the real scheduler in this process, a turn at a time."""

from dataclasses import dataclass, field
from itertools import accumulate

from sglang_omni.proto import OmniRequest, StagePayload
from sglang_omni.scheduling.message import IncomingMessage

from sglang_drama3.runtime.scheduling.admission import AdmissionPolicy
from sglang_drama3.runtime.scheduling.pacing import PacketPolicy
from sglang_drama3.runtime.scheduling.scheduler import EngineScheduler
from sglang_drama3.runtime.transport import wire
from sglang_drama3.takes import TakeEnd

FRAME_S = 2048 / 44100
NO_HOLD = AdmissionPolicy(max_hold_ms=0)


@dataclass
class Reply:
    packets: list = field(default_factory=list)
    lead_in: list = field(default_factory=list)
    end: TakeEnd | None = None
    error: Exception | None = None
    times: list = field(default_factory=list)  # of each packet
    # What the vocoder's stream has heard, as frames. None while the take holds no stream.
    heard: list | None = None

    @property
    def frames(self):
        return [frame for packet in self.packets for frame in packet.T.tolist()]

    @property
    def stalled(self):
        played = accumulate(packet.shape[1] * FRAME_S for packet in self.packets)
        return any(at - self.times[0] > s for at, s in zip(self.times[1:], played, strict=False))

    @property
    def outcome(self):
        return self.frames, self.end.finish_reason


class Harness:
    def __init__(self, engine, admission=NO_HOLD, step_s=0.002, **options):
        """Each turn takes `step_s` of the scheduler's time."""
        self.engine, self.now, self._step_s = engine, 1000.0, step_s
        self.scheduler = EngineScheduler(
            engine, FRAME_S, PacketPolicy(), admission, clock=lambda: self.now, **options
        )
        self._lead_ins = {}
        self.replies = {}

    def submit(self, take):
        """Returns the take's id."""
        name = str(len(self.replies))
        self.replies[name] = Reply()
        self._lead_ins[name] = [] if take.lead_in is None else take.lead_in.T.tolist()
        payload = StagePayload(name, OmniRequest(None, wire.pack_take(take)), None)
        self.scheduler.inbox.put(IncomingMessage(name, "new_request", payload))
        return name

    def abort(self, name):
        self.scheduler.inbox.put(IncomingMessage(name, "abort"))

    def turn(self, times=1):
        for _ in range(times):
            self.now += self._step_s
            self.scheduler.turn()
            self._deliver()

    def _deliver(self):
        while not self.scheduler.outbox.empty():
            message = self.scheduler.outbox.get()
            reply = self.replies[message.request_id]
            assert reply.end is None and reply.error is None
            if message.type == "error":
                reply.error = wire.unpack_error(str(message.data))
            elif message.type == "result":
                reply.end, reply.heard = TakeEnd(*message.data.data), None
            elif message.metadata.get("release"):
                reply.heard = None
            else:
                self._hear(message, reply)

    def _hear(self, message, reply):
        codes, heard = message.data.numpy(), reply.heard or []
        if message.metadata.get("lead_in"):
            reply.lead_in.append(codes)
        else:  # it must follow all that came before, or there would be a seam
            assert heard == self._lead_ins[message.request_id] + reply.frames
            reply.packets.append(codes)
            reply.times.append(self.now)
        reply.heard = heard + codes.T.tolist()

    def finish(self):
        """Runs until no take is left, then checks that nothing has leaked."""
        for _ in range(100_000):
            self.turn()
            if not self.scheduler.active_request_ids():
                break
        self.turn()
        stats = self.stats
        assert stats["free_slots"] == stats["slots"] and stats["queued_takes"] == 0
        assert stats["free_pages"] + stats["cached_pages"] == stats["pages"]
        assert bool(stats["cached_pages"]) == bool(stats["used_snapshots"])
        free = self.scheduler.token_to_kv_pool_allocator
        pages = free.alloc(stats["free_pages"])
        assert len(set(pages.tolist())) == stats["free_pages"]
        free.free(pages)

    def run(self, *takes):
        names = [self.submit(take) for take in takes]
        self.finish()
        return [self.replies[name] for name in names]

    @property
    def stats(self):
        return self.scheduler.stats()
