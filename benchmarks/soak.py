"""Sends a server a seeded mix of good, bad and cancelled requests, then looks for leaks.

    python -m benchmarks.soak --requests 2000
    python -m benchmarks.soak --requests 20000 --concurrency 64 --model-path fishaudio/drama-3

It starts the server itself, so that it can watch the memory of every process. Other flags go to
`sglang-drama3 serve`; without any, it runs `--demo`. The exit status is 1 if a reply or its
voice was wrong, the server logged a failure, something was not given back, or memory grew.
"""

import asyncio
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.opening import argument_parser
from benchmarks.serving_servers import Server, started
from benchmarks.soak_caller import Caller, Cast
from benchmarks.soak_requests import KINDS

_ROUNDS = 8
_WARM_ROUNDS = 2  # libraries load, and pools and caches fill
_SETTLE_S = 120
_REQUEST_S = 300
_SHOWN_PROBLEMS = 40
# On a CPU, a pool's memory counts only once it is touched. These pools fill in the warm-up.
_DEMO = ["--demo", "--tts_engine.engine.max_total_tokens", "16384"]
_DEMO += ["--tts_engine.factory.snapshots", "32"]
_DEMO += ["--tts_engine.engine.max_running_requests", "8"]  # so few that bulk has to yield
_MUST_BE_ZERO = ("open_requests", "queued_takes", "vocoder_streams", "pending_encodes")


async def send_mix(
    url: str, numbers: range, concurrency: int, cast: Cast | None = None, ffmpeg: bool = True
) -> tuple[Counter[str], list[str]]:
    """Returns how many requests of each group were sent, and what went wrong.

    Request N is the same in every run, and any `len(KINDS)` in a row hold every kind.
    """
    pending, sent, problems = iter(numbers), Counter[str](), list[str]()
    cast = cast or Cast()

    async def work(session: aiohttp.ClientSession) -> None:
        for number in pending:
            group, kind = KINDS[number % len(KINDS)]
            sent[group] += 1
            try:
                async with asyncio.timeout(_REQUEST_S):
                    await kind(Caller(session, url, random.Random(number), cast, ffmpeg))
            except Exception as error:  # a reply of the wrong shape may raise anything
                problems.append(f"request {number} ({kind.__name__}): {error!r}")

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        if not cast.takes:
            await cast.gather(Caller(session, url, random.Random("cast")))
        await asyncio.gather(*(work(session) for _ in range(concurrency)))
    return sent, problems


async def still_held(url: str) -> dict[str, float]:
    """What the server has not given back, once it has had time to act on the last hang-ups."""
    deadline = time.monotonic() + _SETTLE_S
    while (held := _held(await _figures(url))) and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
    return held


async def _figures(url: str) -> Counter[str]:
    """Each series of /metrics, summed over its labels and also as `name/label`."""
    async with aiohttp.request("GET", f"{url}/metrics", raise_for_status=True) as reply:
        metrics = await reply.text()
    values = Counter[str]()
    for family in text_string_to_metric_families(metrics):
        for sample in family.samples:
            name = sample.name.removeprefix("drama3_")
            for key in (name, *(f"{name}/{label}" for label in sample.labels.values())):
                values[key] += round(sample.value)
    return values


def _held(values: Counter[str]) -> dict[str, float]:
    if not values["pipeline_up"]:
        return {"silent pipeline": 1}
    held: dict[str, float] = {name: values[name] for name in _MUST_BE_ZERO}
    held["slots"] = values["slots"] - values["free_slots"]
    held["pages"] = values["pages"] - values["free_pages"] - values["cached_pages"]
    return {name: value for name, value in held.items() if value}


def _footprint() -> tuple[float, float, int]:
    """Resident MiB of the API process and of the stages, and the open files of all of them."""
    api = max(psutil.Process().children(), key=lambda child: len(child.children()))
    stages = api.children(recursive=True)
    mib = [process.memory_info().rss / 2**20 for process in (api, *stages)]
    return mib[0], sum(mib[1:]), sum(process.num_fds() for process in (api, *stages))


async def _soak(
    url: str, requests: int, concurrency: int, max_growth_mib: float, ffmpeg: bool
) -> list[str]:
    totals, problems, footprints = Counter[str](), list[str](), []
    since, cast = time.monotonic(), Cast()
    print("requests  seconds  API MiB  stages MiB  open files  problems")
    for round_ in range(_ROUNDS):
        numbers = range(requests * round_ // _ROUNDS, requests * (round_ + 1) // _ROUNDS)
        sent, wrong = await send_mix(url, numbers, concurrency, cast, ffmpeg)
        totals += sent
        problems += wrong
        if held := await still_held(url):
            problems.append(f"still held after request {numbers.stop}: {held}")
        api, stages, files = _footprint()
        footprints.append((api, stages))
        seconds = time.monotonic() - since
        row = f"{numbers.stop:8} {seconds:8.0f} {api:8.1f} {stages:11.1f} {files:11}"
        print(f"{row} {len(problems):9}", flush=True)
    print("Sent:", ", ".join(f"{count} {group}" for group, count in totals.items()))
    verdicts = ", ".join(f"{count} {name}" for name, count in cast.verdicts.items())
    print(f"Takes checked against {len(cast.takes)} voices: {verdicts}")
    if not cast.verdicts["right"]:
        problems.append("no take could be told from those of the other voices")
    figures = await _figures(url)
    counted = ("frames", "encodes", "yields", "aborts", "cache_hits")
    print("The server counted:", ", ".join(f"{figures[f'{n}_total']} {n}" for n in counted))
    for name in ("http_errors_total/500", "requests_total/failed"):
        if figures[name]:
            problems.append(f"the server counted {figures[name]} of {name}")
    pairs = zip(("API", "stages"), footprints[_WARM_ROUNDS - 1], footprints[-1], strict=True)
    for name, warm, last in pairs:
        print(f"Memory of the {name} since the warm-up: {last - warm:+.1f} MiB")
        if last - warm > max_growth_mib:
            problems.append(f"the memory of the {name} grew by over {max_growth_mib:g} MiB")
    return problems


def main() -> int:
    parser = argument_parser("soak", __doc__)
    parser.allow_abbrev = False
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--concurrency", type=int, default=16)
    parser.add_argument("--max-growth-mib", type=float, default=32, help="after the first quarter")
    parser.add_argument("--log", type=Path, help="where to keep the server's log")
    parser.add_argument("--no-ffmpeg", action="store_true", help="for a server without PyAV")
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory(prefix="drama3-soak-") as name:
        scratch = Path(name)
        command = ("{python}", "-m", "sglang_drama3", "serve", "--port", "{port}")
        # A small store of outcomes fills in the warm-up, and so is not taken for a leak.
        outcomes = str(max(128, 16 * arguments.concurrency))
        settings = ("--api.script.max_outcomes", outcomes, "--voices-store-dir", f"{name}/voices")
        server = Server("soak", command=(*command, *settings, *(flags or _DEMO)))
        log = arguments.log or scratch / "server.log"
        with started(server, scratch, 0, log) as url:
            size = arguments.requests, arguments.concurrency, arguments.max_growth_mib
            start = log.stat().st_size
            problems = asyncio.run(_soak(url, *size, not arguments.no_ffmpeg))
            if tracebacks := log.read_bytes()[start:].count(b"Traceback"):
                problems.append(f"the server logged {tracebacks} tracebacks; keep them with --log")
    for problem in problems[-_SHOWN_PROBLEMS:]:
        print(problem)
    all_right = "Every reply was right, every slot is free, and memory is flat."
    print(f"{len(problems)} problems." if problems else all_right)
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
