"""Joins kept takes into the output files and their subtitles."""

import argparse
import os
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path

from sglang_drama3.speak.captions import subtitles
from sglang_drama3.speak.console import progress, say
from sglang_drama3.speak.kept import Kept, State
from sglang_drama3.speak.layout import Layout, incomplete_path, subtitle_path
from sglang_drama3.speak.lines import Line
from sglang_drama3.speak.master import Master
from sglang_drama3.speak.output import replacing, write_audio
from sglang_drama3.speak.timeline import Pauses, Track
from sglang_drama3.speak.work import Screenplay

_NOTICEABLE_LU = 0.5


def lay_out(arguments: argparse.Namespace, files: dict[Path, list[Line]]) -> list[Track]:
    """A file that lacks lines never replaces one from an earlier run."""
    pauses = Pauses(arguments.line_pause, arguments.paragraph_pause, arguments.chapter_pause)
    tracks = []
    for path, lines in files.items():
        if any(line.takes for line in lines):
            if path.exists() and any(line.error for line in lines):
                path = incomplete_path(path)
            tracks.append(Track(path, lines, pauses, from_zero=arguments.per == "work"))
    return tracks


def write_tracks(
    arguments: argparse.Namespace, tracks: list[Track], screenplay: Screenplay, titles: list[str]
) -> None:
    stopping = threading.Event()

    def advance(samples: int) -> None:
        if stopping.is_set():
            raise CancelledError
        bar.update(samples)

    def write(track: Track) -> None:
        master = Master(track, advance)
        if (target := arguments.loudness) is not None:
            reached = master.normalise(target, arguments.peak)
            if abs(reached - target) > _NOTICEABLE_LU:
                say(f"warning: {track.path} reaches {reached:.1f} LUFS under its peak limit")
        chapters = track.chapters(titles)
        title = chapters[0][0] if arguments.per == "chapter" else screenplay.title
        tags = {"title": title, "album": screenplay.title, "artist": screenplay.author}
        track.path.parent.mkdir(parents=True, exist_ok=True)
        tags = {name: text for name, text in tags.items() if text}
        write_audio(master, chapters, tags, arguments.bit_rate and 1000 * arguments.bit_rate)
        if arguments.subtitles != "none":
            with (
                replacing(subtitle_path(track.path, arguments.subtitles)) as partial,
                partial.open("w", encoding="utf-8") as file,
            ):
                file.writelines(subtitles(track, arguments.subtitles))

    with (
        progress("writing", sum(track.samples for track in tracks), delay=2) as bar,
        ThreadPoolExecutor(os.cpu_count()) as pool,
    ):
        try:
            list(pool.map(write, tracks))
        finally:
            stopping.set()


def note_files(kept: Kept, state: State, work: str, tracks: list[Track]) -> list[Path]:
    """Returns those of the work's earlier files that neither it nor another has written since."""
    written = {kept.relative(track.path) for track in tracks}
    earlier = {path for path in state.files.get(work, []) if kept.absolute(path).exists()} - written
    state.files = {other: sorted(set(paths) - written) for other, paths in state.files.items()}
    state.files[work] = sorted(earlier | written)
    return [kept.absolute(path) for path in earlier]


def remove_outdated(
    earlier: list[Path], layout: Layout, files: dict[Path, list[Line]], inputs: list[Path]
) -> None:
    """Of the `earlier` files, those whose chapter or line is gone, or that are now complete."""
    current = {path.resolve() for path in (*files, *inputs)}
    superseded = {incomplete_path(path).resolve() for path in files}
    folder = layout.stem.resolve()
    for path in earlier:
        real = path.resolve()
        inside = layout.per != "work" and real.is_relative_to(folder)
        ours = real in superseded or (inside and real.suffix == layout.output.suffix)
        if ours and real not in current:
            for outdated in (path, subtitle_path(path, "srt"), subtitle_path(path, "vtt")):
                outdated.unlink(missing_ok=True)
