"""The output formats, and the sample rates that each can carry."""

import struct
from dataclasses import dataclass
from typing import Literal, TypeAlias

FormatName: TypeAlias = Literal["wav", "pcm", "mp3", "opus", "flac", "aac", "ulaw", "alaw"]

WAV_HEADER_BYTES = 44
_UNKNOWN_SIZE = 0xFFFFFFFF
_MPEG_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000)


@dataclass(frozen=True, slots=True)
class Format:
    name: FormatName
    media_type: str
    container: str = ""  # FFmpeg's names; empty for uncompressed audio
    codec: str = ""
    bit_rate: int = 0  # the most; low sample rates get less
    rates: tuple[int, ...] = ()  # empty: any
    companding: str = ""  # libsndfile's name for a G.711 law

    @property
    def bits(self) -> int:
        """Of a sample."""
        return 8 if self.companding else 16

    def nearest_rate(self, rate: int) -> int:
        """The lowest rate of this format that loses nothing of `rate`."""
        if not self.rates:
            return rate
        return next((own for own in self.rates if own >= rate), self.rates[-1])


FORMATS: dict[FormatName, Format] = {
    entry.name: entry
    for entry in (
        Format("wav", "audio/wav"),
        Format("pcm", "audio/pcm"),
        Format("mp3", "audio/mpeg", "mp3", "libmp3lame", 128_000, _MPEG_RATES),
        Format("opus", "audio/opus", "ogg", "libopus", 64_000, (8000, 12000, 16000, 24000, 48000)),
        Format("flac", "audio/flac", "flac", "flac"),
        Format("aac", "audio/aac", "adts", "aac", 96_000, _MPEG_RATES),
        Format("ulaw", "audio/basic", rates=(8000,), companding="ULAW"),
        Format("alaw", "audio/x-alaw-basic", rates=(8000,), companding="ALAW"),
    )
}
FORMAT_SPELLINGS = {"mulaw": "ulaw", "ulaw_8000": "ulaw", "alaw_8000": "alaw"}


def wav_header(rate: int, data_bytes: int | None) -> bytes:
    """The 44-byte header of mono 16-bit audio. `None` means a stream of unknown length."""
    if data_bytes is None or data_bytes + WAV_HEADER_BYTES > _UNKNOWN_SIZE:
        riff_bytes = data_bytes = _UNKNOWN_SIZE
    else:
        riff_bytes = data_bytes + WAV_HEADER_BYTES - 8
    return (
        struct.pack("<4sI4s", b"RIFF", riff_bytes, b"WAVE")
        + struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, 1, rate, 2 * rate, 2, 16)
        + struct.pack("<4sI", b"data", data_bytes)
    )
