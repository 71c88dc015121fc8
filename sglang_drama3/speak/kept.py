"""The folder of kept takes. Every later release must be able to read format 1.

    takes/KEY.wav     A take, named by the `digest` of all that shapes it. After the 44-byte header
                      and the samples comes a chunk `take`: a CRC-32, then JSON with `format`,
                      `seed`, `chunks` and `guard`. The CRC covers samples, header and JSON
    voices/NAME.json  A voice that was made here: `format`, `number`, `text` and `vq_codes`.
                      NAME-NUMBER.wav and .txt are the same voice as a clip
    work.json         `format` and the fields of `State`, where a missing one has its default

Each JSON file also has a `checksum`: the `digest` of its other keys.
"""

import fcntl
import hashlib
import json
import os
import secrets
import struct
import zlib
from collections.abc import AsyncIterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, BinaryIO

from sglang_drama3.audio.formats import WAV_HEADER_BYTES, wav_header
from sglang_drama3.speak.client import Server
from sglang_drama3.speak.console import say
from sglang_drama3.speak.work import SpeakError
from sglang_drama3.voices.files import write_atomically

FORMAT = 1
_BLOCK_BYTES = 1 << 20
_CHUNK = struct.Struct("<4sII")  # name, size, checksum


def digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:24]


def derived_seed(*facts: object) -> int:
    return int(digest(*facts)[:8], 16)


@dataclass(frozen=True, slots=True)
class Take:
    path: Path
    rate: int
    samples: int
    seed: int
    chunks: list[dict[str, Any]]  # the outcome's, like `guard`
    guard: list[dict[str, Any]]

    @property
    def cut(self) -> list[str]:
        """The text of each chunk that may lack words."""
        given_up = {event["chunk"] for event in self.guard if event["action"] == "ended"}
        return [
            chunk["text"]
            for index, chunk in enumerate(self.chunks)
            if index in given_up or chunk["finish_reason"] != "stop"
        ]


@dataclass(slots=True)
class State:
    """What one run hands to the next."""

    seed: int | None = None
    server: Server | None = None  # the last one, so that kept takes can be joined without it
    # By a line's identity: `retakes`, each a `seed` and a `direction`, and the `chosen` number.
    lines: dict[str, dict[str, Any]] = field(default_factory=dict)
    # By script, the latest last: each line's `gist`, `id` and `occurrence`, in order.
    scripts: dict[str, list[list[Any]]] = field(default_factory=dict)
    files: dict[str, list[str]] = field(default_factory=dict)  # written, by script and output
    unfinished: str = ""  # a digest of the retakes and recasts of a run that did not reach its end


class TakeWriter:
    """Samples go to disk as they arrive, and the record when the outcome is known."""

    def __init__(self, file: BinaryIO, rate: int) -> None:
        self._file, self.rate = file, rate
        self._bytes = self._checksum = 0
        file.seek(WAV_HEADER_BYTES)

    @property
    def samples(self) -> int:
        return self._bytes // 2

    async def write(self, blocks: AsyncIterable[bytes]) -> None:
        async for block in blocks:
            self._bytes += self._file.write(block)
            self._checksum = zlib.crc32(block, self._checksum)

    def finish(self, record: dict[str, Any]) -> None:
        text = json.dumps({"format": FORMAT} | record).encode()
        text += b" " * (len(text) % 2)
        header = _header(self.rate, self._bytes, len(text))
        checksum = zlib.crc32(header + text, self._checksum)
        self._file.write(_CHUNK.pack(b"take", 4 + len(text), checksum) + text)
        self._file.seek(0)
        self._file.write(header)


class Kept:
    def __init__(self, folder: Path) -> None:
        self.folder, self._real = folder, folder.resolve()
        self._takes, self._voices = folder / "takes", folder / "voices"
        self._state = folder / "work.json"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Makes the folder, for one run at a time. A killed run leaves no lock behind."""
        self._takes.mkdir(parents=True, exist_ok=True)
        with (self.folder / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise SpeakError(f"another run is using {self.folder}") from None
            for partial in self.folder.rglob("*.partial"):
                partial.unlink()
            yield

    def relative(self, path: str | Path) -> str:
        """A path as `State` holds it, so that a project can be moved."""
        return os.path.relpath(Path(path).absolute().parent.resolve() / Path(path).name, self._real)

    def absolute(self, path: str) -> Path:
        return Path(os.path.normpath(self._real / path))

    def take_path(self, key: str) -> Path:
        return self._takes / f"{key}.wav"

    def take(self, key: str) -> Take | None:
        """None if it is missing or damaged."""
        try:
            return _read_take(self.take_path(key))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, struct.error):
            say(f"note: {self.take_path(key)} is damaged, and will be rendered again")
            return None

    @contextmanager
    def new_take(self, path: Path, rate: int) -> Iterator[TakeWriter]:
        """`path` appears if the block ends without an exception.

        Nothing is synced to the disk: the checksum finds what a power cut tears.
        """
        partial = self._takes / f"{secrets.token_hex(8)}.partial"
        try:
            with partial.open("wb") as file:
                yield TakeWriter(file, rate)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def voice(self, name: str) -> dict[str, Any] | None:
        return _read_record(self._voices / f"{name}.json", "the voice will be made again")

    def keep_voice(self, name: str, voice: dict[str, Any], take: Take) -> None:
        clip = self._voices / f"{name}-{voice['number']}.wav"
        write_atomically(clip.with_suffix(".txt"), voice["text"].encode())
        take.path.replace(clip)
        _write_record(self._voices / f"{name}.json", voice)

    def state(self) -> State:
        record = _read_record(self._state, "its seed and its choice of retakes are lost")
        if record is None:
            return State()
        record["server"] = record["server"] and Server(**record["server"])
        return State(**{it.name: record[it.name] for it in fields(State) if it.name in record})

    def keep_state(self, state: State) -> None:
        _write_record(self._state, asdict(state))


def _header(rate: int, data_bytes: int, record_bytes: int) -> bytes:
    size = WAV_HEADER_BYTES - 8 + data_bytes + _CHUNK.size + record_bytes
    return b"RIFF" + struct.pack("<I", size) + wav_header(rate, data_bytes)[8:]


def _read_take(path: Path) -> Take:
    with path.open("rb") as file:
        header, checksum = file.read(WAV_HEADER_BYTES), 0
        rate, size = struct.unpack("<24xI12xI", header)
        for start in range(0, size, _BLOCK_BYTES):
            checksum = zlib.crc32(file.read(min(_BLOCK_BYTES, size - start)), checksum)
        chunk, text = _CHUNK.unpack(file.read(_CHUNK.size)), file.read()
    if chunk != (b"take", 4 + len(text), zlib.crc32(header + text, checksum)):
        raise ValueError("wrong checksum")
    record = json.loads(text)
    _check_format(path, record["format"])
    return Take(path, rate, size // 2, record["seed"], record["chunks"], record["guard"])


def _write_record(path: Path, record: dict[str, Any]) -> None:
    record = {"format": FORMAT} | record
    write_atomically(path, json.dumps(record | {"checksum": digest(record)}).encode())


def _read_record(path: Path, loss: str) -> dict[str, Any] | None:
    try:
        record = json.loads(path.read_bytes())
        _check_format(path, record["format"])
        if record.pop("checksum") == digest(record):
            return record
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError):
        pass
    say(f"warning: {path} is damaged; {loss}")
    return None


def _check_format(path: Path, version: int) -> None:
    if version > FORMAT:
        raise SpeakError(f"{path} has format {version}; this release reads format {FORMAT}")
