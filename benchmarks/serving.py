"""Measures our server and SGLang-Omni's built-in one through HTTP, one after the other.

With no arguments it writes full-size synthetic weights to the temporary folder (42 GB) and puts
ours, the built-in and the tuned built-in under 1 to 128 streams. Every --server gets every --load:

    python -m benchmarks.serving --model-path /dev/shm/drama3 \\
        --server ours --server "split=ours --vocoder.process vocoder" --server builtin \\
        --load streams=1,8,64 --load "streams=64 voices=4 reference_seconds=30" \\
        --load "streams=32 long_takes=2 long_prompts=2" --load "streams=300 rounds=1"

A server is [LABEL=]KIND [FLAG...], where KIND is ours, builtin or builtin-tuned; or [LABEL=]URL
of one that is running; or LABEL=COMMAND, in which {port}, {checkpoint}, {slots} and {python} are
filled in. A load is one of these, where N may be a list such as 1,8,64:

    streams=N  N clients in a closed loop stream short lines, with references already encoded
    clips=N    the same, but references are WAV clips, as benchmark_tts_seedtts sends them
    whole=N    the same as clips, not streamed
    calls=N    N streams a second at random times, in four cached voices, at 24 kHz
    beside=N   5 calls a second, while N clients ask for whole files
    book=N     N long texts at once, not streamed

Its options follow it. The first four are for streams, clips and whole; the next four for streams.

    rounds=6             requests a stream, and at least 12 in all
    requests=N           requests in all, instead
    voices=N             a fixed cast, cached first; default: as in Seed-TTS-Eval, 61% are new
    reference_seconds=N  default: 3 to 6
    long_takes=N         further clients, whose takes have long_rows frames
    long_prompts=N       further clients, whose prompts have long_rows rows
    long_rows=2000
    meta=FILE            send the lines of a meta.lst, and write a speed_results.json for them
    seconds=20           for which calls arrive, in calls and beside
    chunks=30            in each book
    parallel_chunks=1    of a book, rendered side by side

The built-in needs two more packages, which docs/deployment.md names. It cannot split text, so it
sits out book; and it cannot resample, so its calls are at 44.1 kHz.
First audio runs from sending a request to the first byte of its body. A stream has stalled if a
player that starts at that byte ever runs dry. Frames/s includes the fill and the drain.
The exit status is 1 if a server or a request failed, or the silence guard acted.
"""

import argparse
import asyncio
import json
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks import serving_report as report
from benchmarks.opening import argument_parser
from benchmarks.serving_client import HTTP_ERRORS, Client, Stream
from benchmarks.serving_servers import KINDS, Server, gpu_state, started
from benchmarks.serving_summary import describe, summarize, summarize_bulk, summarize_long
from benchmarks.serving_workload import Body, Load, Workload, meta_request, read_meta
from sglang_drama3 import hub
from sglang_drama3.codec.config import CodecConfig
from sglang_drama3.errors import CheckpointError

_OUR_BACKEND = "sglang-drama3"
_ONE_LONG_TAKE = {"split_text": False, "silence_guard": False}  # the built-in has neither
_CALL_FORMAT = {"sample_rate": 24_000}  # as voice agents ask


