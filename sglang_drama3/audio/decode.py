"""Decodes a reference clip, whatever its container, rate, depth and channel count."""

import io
import math
import wave
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import soundfile
from numpy.typing import NDArray

from sglang_drama3.clips.recording import Clip, Recording, kept_rates, samples_of
from sglang_drama3.clips.resampling import resample
from sglang_drama3.errors import RequestError

if TYPE_CHECKING:
    import av

_Samples: TypeAlias = NDArray[np.float32]
_Block: TypeAlias = tuple[int, _Samples]  # the rate, and [channels, samples]

MAX_SECONDS = 60.0
_MIN_SECONDS = 0.04
_MIN_RATE, _MAX_RATE = 4000, 384_000
_MAX_CHANNELS = 16
_MIN_SWING = 2e-4  # peak to peak; the dither of 16-bit silence stays below it
_MAX_PEAK = 4.0  # lossy decoders overshoot 1; integers stored as floats go far beyond
_OPPOSED_POWER = 0.7  # of the channels' own; two alike then have a correlation below -0.3
_OPPOSED_SHARE = 0.2  # of a clip's energy; wide stereo has opposed moments too
_BLOCK_FRAMES = 1 << 16
_PLAIN_HEADER_BYTES = 1024
_SNDFILE_MAGIC = (b"RIFF", b"RIFX", b"RF64", b"fLaC", b"FORM")
_UNKNOWN_FRAMES = 1 << 40
# Not FFmpeg's playlist formats, which would open the files and URLs that they name.
_DEMUXERS = "wav,w64,aiff,au,caf,flac,mp3,aac,ogg,mov,matroska,asf,avi,flv,mpeg,mpegts,amr,ac3,wv"
_AMR_RATES = {"amrnb": 8000, "amrwb": 16000}
_AMR_FRAMES_PER_SECOND = 50
_NOT_AUDIO = "is not audio that can be decoded; send WAV, FLAC, mp3, m4a, Ogg, Opus or WebM"


def decode(
    data: bytes, sample_rate: int, field: str = "audio", max_seconds: float = MAX_SECONDS
) -> _Samples:
    """Mono samples in -1..1 at `sample_rate`. Blocks, so call it off the event loop.

    Raises `RequestError` for `field`, and stops decoding as soon as the clip is too long.
    """
    return samples_of(read_clip(data, sample_rate, field, max_seconds))


def read_clip(
    data: bytes, sample_rate: int, field: str = "audio", max_seconds: float = MAX_SECONDS
) -> Clip:
    """As `decode`, but a clip of a usual rate keeps it."""
    average = _Average()
    clips = _mono_clips(data, field, max_seconds, average)
    if average.cancels:  # read again, since all channels of a small file can fill a gigabyte
        loudest = average.loudest
        clips = _mono_clips(data, field, max_seconds, lambda planes: _channel(planes, loudest))
    _check_level([clip for _, clip in clips], field)
    (rate, first), *others = clips
    if not others and rate != sample_rate and rate in kept_rates(sample_rate):
        return Recording(first, rate, sample_rate)
    return _joined([resample(clip, rate, sample_rate) for rate, clip in clips])


class _Average:
    """Averages channels, and notices when that cancels the sound, as a miswired microphone does.

    The power of the sum of unrelated channels is the sum of their powers. That of channels which
    hear the same voice is more, unless they oppose each other.
    """

    def __init__(self) -> None:
        self._energies, self._opposed = np.zeros(_MAX_CHANNELS), 0.0

    def __call__(self, planes: _Samples) -> _Samples:
        channels, length = planes.shape
        if channels == 1 or not length:
            return planes[0]
        with np.errstate(over="ignore", invalid="ignore"):  # such samples are refused later
            total = sum(planes[1:], start=planes[0])
            powers = np.array([plane.var() for plane in planes], np.float64)
            self._energies[:channels] += powers * length
            if total.var() < _OPPOSED_POWER * powers.sum():
                self._opposed += powers.sum() * length
            return total / np.float32(channels)

    @property
    def cancels(self) -> bool:
        return self._opposed > _OPPOSED_SHARE * self._energies.sum()

    @property
    def loudest(self) -> int:
        return int(self._energies.argmax())


def _channel(planes: _Samples, index: int) -> _Samples:
    return planes[min(index, len(planes) - 1)].copy()  # a joined file may have fewer midway


def _mono_clips(
    data: bytes, field: str, max_seconds: float, mix: Callable[[_Samples], _Samples]
) -> list[tuple[int, _Samples]]:
    """One for each rate, since joined mp3 files change it midway."""
    runs: list[tuple[int, list[_Samples]]] = []
    seconds = 0.0
    with closing(_blocks(data, field, max_seconds)) as blocks:
        for rate, planes in blocks:
            seconds += planes.shape[1] / rate
            _check_length(seconds, field, max_seconds)
            if not runs or runs[-1][0] != rate:
                runs.append((rate, []))
            runs[-1][1].append(mix(planes))
    if seconds < _MIN_SECONDS:
        raise RequestError(field, f"the clip is too short: {seconds:.3f} s")
    return [(rate, _joined(parts)) for rate, parts in runs]


