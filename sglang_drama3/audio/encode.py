"""Turns the model's samples into the bytes of a reply, as a stream or as one file."""

import asyncio
import contextlib
import io
import os
import tempfile
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO, Any, TypeVar

import numpy as np

from sglang_drama3.audio.effects import Gain, Resampler, Samples, Stretcher, compand
from sglang_drama3.audio.formats import WAV_HEADER_BYTES, Format, wav_header

_Result = TypeVar("_Result")
_Effect = Stretcher | Resampler | Gain

_MEMORY_BYTES = 8 << 20  # a longer file moves to disk
_BLOCK_BYTES = 1 << 20
_INLINE_SAMPLES = 1 << 14  # cost the event loop about as much as a trip to a thread
_NO_SAMPLES: Samples = np.empty(0, np.int16)

# Not the loop's default pool: running streams must not wait behind new requests' references.
_POOL = ThreadPoolExecutor(max(2, min(16, os.cpu_count() or 1)), "drama3-encode")


@dataclass(frozen=True, slots=True)
class Output:
    """The audio that a caller asked for."""

    format: Format
    source_rate: int
    rate: int
    speed: float = 1.0
    volume: float = 0.0  # dB
    bit_rate: int = 0  # 0: the format's own

    @property
    def light(self) -> bool:
        """Whether a short packet may be encoded on the event loop."""
        return not self.format.codec and self.speed == 1.0

    @property
    def plain(self) -> bool:
        """Whether the model's samples go out as they are."""
        changed = self.rate != self.source_rate or self.volume or self.format.companding
        return self.light and not changed


class StreamEncoder:
    """Gives each packet's bytes as soon as the format allows. Plain audio is not even copied."""

    def __init__(self, output: Output) -> None:
        self._header = wav_header(output.rate, None) if output.format.name == "wav" else b""
        self._pipe = _Pipe()
        self._chain = None if output.plain else _Chain(output, self._pipe, live=True)
        self._light = output.light

    async def write(self, samples: Samples) -> bytes | memoryview:
        if self._chain is None:
            return self._after_header(samples.data.cast("B"))
        return await self._run(len(samples), self._chain.write, samples, False)

    async def pause(self) -> bytes | memoryview:
        """What the effects hold back, for when no samples will follow soon. The file goes on."""
        if self._chain is None:
            return self._after_header(b"")
        return await self._run(0, self._chain.pause)

    async def finish(self) -> bytes | memoryview:
        if self._chain is None:
            return self._after_header(b"")
        return await self._run(0, self._chain.write, _NO_SAMPLES, True)

    def close(self) -> None:
        if self._chain is not None and not self._light:
            _POOL.submit(self._chain.close)

    async def _run(
        self, samples: int, work: Callable[..., None], *arguments: Any
    ) -> bytes | memoryview:
        if self._light and samples <= _INLINE_SAMPLES:
            work(*arguments)
        else:
            await _in_pool(work, *arguments)
        return self._after_header(self._pipe.take())

    def _after_header(self, data: bytes | memoryview) -> bytes | memoryview:
        header, self._header = self._header, b""
        return header + data if header else data


class FileEncoder:
    """Builds one file whose header states its length, in bounded memory."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115
        self._chain = _Chain(output, self._file, live=False)
        self._header_bytes = WAV_HEADER_BYTES if output.format.name == "wav" else 0
        self._file.write(bytes(self._header_bytes))
        self.size = 0

    async def write(self, samples: Samples) -> None:
        await self._run(self._output.plain, self._chain.write, samples, False)

    async def finish(self) -> None:
        await self._run(self._output.plain, self._chain.write, _NO_SAMPLES, True)
        self.size = self._file.seek(0, io.SEEK_END)
        if self._header_bytes:
            self._file.seek(0)
            self._file.write(wav_header(self._output.rate, self.size - self._header_bytes))

    async def blocks(self, block_bytes: int = _BLOCK_BYTES) -> AsyncIterator[bytes]:
        """The finished file."""
        self._file.seek(0)
        for _ in range(0, self.size, block_bytes):
            yield await self._run(self.size <= _MEMORY_BYTES, self._file.read, block_bytes)

    def close(self) -> None:
        if self._output.plain and self._file.tell() <= _MEMORY_BYTES:
            self._file.close()
        else:
            _POOL.submit(self._close)

    def _close(self) -> None:
        with self._file:
            self._chain.close()

    async def _run(self, quick: bool, work: Callable[..., _Result], *arguments: Any) -> _Result:
        if quick and self._file.tell() < _MEMORY_BYTES - _BLOCK_BYTES:
            return work(*arguments)
        return await _in_pool(work, *arguments)


def _in_pool(work: Callable[..., _Result], *arguments: Any) -> "asyncio.Future[_Result]":
    return asyncio.get_running_loop().run_in_executor(_POOL, work, *arguments)


class _Pipe:
    """A file that cannot seek, so muxers write their streaming form."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def write(self, data: bytes | memoryview) -> int:
        self._parts.append(bytes(data))
        return len(data)

    def take(self) -> bytes:
        parts, self._parts = self._parts, []
        return b"".join(parts)


