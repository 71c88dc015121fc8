"""Renders a generated book through `speak`, start to finish, against a running server.

    python -m benchmarks.book --url http://127.0.0.1:8000 --hours 10

Synthetic weights never stop by themselves, so every chunk is capped at the time that its words
take at an audiobook's pace. `speak` lists each such line as cut off; that is expected here.
"""

import contextlib
import io
import json
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

import soundfile

from benchmarks.opening import argument_parser
from sglang_drama3 import speak
from sglang_drama3.codec.config import CodecConfig
from sglang_drama3.speak.report import CUT

_FRAME_SECONDS = 1 / CodecConfig().frame_rate
_WORDS_PER_MINUTE = 155
_SENTENCE_WORDS = 30  # over half of the server's 300 bytes, so each sentence is one chunk
_SENTENCE_FRAMES = round(_SENTENCE_WORDS / _WORDS_PER_MINUTE * 60 / _FRAME_SECONDS)
_PARAGRAPH_SENTENCES = (1, 1, 2, 2, 3, 4)
_CHAPTER_SENTENCES = 100  # about 20 minutes
_CHARACTERS = 24
_DIALOGUE_SHARE = 0.3
_VOCABULARY = range(10_000, 200_000)  # one token each in the full-size synthetic tokenizer
_FULL_HOURS = 10


def write_book(path: Path, hours: float, seed: int) -> None:
    """A narrator and a cast, none of whom has a voice yet."""
    rng, written, chapters, blocks = random.Random(seed), 0, 0, []
    sentences = round(hours * 3600 / (_SENTENCE_FRAMES * _FRAME_SECONDS))
    while written < sentences:
        if written >= chapters * _CHAPTER_SENTENCES:
            chapters += 1
            blocks.append(f"Chapter {chapters}")
        role, count = "NARRATOR", rng.choice(_PARAGRAPH_SENTENCES)
        if rng.random() < _DIALOGUE_SHARE:
            role, count = f"GUEST {rng.randint(1, _CHARACTERS)}", 1
        count = min(count, sentences - written)
        blocks.append(f"{role}: {' '.join(_sentence(rng) for _ in range(count))}")
        written += count
    path.write_text("\n\n".join(blocks))


def _sentence(rng: random.Random) -> str:
    return "The " + " ".join(f"w{n}" for n in rng.choices(_VOCABULARY, k=_SENTENCE_WORDS - 1)) + "."


def _run(argv: list[str]) -> tuple[float, float]:
    """Wall-clock and CPU seconds."""
    log, wall, cpu = io.StringIO(), time.perf_counter(), time.process_time()
    with contextlib.redirect_stderr(log):
        code = speak.main(argv)
    if code not in (0, CUT):
        sys.exit(f"speak ended with {code}:\n{log.getvalue()[-2000:]}")
    return time.perf_counter() - wall, time.process_time() - cpu


def main(argv: list[str] | None = None) -> None:
    parser = argument_parser("book", __doc__)
    parser.epilog = "Other flags, such as --url, go to speak."
    parser.add_argument("--hours", type=float, default=_FULL_HOURS, help="of speech")
    parser.add_argument("--suffix", default="wav", help="of the output (default: wav)")
    parser.add_argument("--folder", help="with room for 0.7 GB an hour (default: temporary)")
    parser.add_argument("--book-seed", type=int, default=0)
    arguments, flags = parser.parse_known_args(argv)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        folder = Path(name)
        write_book(folder / "book.txt", arguments.hours, arguments.book_seed)
        command = [str(folder / "book.txt"), "-o", str(folder / f"book.{arguments.suffix}")]
        command += ["--max-new-tokens", str(_SENTENCE_FRAMES), *flags]
        (wall, cpu), (again, _) = _run(command), _run(command)
        manifest = json.loads((folder / "book.speak.json").read_text())
        parts = [part for line in manifest["lines"] for part in line["parts"]]
        speech = sum(soundfile.info(folder / part["path"]).duration for part in parts)
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"{speech / 3600:.2f} hours of speech, pauses aside: {len(manifest['lines'])} lines,"
        f" {len(manifest['voices'])} invented voices, to {arguments.suffix}\n"
        f"start to finish: {wall:.1f} s, {speech / wall:.0f} times real time,"
        f" {speech / _FRAME_SECONDS / wall:,.0f} frames/s\n"
        f"the client: {cpu:.1f} s of CPU, {memory:.0f} MiB at most\n"
        f"a second run, with every take kept: {again:.1f} s"
    )
    if arguments.hours < _FULL_HOURS:
        print(f"extrapolated to {_FULL_HOURS} hours: {wall * _FULL_HOURS * 3600 / speech:.0f} s")


if __name__ == "__main__":
    main()
