"""`speak` from start to finish: read, render what is missing, join, and report."""

import argparse
import asyncio
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sglang_drama3.speak import readers
from sglang_drama3.speak.assemble import lay_out, note_files, remove_outdated, write_tracks
from sglang_drama3.speak.casting import Cast, ClipFile, read_cast, read_cast_file, read_narrator
from sglang_drama3.speak.client import connect
from sglang_drama3.speak.console import counted, duration, say
from sglang_drama3.speak.kept import Kept
from sglang_drama3.speak.layout import Layout
from sglang_drama3.speak.lines import lines_of
from sglang_drama3.speak.manifest import write_manifest
from sglang_drama3.speak.options import parse
from sglang_drama3.speak.output import check_rate
from sglang_drama3.speak.render import Production
from sglang_drama3.speak.report import FAILED, report_lines, report_plan, report_script
from sglang_drama3.speak.work import Screenplay, SpeakError

_NOTHING_KEPT = Path(os.devnull)


def main(argv: list[str]) -> int:
    arguments = parse(argv)
    try:
        cast = _cast(arguments)
        prose = arguments.voice is not None
        screenplay = readers.read(
            arguments.script, arguments.format, arguments.encoding, cast, prose
        )
        report_script(screenplay, cast, in_full=arguments.dry_run)
        return (_rehearse if arguments.dry_run else _produce)(arguments, screenplay, cast)
    except BrokenPipeError:  # as in `--dry-run | head`; Python would flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except (SpeakError, OSError) as error:
        say(f"error: {error}")
        return FAILED
    except (KeyboardInterrupt, asyncio.CancelledError):
        say("interrupted; the same command goes on from the finished takes")
        return 130


def _cast(arguments: argparse.Namespace) -> Cast:
    if arguments.voice is not None:
        return read_narrator(arguments.voice, arguments.encoding)
    listed = read_cast_file(arguments.cast_file, arguments.encoding) if arguments.cast_file else {}
    return listed | read_cast(arguments.cast, arguments.encoding)


def _rehearse(arguments: argparse.Namespace, screenplay: Screenplay, cast: Cast) -> int:
    """Writes nothing, and asks a server for its voices only if --url names one."""
    lines, titles = lines_of(screenplay)
    folder = arguments.takes
    if arguments.output:
        layout = Layout(arguments.output, arguments.per)
        layout.files(lines, titles)
        folder = folder or layout.takes
    production = Production(arguments, screenplay, lines, cast, Kept(folder or _NOTHING_KEPT))

    async def meet() -> None:
        async with connect(arguments.url, arguments.api_key) as client:
            await production.meet(client)

    if arguments.url:
        asyncio.run(meet())
    production.decide()
    production.look_up()
    report_plan(lines, titles, production.actors)
    return 0


def _produce(arguments: argparse.Namespace, screenplay: Screenplay, cast: Cast) -> int:
    lines, titles = lines_of(screenplay)
    layout = Layout(arguments.output, arguments.per)
    files = layout.files(lines, titles)
    inputs = [source.path for source in cast.values() if isinstance(source, ClipFile)]
    inputs += [Path(arguments.script)] * (arguments.script != "-")
    layout.check(files, inputs, arguments.subtitles)
    check_rate(layout.output, arguments.sample_rate)
    kept = Kept(arguments.takes or layout.takes)
    with kept.locked():
        production = Production(arguments, screenplay, lines, cast, kept)
        asyncio.run(production.run())
        if not (tracks := lay_out(arguments, files)):
            production.finish()
            return report_lines(lines)
        with _interruptible():
            write_tracks(arguments, tracks, screenplay, titles)
            script = None
            if arguments.script != "-":  # which may be another work each time
                script = os.path.relpath(arguments.script, layout.manifest.parent)
                work = f"{production.script} {kept.relative(layout.output)} {arguments.per}"
                outdated = note_files(kept, production.state, work, tracks)
                remove_outdated(outdated, layout, files, inputs)
            facts = {"script": script, "per": arguments.per} | production.facts
            write_manifest(layout.manifest, facts, screenplay, lines, titles, tracks)
            production.finish()
    where = f"{counted(len(tracks), 'file')} in {layout.stem}"
    seconds = sum(track.samples / track.rate for track in tracks)
    rendered = production.rendered - sum(bool(line.error) for line in lines)
    say(
        f"wrote {tracks[0].path if arguments.per == 'work' else where}: {duration(seconds)}, seed"
        f" {production.state.seed}; {counted(rendered, 'line')} rendered,"
        f" {len(lines) - production.rendered} kept"
    )
    return report_lines(lines)


@contextmanager
def _interruptible() -> Iterator[None]:
    """Lets SIGTERM clear up as Ctrl-C does."""
    before = None
    with suppress(ValueError):  # only the main thread can
        before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        if before is not None:
            signal.signal(signal.SIGTERM, before)
