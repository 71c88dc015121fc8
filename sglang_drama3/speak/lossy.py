"""AAC in MP4, and MP3, with chapter marks.

One core encodes these more slowly than a GPU speaks, so stretches are encoded side by side. They
meet in the pauses between lines, where two encoders' frames fit together.
"""

import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

import av

from sglang_drama3.speak.master import Master
from sglang_drama3.speak.work import SpeakError

_RUN_UP_FRAMES = 4  # encoded on either side of a stretch, and dropped
_STRETCH_S = 30


@dataclass(frozen=True, slots=True)
class _Codec:
    name: str
    options: dict[str, str]
    frame: int  # samples
    bit_rate: int  # at 32 kHz and above
    container: str
    container_options: dict[str, str]


_CODECS = {
    "MP4": _Codec("aac", {"aac_coder": "fast"}, 1024, 64_000, "ipod", {"movflags": "+faststart"}),
    # With the bit reservoir, a frame would borrow from the one before it, across a seam too.
    "MP3": _Codec("libmp3lame", {"reservoir": "0"}, 1152, 128_000, "mp3", {"id3v2_version": "3"}),
}


class Encoder:
    def __init__(self, master: Master, kind: str, bit_rate: int | None) -> None:
        self._master, self._track, self._codec = master, master.track, _CODECS[kind]
        self._unit = Fraction(1, self._track.rate)
        self._bit_rate = bit_rate or self._codec.bit_rate // (1 if self._track.rate >= 32000 else 2)

    def write(self, path: Path, chapters: list[tuple[str, int, int]], tags: dict[str, str]) -> None:
        codec, unit = self._codec, self._unit
        try:
            with av.open(
                path, "w", codec.container, container_options=codec.container_options
            ) as file:
                file.metadata.update(tags)
                stream = file.add_stream(codec.name, rate=self._track.rate, layout="mono")
                assert isinstance(stream, av.AudioStream)
                stream.bit_rate = self._bit_rate
                file.set_chapters(
                    [
                        {"id": n, "start": a, "end": b, "time_base": unit, "metadata": {"title": t}}
                        for n, (t, a, b) in enumerate(chapters, 1)
                    ]
                )
                for packet in self._packets():
                    packet.stream = stream
                    file.mux(packet)
        except av.FFmpegError as error:
            raise SpeakError(f"cannot write {self._track.path}: {error}") from error

    def _packets(self) -> Iterator[av.Packet]:
        """In order, with only a few stretches encoded ahead."""
        cores = os.cpu_count() or 1
        ahead: deque[tuple[int, Future[list[av.Packet]]]] = deque()
        with ThreadPoolExecutor(cores) as pool:
            for start, stop in pairwise(self._seams()):
                ahead.append((stop - start, pool.submit(self._encode, start, stop)))
                while ahead and (len(ahead) > cores or stop == self._track.samples):
                    samples, packets = ahead.popleft()
                    yield from packets.result()
                    self._master.advance(samples)

    def _seams(self) -> list[int]:
        track, frame, seams = self._track, self._codec.frame, [0]
        for before, after in pairwise(track.placed):
            middle = (before.stop + after.start) // 2 // frame * frame
            if before.stop <= after.start and middle - seams[-1] >= _STRETCH_S * track.rate:
                seams.append(middle)
        return [*seams, track.samples]

    def _encode(self, start: int, stop: int) -> list[av.Packet]:
        rate, end = self._track.rate, self._track.samples
        encoder = av.CodecContext.create(self._codec.name, "w")
        assert isinstance(encoder, av.AudioCodecContext)
        encoder.sample_rate, encoder.layout, encoder.format = rate, "mono", "fltp"
        encoder.bit_rate, encoder.time_base = self._bit_rate, self._unit
        encoder.options, encoder.thread_count = dict(self._codec.options), 1
        run_up = _RUN_UP_FRAMES * self._codec.frame
        position, packets = max(0, start - run_up), []
        for block in self._master.blocks(position, min(stop + run_up, end)):
            frame = av.AudioFrame.from_ndarray(block[None], format="s16", layout="mono")
            frame.sample_rate, frame.pts, frame.time_base = rate, position, self._unit
            packets += encoder.encode(frame)
            position += len(block)
            self._master.advance(0)
        packets += encoder.encode(None)
        # The file keeps the encoder's priming before time zero, and its padding after the end.
        low, high = start or -run_up, stop if stop < end else end + run_up
        return [packet for packet in packets if packet.pts is not None and low <= packet.pts < high]
