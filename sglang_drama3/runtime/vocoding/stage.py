"""The vocoder stage: turns every ready packet into samples in one codec call, and encodes clips."""

import contextlib
import gc
import math
import queue
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from sglang_omni.proto import StagePayload
from sglang_omni.scheduling.message import IncomingMessage, OutgoingMessage, put_messages

from sglang_drama3.runtime.transport import wire
from sglang_drama3.runtime.transport.outbox import Outbox
from sglang_drama3.runtime.transport.watchdog import Calls
from sglang_drama3.runtime.vocoding.clips import ClipQueue
from sglang_drama3.takes import Codes

if TYPE_CHECKING:
    from sglang_drama3.codec.decoder import StreamDecoder
    from sglang_drama3.codec.encoder import Encoder

_GATHER_S = 0.002  # the longest wait for the rest of a step's packets, which an abort may drop
_REMEMBERED_ABORTS = 1024
_DECODE_SLACK_S = 0.5  # given codes must not go before the packets of listeners about to run dry
_BULK_SLACK_S = 1.0  # given codes queue with the packets of bulk takes
# The engine has first call on the GPU, so under load the queue here is seconds long. However late
# bulk is, it stays behind the live packets that are due within this time.
_LIVE_FIRST_S = 0.5
_URGENT_S = 0.15  # a call for a packet that is due so soon is not filled up with bulk


class _Packet(NamedTuple):
    codes: Codes
    due: float  # when the listener needs it, on the monotonic clock
    lead_in: bool = False
    release: bool = False  # its take has yielded: no codes, and the decoder's stream goes back


@dataclass(slots=True)
class _Stream:
    packets: deque[_Packet] = field(default_factory=deque)
    handle: int | None = None  # the decoder's
    end: StagePayload | None = None
    bulk: bool = False
    yielded: bool = False  # a release is among its packets

    def urgency(self, now: float, crowded: bool) -> tuple[float, float, float]:
        """In a `crowded` decoder, the first of bulk are those about to give their handles back."""
        due = self.packets[0].due
        closing = crowded and self.handle is not None and (self.yielded or self.end is not None)
        left = len(self.packets) if closing else math.inf
        return max(due, now + _LIVE_FIRST_S) if self.bulk else due, left, due


