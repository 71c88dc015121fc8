"""Reads the user's word on who plays each role."""

import base64
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from sglang_drama3.prompt.text import SPEAKER_TAG
from sglang_drama3.speak.console import note_encoding
from sglang_drama3.speak.work import NARRATOR, SpeakError, one_line, role_key
from sglang_drama3.voices.folder import AUDIO_SUFFIXES
from sglang_drama3.voices.textfile import TextFileError, read_text, read_transcript, transcript_path

UNCAST = "default"  # the model makes a voice up
_DESCRIBE = "describe:"


@dataclass(frozen=True, slots=True)
class ClipFile:
    path: Path
    transcript: str


@dataclass(frozen=True, slots=True)
class Description:
    words: str


Source = ClipFile | Description | str  # the last is the name of a stored voice
Cast = dict[str, Source]


def read_cast(options: Iterable[str], encoding: str | None = None) -> Cast:
    return _read(((option, f"--cast {option}") for option in options), Path(), encoding)


def read_cast_file(path: Path, encoding: str | None = None) -> Cast:
    """A `NAME=VOICE` on each line. Clips are found from the file's folder."""
    try:
        text = read_text(path, legacy=encoding)
    except TextFileError as error:
        raise SpeakError(f"{path}: {error}") from error
    note_encoding(path, text)
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    entries = [(line, f"{path}: line {n}") for n, line in lines if line and line[0] != "#"]
    return _read(entries, path.parent, encoding)


def read_narrator(source: str, encoding: str | None = None) -> Cast:
    if not source.strip():
        raise SpeakError("--voice: give a clip or the name of a stored voice")
    return {NARRATOR: _source(source, f"--voice {source}", Path(), encoding)}


def reference(source: ClipFile | str, speaker: int) -> dict[str, str | int]:
    if isinstance(source, str):
        return {"voice": source, "speaker": speaker}
    audio = base64.b64encode(source.path.read_bytes()).decode()
    transcript = source.transcript
    if len(set(SPEAKER_TAG.findall(transcript))) == 1:  # the script decides the number
        transcript = SPEAKER_TAG.sub("", transcript)
    return {"audio": audio, "text": transcript, "speaker": speaker}


def _read(entries: Iterable[tuple[str, str]], folder: Path, encoding: str | None) -> Cast:
    cast: Cast = {}
    for entry, place in entries:
        name, _, source = (part.strip().strip('"') for part in entry.partition("="))
        name = name.rstrip(":")
        if not name or not source:
            raise SpeakError(
                f"{place}: write NAME=clip.wav, NAME=stored-voice or NAME={_DESCRIBE} a few words"
            )
        if role_key(name) in cast:
            raise SpeakError(f"{place}: {name} is already cast")
        cast[role_key(name)] = _source(source, place, folder, encoding)
    return cast


def _source(source: str, place: str, folder: Path, encoding: str | None) -> Source:
    if source.lower().startswith(_DESCRIBE):
        if not (words := one_line(source[len(_DESCRIBE) :])):
            raise SpeakError(f"{place}: say what the voice is like after {_DESCRIBE}")
        return Description(words)
    path = folder / os.path.expanduser(source)
    try:
        if path.is_file():
            if path == transcript_path(path):
                raise SpeakError(f"{place}: this is a transcript; give the clip beside it")
            transcript = read_transcript(path, legacy=encoding)
            note_encoding(transcript_path(path), transcript)
            return ClipFile(path, transcript)
    except (TextFileError, OSError) as error:
        raise SpeakError(f"{place}: {error}") from error
    if "/" in source or path.suffix.lower() in AUDIO_SUFFIXES:
        raise SpeakError(f"{place}: there is no file {path}")
    return source
