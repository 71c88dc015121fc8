"""Turns audio files into codes, once for each distinct file."""

import asyncio
import hashlib
import logging
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from sglang_drama3.clips.recording import Clip, Recording
from sglang_drama3.codec.config import WEIGHTS_FILE
from sglang_drama3.errors import CheckpointError, RequestError
from sglang_drama3.takes import Backend, Codes, Resamples
from sglang_drama3.voices.files import read_codes, write_codes
from sglang_drama3.voices.sharing import SharedWork

logger = logging.getLogger(__name__)

Samples = NDArray[np.float32]
# (file content, field to blame) -> a clip that the backend takes. Raises RequestError.
Decode = Callable[[bytes, str], Clip]

_INLINE_HASH_BYTES = 32 << 10  # hashed in about the time that a thread takes to wake and report
_BLOCK, _BLOCKS, _TAIL = 1 << 14, 64, 1 << 18


@dataclass(frozen=True, slots=True, weakref_slot=True)
class LoadedClip:
    """An audio file that has passed the decoder's checks. It holds codes or sound."""

    key: str
    length: int  # in samples
    codes: Codes | None = None
    samples: Samples | None = None  # at the codec's rate
    recording: Recording | None = None


class ClipEncoder:
    """Keys are hashes of the codec and the file's content, never names or paths."""

    def __init__(self, backend: Backend, decode: Decode, codec: str, max_clips: int = 2048) -> None:
        self.codec = codec
        self._backend, self._decode, self._max_clips = backend, decode, max_clips
        self._encoded: OrderedDict[str, LoadedClip] = OrderedDict()
        self._decoded: WeakValueDictionary[str, LoadedClip] = WeakValueDictionary()  # in use
        self._decoding: SharedWork[Clip] = SharedWork()
        self._encoding: SharedWork[Codes] = SharedWork()

    async def key(self, data: bytes) -> str:
        digest = hashlib.sha256(self.codec.encode())
        if len(data) > _INLINE_HASH_BYTES:
            await asyncio.to_thread(digest.update, data)
        else:
            digest.update(data)
        return digest.hexdigest()

    def check(self, data: bytes, field: str) -> None:
        """Raises what `load` would. Blocks."""
        self._decode(data, field)

    async def load(self, data: bytes, field: str, need_samples: bool = False) -> LoadedClip:
        """The cheap half, so that a caller can add up lengths before anything is encoded."""
        key = await self.key(data)
        if key in self._encoded and not need_samples:
            self._encoded.move_to_end(key)
            return self._encoded[key]
        clip = self._decoded.get(key) or await self._read(key, data, field)
        if need_samples and clip.recording is not None:
            return replace(clip, samples=await asyncio.to_thread(clip.recording.resampled))
        return clip

    async def _read(self, key: str, data: bytes, field: str) -> LoadedClip:
        run = asyncio.get_running_loop().run_in_executor
        try:
            sound = await self._decoding.result(key, lambda: run(None, self._decode, data, field))
        except RequestError as error:  # it may blame the field of another caller
            raise RequestError(field, str(error).removeprefix(f"{error.field}: ")) from None
        if isinstance(sound, Recording):
            return self._decoded.setdefault(key, LoadedClip(key, len(sound), recording=sound))
        return self._decoded.setdefault(key, LoadedClip(key, len(sound), samples=sound))

    async def encode(self, clip: LoadedClip) -> Codes:
        """Callers that ask for one clip together share the work, which ends if they all leave."""
        clip = self._encoded.get(clip.key, clip)
        if clip.codes is not None:
            return clip.codes
        return await self._encoding.result(clip.key, lambda: self._encode(clip))

    async def encode_kept(
        self, cache: Path, key: str, load: Callable[[], Awaitable[LoadedClip]]
    ) -> Codes:
        """Keeps the codes in the folder `cache`, so that they are the same after a restart."""
        path = cache / f"{key}.npy"
        if (codes := await asyncio.to_thread(read_codes, path)) is not None:
            return codes
        codes = await self.encode(await load())
        try:
            await asyncio.to_thread(write_codes, path, codes)
        except OSError as error:
            logger.warning("A voice will be encoded again after a restart: %s", error)
        return codes

    async def _encode(self, clip: LoadedClip) -> Codes:
        if clip.recording is None:
            assert clip.samples is not None
            codes = await self._backend.encode(clip.samples)
        else:
            assert isinstance(self._backend, Resamples)
            codes = await self._backend.encode_recording(clip.recording)
        self._encoded[clip.key] = LoadedClip(clip.key, clip.length, codes)
        if len(self._encoded) > self._max_clips:
            self._encoded.popitem(last=False)
        return codes


def codec_id(folder: Path) -> str:
    """A fingerprint of a checkpoint's codec that does not read all 2 GB of it.

    The file is a zip archive, whose directory at the end has a checksum of every tensor. Blocks
    from all over it cover files that were saved without checksums.
    """
    path, digest = folder / WEIGHTS_FILE, hashlib.sha256()
    try:
        size = path.stat().st_size
        with path.open("rb") as weights:
            for block in range(_BLOCKS):
                weights.seek(block * size // _BLOCKS)
                digest.update(weights.read(_BLOCK))
            weights.seek(max(0, size - _TAIL))
            digest.update(weights.read())
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
    return digest.hexdigest()[:32]