class _Chain:
    """Tempo, rate, level, then codec. Set up by its first `write`, which may run off the loop."""

    def __init__(self, output: Output, sink: "IO[bytes] | _Pipe", live: bool) -> None:
        self._output, self._sink, self._live = output, sink, live
        self._effects: list[_Effect] | None = None
        self._compressor: _Compressor | None = None
        self._lock = threading.Lock()  # a cancelled request closes while a write still runs

    def write(self, samples: Samples, last: bool) -> None:
        with self._lock:
            self._encode(self._apply_effects(samples, last), last)

    def pause(self) -> None:
        with self._lock:
            self._encode(self._apply_effects(_NO_SAMPLES, True), False)
            self._effects = None

    def close(self) -> None:
        with self._lock:
            if self._compressor is not None:
                self._compressor.close()

    def _apply_effects(self, samples: Samples, last: bool) -> Samples:
        if self._effects is None:
            self._effects = self._set_up()
        for effect in self._effects:
            samples = effect.process(samples, last)
        return samples

    def _encode(self, samples: Samples, last: bool) -> None:
        if self._output.format.codec:
            if self._compressor is None:
                self._compressor = _Compressor(self._output, self._sink, self._live)
            self._compressor.write(samples, last)
        elif law := self._output.format.companding:
            self._sink.write(compand(samples, law))
        elif len(samples):
            self._sink.write(samples.data.cast("B"))

    def _set_up(self) -> list[_Effect]:
        output = self._output
        effects: list[_Effect] = []
        if output.speed != 1.0:
            effects.append(Stretcher(output.source_rate, output.speed))
        if output.rate != output.source_rate:
            effects.append(Resampler(output.source_rate, output.rate))
        if output.volume:
            effects.append(Gain(output.volume))
        return effects


class _Compressor:
    def __init__(self, output: Output, sink: "IO[bytes] | _Pipe", live: bool) -> None:
        import av

        self._rate, self._position = output.rate, 0
        options = {"fflags": "+bitexact"}  # no version tags or random stream serials
        codec_options = {}
        if output.format.name == "mp3":
            options["id3v2_version"] = "0"
        if output.format.name == "aac":
            codec_options["aac_coder"] = "fast"
        if live:
            options["flush_packets"] = "1"
            if output.format.name == "opus":
                options["page_duration"] = "20000"  # microseconds; the default holds back 1 s
            if output.format.name == "flac":
                codec_options["frame_size"] = "1024"
        self._container = av.open(sink, "w", output.format.container, container_options=options)
        stream = self._container.add_stream(
            output.format.codec, rate=output.rate, layout="mono", options=codec_options
        )
        assert isinstance(stream, av.AudioStream)
        stream.codec_context.thread_count = 1
        if output.bit_rate:
            stream.bit_rate = output.bit_rate
        elif output.format.bit_rate:
            stream.bit_rate = min(output.format.bit_rate, 4 * output.rate // 16000 * 16000)
        self._stream = stream
        self._container.start_encoding()

    def write(self, samples: Samples, last: bool) -> None:
        import av

        if len(samples):
            frame = av.AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")
            frame.sample_rate, frame.pts = self._rate, self._position
            self._position += len(samples)
            self._container.mux(self._stream.encode(frame))
        if last:
            self._container.mux(self._stream.encode(None))
            self._container.close()

    def close(self) -> None:
        with contextlib.suppress(ValueError):  # the file may be closed already
            self._container.close()
