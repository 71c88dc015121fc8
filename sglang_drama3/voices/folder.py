"""The operator's read-only folder of clips, each with its transcript beside it."""

import asyncio
import logging
import time
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from sglang_drama3.errors import RequestError
from sglang_drama3.prompt.builder import Clip
from sglang_drama3.script.cast import check_line
from sglang_drama3.takes import Codes
from sglang_drama3.voices import files
from sglang_drama3.voices.encoder import ClipEncoder
from sglang_drama3.voices.files import VoiceFileError, VoiceInfo, signature
from sglang_drama3.voices.textfile import Text, TextFileError, read_transcript, transcript_path

logger = logging.getLogger(__name__)

# Where two clips share a name, the earlier suffix wins.
AUDIO_SUFFIXES = (".wav", ".flac", ".aiff", ".m4a", ".mp3", ".ogg", ".opus", ".aac", ".webm")


def name_key(name: str) -> str:
    """Names match whatever their letter case and Unicode form."""
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", name.strip()).casefold())


def is_printable(name: str) -> bool:
    """U+200C and U+200D count, since Persian and Indic names are spelt with them."""
    return name.replace("\u200c", "").replace("\u200d", "").isprintable()


@dataclass(frozen=True, slots=True)
class _Version:
    """Stands for the present content of a clip and its transcript."""

    clip: Path
    signatures: tuple[tuple[int, ...] | None, ...]

    @classmethod
    def of(cls, clip: Path) -> "_Version":
        return cls(clip, (signature(clip), signature(transcript_path(clip) or clip)))


class VoiceFolder:
    """Follows changes to the folder. Codes are kept in `cache`, which may be lost at any time."""

    def __init__(
        self, path: Path, encoder: ClipEncoder, cache: Path, encoding: str | None = None
    ) -> None:
        """`encoding` is that of the transcripts that are not UTF-8."""
        if not path.is_dir():
            raise NotADirectoryError(f"the voices folder {path} is not a folder")
        self._path, self._encoder, self._cache, self._encoding = path, encoder, cache, encoding
        self._scanned: int | None = None  # the folder's modification time
        self._clips: dict[str, Path] = {}
        self._loaded: dict[str, tuple[_Version, Clip]] = {}
        self._listed: dict[_Version, VoiceInfo | None] = {}
        if not self._scan():
            logger.warning("%s has no clips (%s)", path, " ".join(AUDIO_SUFFIXES))
        if default := self._clips.get("default"):
            logger.warning("%s is used only if api.default_voice is set to default", default)
        for clip in self._clips.values():
            try:
                self._transcript(clip)
            except VoiceFileError as error:
                logger.warning("The voice %s is left out: %s", clip, error)

    def __contains__(self, key: str) -> bool:
        return key in self._scan()

    def voices(self) -> list[VoiceInfo]:
        """Those that can be used. Blocks, since it decodes each clip that it has not yet seen."""
        known = self._listed
        self._listed = listed = {
            version: known[version] if version in known else self._describe(version.clip)
            for version in map(_Version.of, self._scan().values())
        }
        return [info for info in listed.values() if info]

    async def get(self, key: str) -> Clip | None:
        if (path := self._scan().get(key)) is None:
            return None
        version, loaded = _Version.of(path), self._loaded.get(key)
        if loaded and loaded[0] == version:
            return loaded[1]
        try:
            transcript = await asyncio.to_thread(self._transcript, path)
            codes = await self._codes(await asyncio.to_thread(path.read_bytes), path.name)
        except OSError as error:
            raise VoiceFileError(f"{path.name} cannot be read") from error
        except RequestError as error:
            raise VoiceFileError(str(error)) from error
        self._loaded[key] = version, (clip := Clip(str(transcript), codes))
        return clip

    def _describe(self, clip: Path) -> VoiceInfo | None:
        try:
            transcript, data = self._transcript(clip), clip.read_bytes()
            self._encoder.check(data, clip.name)
            return VoiceInfo(
                clip.stem,
                str(transcript),
                uploaded=False,
                created_at=int(clip.stat().st_mtime),
                fingerprint=files.fingerprint(data, transcript),
                assumed_encoding=transcript.assumed,
            )
        except (VoiceFileError, RequestError, OSError) as error:
            logger.warning("The voice %s is left out: %s", clip, error)
            return None

    async def _codes(self, data: bytes, name: str) -> Codes:
        key, load = await self._encoder.key(data), lambda: self._encoder.load(data, name)
        return await self._encoder.encode_kept(self._cache, key, load)

    def _scan(self) -> dict[str, Path]:
        try:
            modified = self._path.stat().st_mtime_ns
        except OSError:
            return {}
        if modified != self._scanned:
            clips = [
                path
                for path in sorted(self._path.glob("[!.]*"))
                if path.suffix.lower() in AUDIO_SUFFIXES and is_printable(path.stem)
            ]
            clips.sort(key=lambda path: -AUDIO_SUFFIXES.index(path.suffix.lower()))
            self._clips = {name_key(path.stem): path for path in clips}
            # Timestamps are coarse: a second change soon after the first may not move this one.
            self._scanned = modified if abs(time.time_ns() - modified) > 2e9 else None
        return self._clips

    def _transcript(self, clip: Path) -> Text:
        try:
            transcript = read_transcript(clip, legacy=self._encoding)
            check_line(transcript, f"the transcript of {clip.name}")
        except (TextFileError, RequestError) as error:
            raise VoiceFileError(str(error)) from error
        if transcript.assumed:
            logger.warning(
                "The transcript of %s is not UTF-8, and was read as %s. If that is garbled, save "
                "it as UTF-8 or set api.voices.encoding",
                clip,
                transcript.reading,
            )
        return transcript
