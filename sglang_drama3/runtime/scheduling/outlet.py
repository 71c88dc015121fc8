"""What the engine stage sends the vocoder: packets, lead-ins and the ends of takes."""

from dataclasses import astuple
from typing import Any

import numpy as np
import torch
from sglang_omni.proto import OmniRequest, StagePayload
from sglang_omni.scheduling.message import OutgoingMessage

from sglang_drama3.runtime.scheduling.pacing import MAX_PACKET_FRAMES
from sglang_drama3.runtime.scheduling.take import Take
from sglang_drama3.runtime.transport import wire
from sglang_drama3.takes import Codes, FinishReason, TakeEnd

# How long the vocoder may put off frames that nobody listens to yet. A caller waits for the last.
_UNHEARD_DELAY_S, _LAST_DELAY_S = 1.0, 0.25


class Outlet:
    def __init__(self) -> None:
        self.counts = dict.fromkeys(("frames", "first_chunks", "first_chunk_frames"), 0)

    def lead_in(self, take: Take, now: float) -> list[OutgoingMessage]:
        """Brings the vocoder to where a take starts, or to where it resumes."""
        parts = [] if take.request.lead_in is None else [take.request.lead_in]
        if take.sent:
            parts.append(take.sampled()[: take.sent, 1:].T)
        if take.holds_stream or not parts:
            return []
        take.holds_stream = True
        codes, due = np.concatenate(parts, axis=1), _due(take, now)
        return [
            _message(take, codes[:, at : at + MAX_PACKET_FRAMES], {"due": due, "lead_in": True})
            for at in range(0, codes.shape[1], MAX_PACKET_FRAMES)
        ]

    def packets(
        self, active: list[Take], streams: int, now: float, step_s: float
    ) -> list[OutgoingMessage]:
        """Those that leave after a step, which sampled for `active`."""
        senders: list[Take] = []
        others: list[tuple[Take, int]] = []
        for take in active:
            unsent = take.unsent
            if not unsent:
                continue
            if take.ended or take.pacer.is_due(unsent, streams, now, step_s):
                senders.append(take)
            else:
                others.append((take, unsent))
        if not senders:
            return []
        senders += [take for take, unsent in others if take.pacer.may_join(unsent, now)]
        messages = [self._packet(take, now) for take in senders]
        for message in messages[:-1]:
            message.metadata["more"] = True  # so that one codec call takes them all
        return messages

    def release(self, take: Take, now: float) -> list[OutgoingMessage]:
        """A take that has lost its slot sends what it has, and gives back its vocoder stream."""
        if not take.holds_stream:
            return []
        messages = [self._packet(take, now)] if take.unsent else []
        take.holds_stream = False
        nothing = np.zeros((take.request.prompt.rows.shape[1] - 1, 1), np.int32)
        return [*messages, _message(take, nothing, {"due": now, "release": True})]

    def end(self, take: Take, reason: FinishReason, now: float) -> OutgoingMessage:
        end = TakeEnd(reason, take.cached_rows, now - (take.started_at or now))
        payload = StagePayload(take.id, OmniRequest(None), astuple(end))
        return OutgoingMessage(take.id, "result", payload)

    def _packet(self, take: Take, now: float) -> OutgoingMessage:
        codes = take.sampled(take.sent)[:, 1:].T
        frames, due = codes.shape[1], _due(take, now)
        self.counts["frames"] += frames
        if take.request.stream and not take.sent:
            self.counts["first_chunks"] += 1
            self.counts["first_chunk_frames"] += frames
        take.sent += frames
        take.holds_stream = True
        take.pacer.sent(frames, now)
        return _message(take, codes, {"due": due})


def _due(take: Take, now: float) -> float:
    if take.request.stream:
        return max(take.pacer.dry_at, now)
    return now + (_LAST_DELAY_S if take.ended or take.live else _UNHEARD_DELAY_S)


def _message(take: Take, codes: Codes, metadata: dict[str, Any]) -> OutgoingMessage:
    # Only a tensor may cross to another process.
    data = torch.from_numpy(codes.copy())
    return OutgoingMessage(
        take.id, "stream", data, wire.VOCODER_STAGE, metadata | {"bulk": not take.live}
    )
