"""The file format of a stored voice. Every later release must be able to read format 1.

A voice is one safetensors file, named by the first 32 hex digits of the SHA-256 of its
`name_key`:

    codes      int32 [codebooks, frames]
    samples    int16 [n], mono at the codec's rate, so that another codec can encode them again
    metadata   "format": "1"; "voice": a JSON object with `name`, `transcript`, `created_at`
               (Unix seconds), `details` and `codec` (the fingerprint of what made the codes);
               "sha256": the checksum of all these

Release 0.1 wrote no checksum and ignores it, so its servers can share a store with later ones.
"""

import hashlib
import io
import json
import logging
import os
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from sglang_drama3.takes import Codes

logger = logging.getLogger(__name__)

FORMAT = 1
SUFFIX = ".voice"
_PARTIAL = ".partial"
_ABANDONED_AFTER_S = 3600
_RECORD = {"name": str, "transcript": str, "created_at": int, "details": dict, "codec": str}


class VoiceFileError(ValueError):
    """A voice's files cannot be used. The message names no folder: callers may see it."""


@dataclass(frozen=True, slots=True)
class VoiceInfo:
    name: str
    transcript: str
    uploaded: bool
    created_at: int
    details: dict[str, str | int] = field(default_factory=dict)
    fingerprint: str = field(default="", compare=False)
    assumed_encoding: str | None = None  # of a transcript in the folder that is not UTF-8


@dataclass(frozen=True, slots=True)
class StoredVoice:
    info: VoiceInfo
    codes: Codes
    codec: str


def fingerprint(sound: bytes | NDArray[np.int16], transcript: str) -> str:
    """Changes with a voice's clip or words, but not with its name, its codes or its server."""
    digest = hashlib.sha256(sound)  # type: ignore[arg-type]
    digest.update(transcript.encode(errors="surrogatepass"))
    return digest.hexdigest()[:16]


def write_voice(path: Path, voice: StoredVoice, samples: NDArray[np.int16]) -> None:
    info = voice.info
    record = json.dumps(
        {
            "name": info.name,
            "transcript": info.transcript,
            "created_at": info.created_at,
            "details": info.details,
            "codec": voice.codec,
        }
    )
    codes, samples = np.ascontiguousarray(voice.codes, np.int32), np.ascontiguousarray(samples)
    metadata = {"format": str(FORMAT), "voice": record, "sha256": _checksum(record, codes, samples)}
    write_atomically(path, save({"codes": codes, "samples": samples}, metadata))


def read_voice(path: Path) -> StoredVoice:
    return _read(path)[0]


def read_samples(path: Path) -> NDArray[np.int16]:
    return _read(path)[1]


def _read(path: Path) -> tuple[StoredVoice, NDArray[np.int16]]:
    try:
        with safe_open(path, "np") as file:
            metadata = file.metadata()
            if (version := int(metadata["format"])) == FORMAT:
                return _checked(metadata, file.get_tensor("codes"), file.get_tensor("samples"))
    except OSError as error:
        raise VoiceFileError(f"its file {path.name} is unreadable") from error
    except (SafetensorError, LookupError, TypeError, ValueError) as error:
        raise damaged(path) from error
    raise VoiceFileError(
        f"its file {path.name} has format {version}; this release reads format {FORMAT}"
    )


def damaged(path: Path) -> VoiceFileError:
    return VoiceFileError(f"its file {path.name} is damaged; restore it, or upload the voice again")


def _checked(
    metadata: dict[str, str], codes: Codes, samples: NDArray[np.int16]
) -> tuple[StoredVoice, NDArray[np.int16]]:
    # Any third key must be the checksum, so that damage to its name cannot turn the check off.
    if len(metadata) > 2 and metadata["sha256"] != _checksum(metadata["voice"], codes, samples):
        raise ValueError("the checksum differs")
    layout = codes.dtype, codes.ndim, samples.dtype, samples.ndim
    if layout != (np.int32, 2, np.int16, 1) or codes.min() < 0:
        raise ValueError("the arrays are not a voice's")
    record = json.loads(metadata["voice"])
    if {key: type(record[key]) for key in _RECORD} != _RECORD:
        raise ValueError("the record is not a voice's")
    name, words = record["name"], record["transcript"]
    facts = record["created_at"], record["details"], fingerprint(samples, words)
    return StoredVoice(VoiceInfo(name, words, True, *facts), codes, record["codec"]), samples


def _checksum(record: str, codes: Codes, samples: NDArray[np.int16]) -> str:
    digest = hashlib.sha256(f"{record}\n{codes.shape[0]}x{codes.shape[1]}\n".encode())
    digest.update(codes.data)
    digest.update(samples.data)
    return digest.hexdigest()


def write_codes(path: Path, codes: Codes) -> None:
    """A `.npy` file, then its SHA-256, which NumPy does not read."""
    np.save(content := io.BytesIO(), codes)
    write_atomically(path, content.getvalue() + hashlib.sha256(content.getvalue()).digest())


def read_codes(path: Path) -> Codes | None:
    """None if the file is missing or damaged. Release 0.1 wrote no checksum."""
    try:
        data = path.read_bytes()
        codes: Codes = np.load(content := io.BytesIO(data))
        end = content.tell()
        if data[end:] in (b"", hashlib.sha256(data[:end]).digest()):
            return codes
    except FileNotFoundError:
        return None
    except (OSError, ValueError, EOFError, SyntaxError, TypeError, TokenError):
        pass
    logger.warning("%s is damaged or unreadable, so its clip is encoded again", path)
    return None


def write_atomically(path: Path, content: bytes) -> None:
    """After a kill or a power cut, `path` holds its old content or all of the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(secrets.token_hex(8) + _PARTIAL)
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def remove_abandoned(folder: Path) -> None:
    """Clears what killed writers left. Fresh files may be another live server's."""
    for partial in folder.glob(f"*{_PARTIAL}"):
        with suppress(OSError):
            if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER_S:
                partial.unlink()


def signature(path: Path) -> tuple[int, ...] | None:
    """Changes whenever the file does; None if it is not there."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