@dataclass
class Run:
    loads: list[Load]
    checkpoint: Path | None
    weights: str
    options: argparse.Namespace
    results: list[report.Result] = field(default_factory=list)
    codes: dict[Path, list[list[int]]] = field(default_factory=dict)  # of each clip of a meta.lst
    sat_out: int = 0  # loads that a server cannot serve

    def measure(self, server: Server) -> None:
        with ExitStack() as stack:
            url, ready_s, start = server.url, None, time.monotonic()
            if url is None:
                assert self.checkpoint is not None
                slots = max(load.clients for load in self.loads)
                log = self.options.output / f"{server.label}.log"
                url = stack.enter_context(started(server, self.checkpoint, slots, log))
                ready_s = round(time.monotonic() - start, 1)
                print(f"{server.label} was ready after {ready_s} s", file=sys.stderr, flush=True)
            facts = {"server": server.label, "command": " ".join(server.command)}
            facts |= {"weights": self.weights}
            for load in self.loads:
                if load.kind == "book" and asyncio.run(self._backend(url)) != _OUR_BACKEND:
                    print(f"{server.label} cannot split a book: left out", file=sys.stderr)
                    self.sat_out += 1
                    continue
                measured, streams = asyncio.run(self._measure_load(url, load))
                self._record(facts | {"ready_s": ready_s} | measured, load, streams)

    def _client(self, url: str) -> Client:
        return Client(url, self.options.api_key, self.options.timeout)

    async def _backend(self, url: str) -> str | None:
        async with self._client(url) as client:
            return await client.backend()

    async def _measure_load(self, url: str, load: Load) -> tuple[report.Result, list[Stream]]:
        codec = CodecConfig.load(self.checkpoint) if self.checkpoint else CodecConfig()
        workload = Workload(load, codec.codebook_sizes, self.options.seed)
        async with self._client(url) as client:
            backend = await client.backend()
            ours = backend == _OUR_BACKEND
            switches = _ONE_LONG_TAKE if ours else {}
            beside = [
                (body | switches for body in workload.long_takes()) for _ in range(load.long_takes)
            ]
            beside += [(body for body in workload.long_prompts()) for _ in range(load.long_prompts)]
            requests = await self._meta_requests(client, load) if load.meta else workload.measured
            warm_up, _, _ = await client.closed_loop(workload.warm_up, load.streams)
            if all(stream.error for stream in warm_up):
                raise RuntimeError(f"every warm-up request failed: {warm_up[0].error}")
            long: list[list[Stream]] = []
            bulk: list[list[Stream]] = []
            if workload.send_times:
                calls = [body | (_CALL_FORMAT if ours else {}) for body in requests]
                files = [workload.bulk()] * load.bulk_clients
                streams, seconds, bulk = await client.open_loop(calls, workload.send_times, files)
            else:
                streams, seconds, long = await client.closed_loop(requests, load.streams, beside)
            groups = {
                "long takes": [stream for done in long[: load.long_takes] for stream in done],
                "long prompts": [stream for done in long[load.long_takes :] for stream in done],
            }
            for group in (streams, *groups.values(), *bulk):
                await client.fetch_outcomes(group)
        others = {kind: summarize_long(group) for kind, group in groups.items() if group}
        result = {
            "backend": backend,
            "gpu": gpu_state(),
            "variant": load.variant,
            "streams": load.streams,
            "summary": summarize(streams, seconds),
            "beside": {"bulk": summarize_bulk(bulk)} if bulk else others,
        }
        return result, streams

    async def _meta_requests(self, client: Client, load: Load) -> list[Body]:
        lines = read_meta(Path(load.meta))[: load.requests or None]
        for line in lines:
            if line.clip not in self.codes:
                self.codes[line.clip] = await client.encode(line.clip)
        return [meta_request(line, self.codes[line.clip]) for line in lines]

    def _record(self, result: report.Result, load: Load, streams: list[Stream]) -> None:
        """Writes after every load, so that an interrupted run keeps what it measured."""
        self.results.append(result)
        (self.options.output / "results.json").write_text(json.dumps(self.results, indent=1))
        print(report.table_rows(result), flush=True)
        for summary in _summaries(result):
            if summary["first_error"]:
                print(f"first failure: {summary['first_error']}", file=sys.stderr)
        if load.meta:
            folder = self.options.output / f"{result['server']}-{self.loads.index(load)}"
            folder.mkdir(exist_ok=True)
            details = {
                "summary": result["summary"],
                "config": asdict(load) | {"server": result["server"]},
                "per_request": [describe(stream) for stream in streams],
            }
            (folder / "speed_results.json").write_text(json.dumps(details))


def _summaries(result: report.Result) -> list[dict[str, Any]]:
    return [result["summary"], *result["beside"].values()]


def _argument(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            return parse(text)
        except (ValueError, OSError) as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return convert


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argument_parser("serving", __doc__)
    add = parser.add_argument
    add("--server", type=_argument(Server.parse), action="append", help="may be repeated")
    add("--load", type=_argument(Load.parse), action="extend", help="may be repeated")
    add("--model-path", help="a folder or hub id; default: synthetic weights")
    add("--synthetic", choices=("full", "tiny-endless"), default="full", help="their size")
    add("--output", type=Path, default=Path("results"), help="a folder; default: %(default)s")
    add("--api-key")
    add("--seed", type=int, default=0, help="change it to meet a running server's cache cold")
    add("--timeout", type=float, default=120, help="seconds without a byte; default: %(default)s")
    options = parser.parse_args(argv)
    options.server = options.server or [Server.parse(kind) for kind in KINDS]
    options.load = options.load or Load.parse("streams=1,8,16,32,64,128")
    if len({server.label for server in options.server}) < len(options.server):
        parser.error("give each --server a label of its own, as in split=ours")
    return options


def _weights(options: argparse.Namespace, stack: ExitStack) -> tuple[Path | None, str]:
    """The checkpoint's folder, and its name in the results."""
    if options.model_path:
        return hub.resolve(options.model_path), Path(options.model_path).name
    if all(server.url for server in options.server):
        return None, "the server's"
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="drama3-"))
    # In a process of its own, which gives its GPU memory back.
    writer = [sys.executable, "-m", "sglang_drama3.synthetic", folder, "--size", options.synthetic]
    if subprocess.run(writer).returncode:
        raise CheckpointError("could not write the synthetic weights")
    return Path(folder), "synthetic"


def main(argv: list[str] | None = None) -> int:
    options = _parse(argv)
    options.output.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            run = Run(options.load, *_weights(options, stack), options)
        except CheckpointError as error:
            print(error, file=sys.stderr)
            return 1
        print(report.HEADER, flush=True)
        for server in options.server:
            try:
                run.measure(server)
            except (RuntimeError, OSError, ValueError, *HTTP_ERRORS) as error:
                print(f"{server.label}: {error}", file=sys.stderr, flush=True)
    if run.results:
        print(f"\n{report.side_by_side(run.results)}", flush=True)
    if find_spec("matplotlib"):
        report.plot(run.results, options.output / "serving.png")
    else:
        print("No matplotlib: plot results.json with benchmarks.serving_report", file=sys.stderr)
    summaries = [summary for result in run.results for summary in _summaries(result)]
    spoilt = any(summary["failed_requests"] or summary.get("guard_events") for summary in summaries)
    return int(spoilt or len(run.results) + run.sat_out < len(options.server) * len(options.load))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop the server on the way out
    sys.exit(main())
