"""Encodes the clips that wait, together, on a thread of their own so that no packet waits."""

import logging
import queue
import threading
from typing import TYPE_CHECKING, NamedTuple

from sglang_omni.proto import StagePayload
from sglang_omni.scheduling.message import OutgoingMessage, put_messages

from sglang_drama3.clips.recording import Clip
from sglang_drama3.runtime.transport import wire
from sglang_drama3.runtime.transport.watchdog import Calls

if TYPE_CHECKING:
    from sglang_drama3.codec.encoder import Encoder

logger = logging.getLogger(__name__)


class _Clip(NamedTuple):
    payload: StagePayload
    sound: Clip


class ClipQueue:
    """First come, first served. Any thread may call its methods."""

    def __init__(self, encoder: "Encoder", outbox: queue.Queue[OutgoingMessage]) -> None:
        self.calls = Calls("clip encode")
        self.encoded = 0
        self._encoder, self._outbox = encoder, outbox
        self._wanted: dict[str, _Clip] = {}  # waiting or under way, the oldest first
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._running = True

    def __len__(self) -> int:
        return len(self._wanted)

    def add(self, payload: StagePayload) -> None:
        clip = _Clip(payload, wire.unpack_clip(payload.request.params))
        with self._changed:
            self._wanted[payload.request_id] = clip
            self._changed.notify()
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="encode", daemon=True)
                self._thread.start()

    def drop(self, request_id: str) -> None:
        """A clip that waits is never encoded; one under way gets no answer."""
        with self._changed:
            self._wanted.pop(request_id, None)

    def stop(self) -> None:
        with self._changed:
            self._running = False
            self._changed.notify()

    def _serve(self) -> None:
        while batch := self._next_batch():
            answers = self._encode(batch)
            with self._changed:
                answers = [each for each in answers if self._wanted.pop(each.request_id, None)]
            put_messages(self._outbox, answers)

    def _next_batch(self) -> list[_Clip]:
        """The clips of one call, so that none waits for a later one's codes."""
        with self._changed:
            self._changed.wait_for(lambda: self._wanted or not self._running)
            clips = list(self._wanted.values()) if self._running else []
        return clips and clips[: self._encoder.batch_size(clip.sound for clip in clips)]

    def _encode(self, batch: list[_Clip]) -> list[OutgoingMessage]:
        """A failure, such as lack of memory, fails only the clip that causes it."""
        try:
            with self.calls:
                results = self._encoder.encode_batch([clip.sound for clip in batch])
        except Exception as error:
            if len(batch) > 1:
                return [answer for clip in batch for answer in self._encode([clip])]
            logger.exception("Cannot encode a clip")
            return [OutgoingMessage(batch[0].payload.request_id, "error", wire.pack_error(error))]
        self.encoded += len(batch)
        for clip, codes in zip(batch, results, strict=True):
            clip.payload.data = wire.pack_array(codes)
        return [OutgoingMessage(payload.request_id, "result", payload) for payload, _ in batch]
