"""AAC in MP4, with chapter marks.

One core encodes AAC more slowly than a GPU speaks, so stretches are encoded side by side. They
meet in the pauses between lines, where two encoders' frames fit together.
"""

import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

import av

from sglang_drama3.speak.master import Master
from sglang_drama3.speak.timeline import Track
from sglang_drama3.speak.work import SpeakError

_FRAME = 1024
_RUN_UP = 4 * _FRAME  # encoded on either side of a stretch, and dropped
_STRETCH_S = 30
_BITS_PER_SAMPLE = 1.5  # 66 kbit/s at 44.1 kHz


def write(
    path: Path, master: Master, chapters: list[tuple[str, int, int]], tags: dict[str, str]
) -> None:
    track = master.track
    unit = Fraction(1, track.rate)
    try:
        with av.open(path, "w", "ipod", container_options={"movflags": "+faststart"}) as container:
            container.metadata.update(tags)
            stream = container.add_stream("aac", rate=track.rate, layout="mono")
            stream.bit_rate = round(_BITS_PER_SAMPLE * track.rate)
            container.set_chapters(
                [
                    {
                        "id": n,
                        "start": start,
                        "end": end,
                        "time_base": unit,
                        "metadata": {"title": t},
                    }
                    for n, (t, start, end) in enumerate(chapters, 1)
                ]
            )
            for samples, packets in _stretches(master):
                for packet in packets:
                    packet.stream = stream
                    container.mux(packet)
                master.advance(samples)
    except av.FFmpegError as error:
        raise SpeakError(f"cannot write {track.path}: {error}") from error


def _stretches(master: Master) -> Iterator[tuple[int, list[av.Packet]]]:
    """In order, with only a few encoded ahead."""
    cores = os.cpu_count() or 1
    ahead: deque[tuple[int, Future[list[av.Packet]]]] = deque()
    with ThreadPoolExecutor(cores) as pool:
        for start, stop in pairwise(_seams(master.track)):
            ahead.append((stop - start, pool.submit(_encode, master, start, stop)))
            while ahead and (len(ahead) > cores or stop == master.track.samples):
                samples, packets = ahead.popleft()
                yield samples, packets.result()


def _seams(track: Track) -> list[int]:
    seams = [0]
    for before, after in pairwise(track.placed):
        middle = (before.stop + after.start) // 2 // _FRAME * _FRAME
        if before.stop <= after.start and middle - seams[-1] >= _STRETCH_S * track.rate:
            seams.append(middle)
    return [*seams, track.samples]


def _encode(master: Master, start: int, stop: int) -> list[av.Packet]:
    rate, samples = master.track.rate, master.track.samples
    encoder = av.CodecContext.create("aac", "w")
    assert isinstance(encoder, av.AudioCodecContext)
    encoder.sample_rate, encoder.layout, encoder.format = rate, "mono", "fltp"
    encoder.bit_rate, encoder.time_base = round(_BITS_PER_SAMPLE * rate), Fraction(1, rate)
    encoder.options, encoder.thread_count = {"aac_coder": "fast"}, 1
    position, packets = max(0, start - _RUN_UP), []
    for block in master.blocks(position, min(stop + _RUN_UP, samples)):
        frame = av.AudioFrame.from_ndarray(block[None], format="s16", layout="mono")
        frame.sample_rate, frame.pts, frame.time_base = rate, position, encoder.time_base
        packets += encoder.encode(frame)
        position += len(block)
    packets += encoder.encode(None)
    first = start or -_RUN_UP  # the file opens with the encoder's priming, before time zero
    return [packet for packet in packets if packet.pts is not None and first <= packet.pts < stop]