class VocoderScheduler:
    """Implements SGLang-Omni's `StageScheduler`. All state belongs to the thread in `start`."""

    def __init__(
        self,
        decoder: "StreamDecoder",
        encoder: "Encoder",
        max_streams: int,
        max_call_frames: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.inbox: queue.Queue[IncomingMessage] = queue.Queue()
        self.outbox = Outbox()
        self._decoder, self._clips = decoder, ClipQueue(encoder, self.outbox)
        self._max_streams, self._max_call_frames = max_streams, max_call_frames
        self._clock = clock
        # Of the decoder's streams, those that bulk leaves free: by default, all beyond the slots.
        self._kept_for_live = (max_streams + 7) // 9
        self._passed_over_bulk = False  # in the last call
        self._streams: dict[str, _Stream] = {}
        self._ready: dict[str, _Stream] = {}  # those with packets
        # The stage drops late messages too, but forgets aborted ids in no particular order.
        self._aborted: deque[str] = deque(maxlen=_REMEMBERED_ABORTS)
        self._calls = self._frames = 0
        self._decoding = Calls("codec call")
        self._more_coming = False
        self._running = True

    @property
    def _free_handles(self) -> int:
        return self._max_streams - self._decoder.open_streams

    def warm_up_serving_thread(self) -> None:
        gc.collect()
        gc.freeze()

    def start(self) -> None:
        busy = False
        while self._running:
            busy = self.turn(wait=not busy)

    def stop(self) -> None:
        self._running = False
        self._clips.stop()
        self.inbox.put(IncomingMessage("", "wakeup"))

    def abort(self, request_id: str) -> None:
        self._clips.drop(request_id)  # at once, though a codec call be under way
        self.inbox.put(IncomingMessage(request_id, "abort"))

    def admin(self, action: str, payload: Any = None) -> dict[str, Any]:
        if action == wire.STATS_ACTION:
            return {"data": self.stats()}
        if action == wire.CALLS_ACTION:
            return {"data": {"calls": self._decoding.running() + self._clips.calls.running()}}
        return {"data": {"skipped": True, "unsupported": True}}

    def stats(self) -> dict[str, float]:
        return {
            "vocoder_streams": len(self._streams),
            "vocoder_free_streams": self._free_handles,
            "pending_encodes": len(self._clips),
            "vocoder_calls_total": self._calls,
            "vocoder_frames_total": self._frames,
            "encodes_total": self._clips.encoded,
        }

    def turn(self, wait: bool = False) -> bool:
        """Takes in all messages and makes one codec call. Returns whether there was work."""
        with contextlib.suppress(queue.Empty):
            self._receive(self.inbox.get(wait))
            while True:
                self._receive(self.inbox.get(self._more_coming, _GATHER_S))
        self._more_coming = False
        batch = self._next_batch()
        if not batch:
            return False
        with self._decoding:
            self._decode(batch)
        for request_id, _ in batch:
            self._settle(request_id)
        return True

    def _receive(self, message: IncomingMessage) -> None:
        request_id, data = message.request_id, message.data
        if request_id not in self._streams and request_id in self._aborted:
            return
        if message.type == "stream_chunk":
            stream = self._ready[request_id] = self._streams.setdefault(request_id, _Stream())
            self._more_coming = data.metadata.get("more", False)
            marks = data.metadata.get("lead_in", False), data.metadata.get("release", False)
            stream.packets.append(_Packet(data.data.numpy(), data.metadata["due"], *marks))
            stream.bulk = data.metadata.get("bulk", False)
            stream.yielded |= stream.packets[-1].release
            self._settle(request_id)
        elif message.type == "new_request" and "codes" in data.request.params:
            self._open_decode(request_id, data)
        elif message.type == "new_request" and "samples" in data.request.params:
            self._clips.add(data)
        elif message.type == "new_request":  # from the engine, after the take's last packet
            self._streams.setdefault(request_id, _Stream()).end = data
            self._settle(request_id)
        elif message.type == "abort":
            self._aborted.append(request_id)
            self._close(request_id)
            self._clips.drop(request_id)

    def _open_decode(self, request_id: str, payload: StagePayload) -> None:
        """Given codes are a stream whose packets have all come."""
        codes, lead_in, lane = wire.unpack_decode(payload.request.params)
        stream = _Stream(end=payload, bulk=lane == "bulk")
        self._ready[request_id] = self._streams[request_id] = stream
        due = self._clock() + (_BULK_SLACK_S if stream.bulk else _DECODE_SLACK_S)
        if lead_in is not None and lead_in.size:
            stream.packets.append(_Packet(lead_in, due, lead_in=True))
        stream.packets.append(_Packet(codes, due))

    def _next_batch(self) -> list[tuple[str, _Packet]]:
        """The most urgent packets, one a stream. A stream waits if the decoder has no room."""
        batch: list[tuple[str, _Packet]] = []
        now, frames, urgent = self._clock(), 0, False
        # A live packet may come at any time, and must then wait for this call.
        listeners = not all(stream.bulk for stream in self._streams.values())
        bulk_frames = -(-self._max_call_frames // 2) if listeners else self._max_call_frames
        crowded = self._free_handles < self._kept_for_live
        owed, self._passed_over_bulk = self._passed_over_bulk, False
        for request_id, stream in sorted(
            self._ready.items(), key=lambda item: item[1].urgency(now, crowded)
        ):
            if stream.bulk and urgent and not owed:
                self._passed_over_bulk = True
                break
            if stream.handle is None:
                if self._free_handles <= stream.bulk * self._kept_for_live:
                    continue
                stream.handle = self._decoder.open()
            packet = stream.packets[0]
            room = (bulk_frames if stream.bulk else self._max_call_frames) - frames
            if batch and packet.codes.shape[1] > room:
                break
            stream.packets.popleft()
            if packet.codes.shape[1] > room:  # a long lead-in goes in parts, between other calls
                stream.packets.appendleft(packet._replace(codes=packet.codes[:, room:]))
                packet = packet._replace(codes=packet.codes[:, :room])
            batch.append((request_id, packet))
            frames += packet.codes.shape[1]
            urgent |= not stream.bulk and packet.due < now + _URGENT_S
        return batch

    def _decode(self, batch: list[tuple[str, _Packet]]) -> None:
        heard: list[tuple[str, int, Codes]] = []
        for request_id, packet in batch:
            handle = self._streams[request_id].handle
            assert handle is not None
            if packet.lead_in:
                self._decoder.prime(handle, packet.codes)
            else:
                heard.append((request_id, handle, packet.codes))
        if not heard:
            return
        samples = self._decoder.launch([(handle, codes) for _, handle, codes in heard]).samples()
        self._calls += 1
        self._frames += sum(codes.shape[1] for _, _, codes in heard)
        messages = [
            OutgoingMessage(request_id, "stream", [wire.pack_array(codes), wire.pack_array(audio)])
            for (request_id, _, codes), audio in zip(heard, samples, strict=True)
        ]
        put_messages(self.outbox, messages)

    def _settle(self, request_id: str) -> None:
        stream = self._streams[request_id]
        while stream.packets and stream.packets[0].release:
            stream.packets.popleft()
            stream.yielded = False
            self._release(stream)
        if stream.packets:
            return
        self._ready.pop(request_id, None)
        if stream.end is not None:
            self._close(request_id)
            self.outbox.put(OutgoingMessage(request_id, "result", stream.end))

    def _close(self, request_id: str) -> None:
        self._ready.pop(request_id, None)
        if (stream := self._streams.pop(request_id, None)) is not None:
            self._release(stream)

    def _release(self, stream: _Stream) -> None:
        if stream.handle is not None:
            self._decoder.close(stream.handle)
            stream.handle = None