def _blocks(data: bytes, field: str, max_seconds: float) -> Generator[_Block, None, None]:
    if plain := _plain_wav(data, field, max_seconds):
        yield plain
        return
    file = _open_lossless(_after_id3(data))
    if file is None:
        yield from _ffmpeg_blocks(data, field)
        return
    with file:
        _check_layout(file.samplerate, file.channels, field)
        _check_length(file.frames / file.samplerate, field, max_seconds)
        try:
            while len(block := file.read(_BLOCK_FRAMES, dtype="float32", always_2d=True)):
                yield file.samplerate, block.T
        except soundfile.SoundFileError:
            raise RequestError(field, "the audio file is damaged or cut short") from None


def _plain_wav(data: bytes, field: str, max_seconds: float) -> _Block | None:
    """A whole 16-bit mono WAV, as most clips are.

    libsndfile gives the same samples, but it reads through some fifty calls back into Python, and
    each takes the GIL from the event loop.
    """
    try:
        with wave.open(header := io.BytesIO(data[:_PLAIN_HEADER_BYTES])) as file:
            channels, width, rate, frames, *_ = file.getparams()
            start = header.tell()
    except (wave.Error, EOFError, RuntimeError):
        return None
    if (channels, width) != (1, 2) or not 0 < frames <= (len(data) - start) // 2:
        return None
    _check_layout(rate, channels, field)
    _check_length(frames / rate, field, max_seconds)
    stored = np.frombuffer(data, "<i2", frames, start)
    return rate, np.multiply(stored[None], 2**-15, dtype=np.float32)


def _after_id3(data: bytes) -> bytes:
    """Some music players put mp3's tag in front of a WAV file, where no decoder expects it."""
    if not data.startswith(b"ID3"):
        return data
    size = sum(byte << 7 * place for place, byte in enumerate(reversed(data[6:10])))
    return data[10 + size :]


def _open_lossless(data: bytes) -> soundfile.SoundFile | None:
    """WAV, AIFF or FLAC that states its length; these need no FFmpeg."""
    if not data.startswith(_SNDFILE_MAGIC):
        return None
    try:
        file = soundfile.SoundFile(io.BytesIO(data))
    except soundfile.SoundFileError:
        return None
    if 0 < file.frames < _UNKNOWN_FRAMES:
        return file
    file.close()
    return None


def _ffmpeg_blocks(data: bytes, field: str) -> Iterator[_Block]:
    import av

    options = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "none"}
    try:
        with av.open(
            io.BytesIO(data), "r", container_options=options, metadata_errors="ignore"
        ) as container:
            if not container.streams.audio or container.streams.audio[0].codec_context is None:
                raise RequestError(field, _NOT_AUDIO)
            stream, decoded = container.streams.audio[0], False
            amr_rate = _AMR_RATES.get(stream.codec_context.name)
            for packet in container.demux(stream):
                try:
                    frames = packet.decode()
                except av.FFmpegError as error:
                    if amr_rate:  # FFmpeg cannot decode the frames in which AMR codes a pause
                        pause = amr_rate // _AMR_FRAMES_PER_SECOND
                        yield amr_rate, np.zeros((1, pause), np.float32)
                    elif not isinstance(error, av.InvalidDataError):
                        raise
                    continue  # a tag between frames, or a last frame cut short
                for frame in frames:
                    assert isinstance(frame, av.AudioFrame)
                    channels = frame.layout.nb_channels
                    _check_layout(frame.sample_rate, channels, field)
                    decoded = True
                    yield frame.sample_rate, _planes(frame, channels)
            if not decoded:
                raise RequestError(field, _NOT_AUDIO)
    except RequestError:
        raise
    except (av.FFmpegError, ValueError, OSError):
        raise RequestError(field, _NOT_AUDIO) from None


def _planes(frame: "av.AudioFrame", channels: int) -> _Samples:
    """[channels, samples] in -1..1."""
    stored: NDArray[Any] = frame.to_ndarray()
    if not frame.format.is_planar:
        stored = stored.reshape(-1, channels).T
    if stored.dtype == np.uint8:
        stored = (stored ^ 0x80).view(np.int8)
    with np.errstate(over="ignore"):
        samples = stored.astype(np.float32)
    if stored.dtype.kind == "i":
        samples /= 2.0 ** (8 * stored.itemsize - 1)
    return samples


def _joined(parts: list[_Samples]) -> _Samples:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _check_layout(rate: int, channels: int, field: str) -> None:
    if not _MIN_RATE <= rate <= _MAX_RATE:
        raise RequestError(field, f"the rate is {rate} Hz; send {_MIN_RATE} to {_MAX_RATE} Hz")
    if not 1 <= channels <= _MAX_CHANNELS:
        raise RequestError(field, f"the clip has {channels} channels; send 1 to {_MAX_CHANNELS}")


def _check_length(seconds: float, field: str, max_seconds: float) -> None:
    if seconds > max_seconds + 0.1:  # lossy encoders pad a clip that was cut to the limit
        raise RequestError(field, f"the clip is longer than {max_seconds:g} s")


def _check_level(clips: list[_Samples], field: str) -> None:
    ends = [float(end) for clip in clips if len(clip) for end in (clip.min(), clip.max())]
    if not all(map(math.isfinite, ends)):
        raise RequestError(field, "the clip has samples that are NaN or infinite")
    low, high = min(ends), max(ends)
    if max(-low, high) > _MAX_PEAK:
        raise RequestError(field, f"samples reach {max(-low, high):.3g}; scale them to -1..1")
    if high - low < _MIN_SWING:
        raise RequestError(field, "the clip is silent")
