"""Measures what load changes on a running server: a stream's audio, and a seeded take.

python -m benchmarks.consistency URL CHECKPOINT [--streams 64]

Each stream made under load is compared with a lone decode of its own codes, made in this process.
Each seeded take is compared with the same request sent again, in three situations.
"""

import asyncio
import math
from pathlib import Path
from statistics import median
from typing import NamedTuple

import aiohttp
import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.opening import argument_parser
from benchmarks.serving_workload import Body, Load, Workload
from sglang_drama3.codec.decoder import StreamDecoder
from sglang_drama3.takes import Codes
from sglang_drama3.verify.takes import decode

_SEEDED_TAKES = 8


class Take(NamedTuple):
    codes: Codes
    samples: NDArray[np.int16]


async def _speak_all(url: str, bodies: list[Body], streams: int) -> list[Take]:
    route, turns = f"{url.rstrip('/')}/v1/audio/speech", asyncio.Semaphore(streams)

    async def speak(session: aiohttp.ClientSession, body: Body) -> Take:
        async with turns, session.post(route, json=body) as reply:
            samples = np.frombuffer(await reply.read(), np.int16)
        async with session.get(f"{route}/{reply.headers['X-SGLang-Omni-Speech-Id']}") as outcome:
            return Take(np.array((await outcome.json())["vq_codes"], np.int32), samples)

    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, raise_for_status=True) as session:
        return await asyncio.gather(*(speak(session, body) for body in bodies))


def _worst_frame_db(take: Take, decoder: StreamDecoder) -> float:
    """The signal over its difference from a lone decode, in the frame where that is least."""
    alone = decode(decoder, take.codes).astype(np.float64)
    signal, error = (
        np.square(x).reshape(take.codes.shape[1], -1).sum(1) for x in (alone, alone - take.samples)
    )
    differs = error > 0
    return 10 * math.log10((signal[differs] / error[differs]).min()) if differs.any() else math.inf


def _report_seeds(situation: str, takes: list[Take], others: list[Take]) -> None:
    partings = []
    for take, other in zip(takes, others, strict=False):
        if not np.array_equal(take.codes, other.codes):
            shared = min(take.codes.shape[1], other.codes.shape[1])
            differs = (take.codes[:, :shared] != other.codes[:, :shared]).any(0)
            partings.append(int(np.append(differs, True).argmax()))
    rest = f"; the rest part after a median of {median(partings):g} frames" if partings else ""
    print(f"Same seed, {situation}: {len(takes) - len(partings)} of {len(takes)} equal{rest}")


def main() -> None:
    parser = argument_parser("consistency", __doc__)
    parser.add_argument("url")
    parser.add_argument("checkpoint", type=Path, help="the folder that the server was given")
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--seed", type=int, default=1, help="change it to meet the cache cold")
    arguments = parser.parse_args()
    decoder = StreamDecoder(arguments.checkpoint, "cuda" if torch.cuda.is_available() else "cpu", 1)
    load = Load(arguments.streams, rounds=2)
    bodies = Workload(load, decoder.config.codebook_sizes, arguments.seed).measured
    bodies = [body | {"seed": number} for number, body in enumerate(bodies)]
    # One request for each voice, so that the first pass finds none of them cached.
    seeded = list({body["references"][0]["text"]: body for body in bodies}.values())[:_SEEDED_TAKES]
    bodies = seeded + [body for body in bodies if body not in seeded]

    cold, cached, again = (asyncio.run(_speak_all(arguments.url, seeded, 1)) for _ in range(3))
    loaded = asyncio.run(_speak_all(arguments.url, bodies, arguments.streams))
    _report_seeds("alone both times, voice cached", cached, again)
    _report_seeds("alone both times, voice new and then cached", cached, cold)
    _report_seeds(f"alone and among {arguments.streams} streams", cached, loaded)
    levels = [_worst_frame_db(take, decoder) for take in loaded]
    print(
        f"Audio under load against a lone decode: {levels.count(math.inf)} of {len(levels)} "
        f"streams equal sample for sample; the worst frame is at {min(levels):.1f} dB"
    )


if __name__ == "__main__":
    main()
