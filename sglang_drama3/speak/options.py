"""The flags of `speak`."""

import argparse
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sglang_drama3.api.key import KEY_VARIABLE, ApiKey
from sglang_drama3.speak.dispatch import JOBS_PER_WORKER
from sglang_drama3.speak.output import FORMATS as AUDIO_FORMATS
from sglang_drama3.speak.readers import FORMATS

DEFAULT_URL = "http://127.0.0.1:8000"
_REQUEST_FIELDS = ("speed", "temperature", "language", "sample_rate", "max_new_tokens")
_LONGEST_PAUSE_S = 600


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="sglang-drama3 speak",
        description="Render a book, a play or a dub through a running server. Finished takes are"
        " kept, so running it again renders only what is new.",
        epilog="Exit codes: 0 all is well; 1 stopped, or some lines failed; 3 some lines were cut"
        " off; 130 interrupted.",
    )
    for add_group in (_script, _voices, _output, _takes, _server):
        add_group(parser)
    arguments = parser.parse_args(argv)
    if arguments.output is None and not arguments.dry_run:
        parser.error("say where the audio goes: -o out.wav")
    if arguments.direction is not None and not (arguments.retake or arguments.retake_cut):
        parser.error("--direction needs --retake, to say which line it is for")
    if arguments.voice is not None and (arguments.cast or arguments.cast_file):
        parser.error("--voice reads everything; beside --cast, write --cast NARRATOR=VOICE")
    try:
        arguments.api_key = ApiKey.parse(arguments.api_key) if arguments.api_key else None
    except ValueError as error:
        parser.error(f"--api-key or {KEY_VARIABLE} {error}")
    arguments.subtitles = arguments.subtitles or ("none" if arguments.per == "line" else "srt")
    return arguments


def request_fields(arguments: argparse.Namespace) -> dict[str, Any]:
    fields = {name: getattr(arguments, name) for name in _REQUEST_FIELDS}
    return {name: value for name, value in fields.items() if value is not None}


def _script(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("script", help="text, Fountain, Markdown, EPUB, SRT, WebVTT or CSV; - for standard input")
    add("--format", choices=FORMATS, help="the script's, if its name does not tell")
    add("--encoding", help="the script's, such as cp1251 (default: Unicode, or else cp1252)")
    add("--dry-run", action="store_true", help="print who says what in which voice, and stop")


def _voices(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("voices").add_argument
    add(
        "--cast",
        action="append",
        default=[],
        metavar="NAME=VOICE",
        help="a clip (anna.wav, with its transcript in anna.txt), a stored voice, or 'describe: a"
        " hoarse old man'; repeat it for each name. Text before any name is NARRATOR's",
    )
    add("--cast-file", type=Path, metavar="FILE", help="a NAME=VOICE on each line")
    add("--voice", help="read the whole text, which has no names, in this voice")
    add("--recast", action="append", default=[], metavar="NAME", help="invent this voice anew")
    add("--language", help="a code or a name, such as fr")
    add("--speed", type=float, help="above 1 is faster; the pitch stays")
    add("--temperature", type=float, help="lower is steadier (default: the server's)")


def _output(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("output").add_argument
    add("-o", "--output", type=Path, help=f"a file that ends in {', '.join(AUDIO_FORMATS)}")
    add(
        "--per",
        choices=("work", "chapter", "line"),
        default="work",
        help="one file for each. With chapter or line, -o out.mp3 fills the folder out",
    )
    add(
        "--subtitles",
        choices=("srt", "vtt", "none"),
        help="(default: srt, or none with --per line)",
    )
    for name, seconds in (("line", 0.3), ("paragraph", 0.6), ("chapter", 2.0)):
        add(
            f"--{name}-pause",
            type=_number(float, 0, _LONGEST_PAUSE_S),
            default=seconds,
            metavar="SECONDS",
            help=f"between {name}s (default: %(default)s)",
        )
    add("--loudness", type=_number(float, -60, -5), metavar="LUFS", help="of each file, as -19")
    add(
        "--peak",
        type=_number(float, -20, 0),
        default=-2.0,
        metavar="DBFS",
        help="with --loudness, the highest sample (default: %(default)s)",
    )
    add(
        "--bit-rate",
        type=_number(int, 16, 320),
        metavar="KBITS",
        help="of MP3 (default: 128) and of M4B (default: 64)",
    )
    add("--sample-rate", type=int, metavar="HZ", help="(default: 44100)")


def _takes(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("takes", "LINE is an id, a line number or some of its words.")
    add = group.add_argument
    add("--takes", type=Path, metavar="FOLDER", help="where they are kept (default: OUT.takes)")
    add("--retake", action="append", default=[], metavar="LINE", help="render it anew")
    add("--retake-cut", action="store_true", help="retake every line that was cut off")
    add("--direction", help="for the retake, such as 'slower, close to tears'")
    add(
        "--use-take",
        action="append",
        default=[],
        type=_take_choice,
        metavar="LINE[=N]",
        help="go back to the take before, or to take N",
    )
    add(
        "--seed",
        type=_number(int, -(2**63), 2**64 - 1),
        help="of the whole work (default: the last run's, or 0), or of the retake",
    )
    add("--max-new-tokens", type=int, metavar="FRAMES", help="caps each chunk of text")


def _server(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--url", help=f"a server or a router (default: {DEFAULT_URL})")
    add("--api-key", default=os.environ.get(KEY_VARIABLE), help="the server's key")
    add(
        "--jobs",
        type=_number(int, 1, 100_000),
        help=f"requests open at once (default: {JOBS_PER_WORKER} for each worker)",
    )
    add(
        "--wait",
        type=_number(float, 0, 86_400),
        default=120.0,
        metavar="SECONDS",
        help="for a server that goes away to come back (default: 120)",
    )


def _number(kind: type[float], least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}")
        return value

    return number


def _take_choice(text: str) -> tuple[str, int | None]:
    numbered = re.fullmatch(r"(.+)=\s*([0-9]{1,6})", text)
    return (numbered[1], int(numbered[2])) if numbered else (text, None)
