"""Hands the arguments to one command, importing no other."""

import argparse
import importlib
import sys

from sglang_drama3.errors import CheckpointError

# Name: (module with `main(argv) -> int`, summary)
_COMMANDS = {
    "serve": ("sglang_drama3.cli.serve", "start the server; with --demo, on any CPU"),
    "speak": ("sglang_drama3.speak", "render a script to a file through a running server"),
    "verify": ("sglang_drama3.verify", "check the fast path against the reference on this GPU"),
    "tune": (
        "sglang_drama3.tuning.command",
        "time kernel tiles on this GPU and keep the best",
    ),
}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        "sglang-drama3",
        description="Fish Audio's Drama 3 text-to-speech model, served by SGLang-Omni.",
        epilog="Each command has its own --help.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1] or ["--help"]).command
    try:
        return importlib.import_module(_COMMANDS[command][0]).main(argv[1:])
    except CheckpointError as error:
        print(f"sglang-drama3 {command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
