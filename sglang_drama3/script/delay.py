"""The latest audio of a whole file, kept back for as long as it may turn out to be a hum."""

from collections import deque

from sglang_drama3.script.lead import Lead
from sglang_drama3.script.studio import cut_packet
from sglang_drama3.takes import AudioPacket


class Delay:
    """Stands before a lead. Frames are counted from the chunk's start."""

    def __init__(self, lead: Lead) -> None:
        self._lead = lead
        self._packets: deque[tuple[int, AudioPacket]] = deque()  # each with where it ends

    def put(self, packet: AudioPacket, end: int) -> None:
        self._packets.append((end, packet))

    def release(self, frames: int) -> None:
        """Passes on the packets that end within so many frames."""
        while self._packets and self._packets[0][0] <= frames:
            self._lead.put(self._packets.popleft()[1])

    def cut(self, frames: int) -> None:
        """Passes on exactly so many frames, and drops the rest."""
        self.release(frames)
        if self._packets:
            end, packet = self._packets[0]
            if kept := packet.codes.shape[1] - (end - frames):
                self._lead.put(cut_packet(packet, kept)[0])
            self._packets.clear()
