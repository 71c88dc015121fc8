"""Audio files, which appear only once they are complete."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import soundfile

from sglang_drama3.audio.formats import FORMATS as AUDIO_FORMATS
from sglang_drama3.speak.master import Master
from sglang_drama3.speak.work import SpeakError

FORMATS = {
    ".wav": "WAV",
    ".flac": "FLAC",
    ".mp3": "MP3",
    ".ogg": "OGG",
    ".m4b": "MP4",
    ".m4a": "MP4",
}
_LOSSY = ("MP3", "MP4")
_MOST_WAV_SAMPLES = 2**31 - 1024  # its sizes have 32 bits: 13.5 hours


def check_output(path: Path, inputs: list[Path]) -> None:
    """Finds what would go wrong before the work is done, not after."""
    if path.suffix.lower() not in FORMATS:
        raise SpeakError(f"-o {path}: the name must end in one of {', '.join(FORMATS)}")
    folder = path.resolve().parent
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise SpeakError(f"-o {path}: {folder} is not a folder that can be written")
    if path.exists() and not path.is_file():
        raise SpeakError(f"-o {path}: this exists and is not a file")
    if path.exists() and any(path.samefile(source) for source in inputs):
        raise SpeakError(f"-o {path}: this is one of the inputs")


def check_rate(path: Path, sample_rate: int | None) -> None:
    rates = AUDIO_FORMATS["mp3"].rates
    if sample_rate and FORMATS[path.suffix.lower()] in _LOSSY and sample_rate not in rates:
        raise SpeakError(f"--sample-rate: {path.suffix} takes {', '.join(map(str, rates))}")


def write_audio(
    master: Master, chapters: list[tuple[str, int, int]], tags: dict[str, str], bit_rate: int | None
) -> None:
    track = master.track
    kind = FORMATS[track.path.suffix.lower()]
    if kind in _LOSSY:
        from sglang_drama3.speak.lossy import Encoder  # the other formats need no PyAV

        with replacing(track.path) as partial:
            Encoder(master, kind, bit_rate).write(partial, chapters, tags)
        return
    with audio_file(track.path, track.rate, track.samples) as file:
        if kind != "WAV":  # many programs expect its samples right after a plain header
            for name, value in tags.items():
                setattr(file, name, value)
        for block in master.blocks():
            file.write(block)
            master.advance(len(block))


@contextmanager
def audio_file(path: Path, sample_rate: int, samples: int = 0) -> Iterator[soundfile.SoundFile]:
    """A WAV file that is to hold too many `samples` becomes RF64."""
    kind = FORMATS[path.suffix.lower()]
    kind = "RF64" if kind == "WAV" and samples > _MOST_WAV_SAMPLES else kind
    try:
        with (
            replacing(path) as partial,
            soundfile.SoundFile(partial, "w", sample_rate, channels=1, format=kind) as file,
        ):
            yield file
    except soundfile.SoundFileError as error:
        raise SpeakError(f"cannot write {path}: {error}") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file beside `path`, which takes its place if the block ends without an exception.

    Its name is the same each time, so the next run clears what a killed one left.
    """
    target = path.resolve()
    mark = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]
    partial = target.with_name(f".speak-{mark}.partial")
    try:
        partial.unlink(missing_ok=True)
        yield partial
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
