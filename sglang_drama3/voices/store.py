"""Voices by name: the uploaded ones, and those of the read-only folder."""

import asyncio
import hashlib
import logging
import time
import unicodedata
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sglang_drama3.errors import BackendError, RequestError
from sglang_drama3.prompt.builder import Clip
from sglang_drama3.prompt.text import speaker_tag
from sglang_drama3.script.cast import check_line
from sglang_drama3.takes import Codes
from sglang_drama3.voices import files
from sglang_drama3.voices.encoder import ClipEncoder, LoadedClip
from sglang_drama3.voices.files import StoredVoice, VoiceFileError, VoiceInfo
from sglang_drama3.voices.folder import VoiceFolder, is_printable, name_key
from sglang_drama3.voices.settings import VoiceSettings

__all__ = ["VoiceInfo", "VoiceStore"]

logger = logging.getLogger(__name__)

MAX_NAME_CHARS = 128
MAX_TRANSCRIPT_CHARS = 8192
_CACHE = "cache"

_Sound = tuple[Codes, NDArray[np.int16]]


class VoiceStore:
    """The files are the only record, so servers that share a store see each other's uploads.

    A name in the read-only folder hides an upload of the same name.
    """

    def __init__(self, settings: VoiceSettings, encoder: ClipEncoder) -> None:
        self._path, self._max_uploaded = settings.store_path(), settings.max_uploaded
        self._encoder = encoder
        self._folder: VoiceFolder | None = None
        if settings.dir:
            folder, cache = Path(settings.dir).expanduser(), self._path / _CACHE
            self._folder = VoiceFolder(folder, encoder, cache, settings.encoding)
        # By the file's signature: the voice, or what is wrong with it.
        self._opened: dict[Path, tuple[tuple[int, ...], StoredVoice | str]] = {}
        self._writing = asyncio.Lock()
        files.remove_abandoned(self._path)

    async def get(self, name: str, field: str) -> Clip | None:
        """The voice as a reference, or None if there is none of that name."""
        if len(name) > 2 * MAX_NAME_CHARS:
            return None
        key = name_key(name)
        try:
            if self._folder and (clip := await self._folder.get(key)):
                return clip
            path = self._file(key)
            voice = (
                self._open(path)
                if self._is_unchanged(path)
                else await asyncio.to_thread(self._open, path)
            )
            if voice and voice.codec != self._encoder.codec:
                voice = await self._encode_again(path)
        except VoiceFileError as error:
            raise RequestError(field, f"names a voice that cannot be used: {error}") from error
        return Clip(voice.info.transcript or speaker_tag(0), voice.codes) if voice else None

    async def upload(
        self,
        name: str,
        data: bytes,
        transcript: str | None,
        details: dict[str, str | int],
        field: str = "audio_sample",
    ) -> tuple[VoiceInfo, bool]:
        """Encodes and stores a clip. Also says whether it replaced an earlier upload."""

        async def sound() -> _Sound:
            clip = await self._encoder.load(data, field, need_samples=True)
            assert clip.samples is not None
            samples = await asyncio.to_thread(_to_16_bits, clip.samples)
            return await self._encoder.encode(clip), samples

        return await self.add(name, transcript, details, sound)

    async def add(
        self,
        name: str,
        transcript: str | None,
        details: dict[str, str | int],
        sound: Callable[[], Awaitable[_Sound]],
    ) -> tuple[VoiceInfo, bool]:
        """`sound` gives the codes and their samples. It is called once all else has passed."""
        name = _check_name(name)
        self._refuse_read_only(name)
        path = self._file(name_key(name))
        if len(transcript or "") > MAX_TRANSCRIPT_CHARS:
            raise RequestError("ref_text", f"must have at most {MAX_TRANSCRIPT_CHARS} characters")
        if transcript is not None:
            check_line(transcript, "ref_text")
        await asyncio.to_thread(self._check_room, path)
        codes, samples = await sound()
        info = VoiceInfo(name, transcript or "", True, int(time.time()), dict(details))
        voice = StoredVoice(info, codes, self._encoder.codec)

        async def save() -> bool:
            async with self._writing:
                return await asyncio.to_thread(self._save, path, voice, samples)

        return info, await asyncio.shield(save())  # the lock must outlast a caller who leaves

    async def delete(self, name: str) -> bool:
        """Removes an upload; False if there is none of that name."""
        if len(name) > 2 * MAX_NAME_CHARS:
            return False
        path = self._file(name_key(name))
        async with self._writing:
            self._opened.pop(path, None)
            try:
                await asyncio.to_thread(path.unlink)
            except (FileNotFoundError, NotADirectoryError):
                self._refuse_read_only(name)
                return False
        return True

    def _is_unchanged(self, path: Path) -> bool:
        return files.signature(path) == self._opened.get(path, (None,))[0]

    def _open(self, path: Path) -> StoredVoice | None:
        """Blocks if the file has changed, since all of it is checked."""
        signature, opened = files.signature(path), self._opened.get(path)
        if signature is None:
            self._opened.pop(path, None)
            return None
        if opened is None or opened[0] != signature:
            opened = self._opened[path] = signature, self._read(path)
        if isinstance(opened[1], str):
            raise VoiceFileError(opened[1])
        return opened[1]

    def _read(self, path: Path) -> StoredVoice | str:
        try:
            voice = files.read_voice(path)
            if path != self._file(name_key(voice.info.name)):
                raise files.damaged(path)
        except VoiceFileError as error:
            logger.warning("The voice in %s is left out: %s", path, error)
            if isinstance(error.__cause__, OSError):  # may pass while the file stays as it is
                raise
            return str(error)
        return voice

    async def _encode_again(self, path: Path) -> StoredVoice | None:
        """Codes mean nothing to another codec, so the voice is encoded from its samples.

        Its file stays as it is, since a server with the first codec may use the store again.
        """
        async with self._writing:
            voice = await asyncio.to_thread(self._open, path)
            if voice is None or voice.codec == self._encoder.codec:
                return voice
            signature = self._opened[path][0]
            samples = await asyncio.to_thread(files.read_samples, path)
            key = f"samples-{await self._encoder.key(samples.tobytes())}"

            async def load() -> LoadedClip:
                return LoadedClip(key, len(samples), samples=samples / np.float32(32768))

            codes = await self._encoder.encode_kept(self._path / _CACHE, key, load)
            voice = replace(voice, codes=codes, codec=self._encoder.codec)
            self._opened[path] = signature, voice
            return voice

    def _save(self, path: Path, voice: StoredVoice, samples: NDArray[np.int16]) -> bool:
        self._check_room(path)
        replaced = path.exists()
        try:
            files.write_voice(path, voice, samples)
        except OSError as error:
            logger.error("Cannot write %s: %s", path, error)
            raise BackendError(f"the voice store cannot be written: {error.strerror}") from error
        return replaced

    def _check_room(self, path: Path) -> None:
        stored = self._stored()
        if path not in stored and len(stored) >= self._max_uploaded:
            raise RequestError(
                "name", f"the limit of {self._max_uploaded} uploaded voices is reached; delete one"
            )

    def _refuse_read_only(self, name: str) -> None:
        if self._folder and name_key(name) in self._folder:
            raise RequestError("name", "belongs to the server's read-only folder of voices")

    def _file(self, key: str) -> Path:
        """Hashed, so that no name is unsafe or too long for the file system."""
        digest = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
        return self._path / f"{digest[:32]}{files.SUFFIX}"

    def _stored(self) -> list[Path]:
        return [*self._path.glob(f"*{files.SUFFIX}")]

    def _infos(self, uploaded_only: bool) -> list[VoiceInfo]:
        found = {}
        for path in self._stored():
            with suppress(VoiceFileError):  # it has been logged
                if voice := self._open(path):
                    found[name_key(voice.info.name)] = voice.info
        if self._folder:
            found = {key: info for key, info in found.items() if key not in self._folder}
        if self._folder and not uploaded_only:
            found |= {name_key(info.name): info for info in self._folder.voices()}
        return [found[key] for key in sorted(found)]

    # Last, since its name hides the built-in `list` from the annotations below it.
    async def list(self, uploaded_only: bool = False) -> list[VoiceInfo]:
        """Every voice that can be used, by name. The folder's first listing decodes its clips."""
        return await asyncio.to_thread(self._infos, uploaded_only)


def _to_16_bits(samples: NDArray[np.float32]) -> NDArray[np.int16]:
    return np.clip(np.rint(samples * 32768), -32768, 32767).astype(np.int16)


def _check_name(name: str) -> str:
    name = unicodedata.normalize("NFC", name.strip()) if len(name) <= 2 * MAX_NAME_CHARS else ""
    # A name must be able to stand in the path of the DELETE route.
    usable = is_printable(name) and name.strip(".\u200c\u200d") and not {"/", "\\"} & set(name)
    if not usable or len(name) > MAX_NAME_CHARS:
        raise RequestError(
            "name", f"must have 1 to {MAX_NAME_CHARS} printable characters, and no slash"
        )
    if name_key(name) == "default":
        raise RequestError("name", '"default" is reserved; choose another name')
    return name
