"""Times barge-in on a running server: from `input.cancel` to its answer, and to the next audio.

python -m benchmarks.cancel URL [--sessions 1 64] [--turns 20]

The sessions run side by side. They cancel again and again: first while nothing is spoken, then just
after a sentence's first audio, and then with 5,000 characters waiting behind that sentence.
"""

import asyncio
import random
import time
from collections import defaultdict
from contextlib import AsyncExitStack
from typing import Any

import aiohttp
import numpy as np

from benchmarks.opening import argument_parser

_SENTENCE = (
    "Your parcel left our depot early this morning, and the driver should reach your street some"
    " time between noon and three, if the traffic on the ring road allows it. "
)
_SITUATIONS = {
    "while silent": "",
    "while speaking": _SENTENCE,
    "behind a backlog": _SENTENCE * (5000 // len(_SENTENCE)),
}
_CONFIG = {"voice": "alloy", "stream_audio": True}
_LONGEST_WAIT_S = 0.02  # before a cancel, so that it meets the engine at any point of a step
_TIMEOUT_S = 300

Times = dict[str, list[float]]


class _Session:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse, seed: int) -> None:
        self._socket, self._random = socket, random.Random(seed)

    async def configure(self) -> None:
        await self._send("session.config", **_CONFIG)
        await self._until("session.configured")

    async def run(self, situation: str, turns: int, times: Times) -> None:
        text = _SITUATIONS[situation]
        for _ in range(turns):
            if text:
                first_audio_s = await self._speak(text)
                if text is _SENTENCE:
                    times["Text to first audio, straight after a cancel"].append(first_audio_s)
            await asyncio.sleep(self._random.uniform(0, _LONGEST_WAIT_S))
            answer_s, interrupted = await self._cancel()
            if interrupted or not text:  # or else the sentence had ended already
                times[f"Cancel to answer, {situation}"].append(answer_s)

    async def _speak(self, text: str) -> float:
        start = time.perf_counter()
        await self._send("input.text", text=text)
        await self._send("input.commit")
        if (await self._receive())["type"] != "audio.start":
            raise RuntimeError("the cancelled turn went on after audio.cancelled")
        await self._until("audio")
        return time.perf_counter() - start

    async def _cancel(self) -> tuple[float, bool]:
        start = time.perf_counter()
        await self._send("input.cancel")
        answer = await self._until("audio.cancelled")
        return time.perf_counter() - start, answer["sentence_index"] is not None

    async def _send(self, kind: str, **fields: Any) -> None:
        await self._socket.send_json({"type": kind} | fields)

    async def _until(self, kind: str) -> dict[str, Any]:
        while (message := await self._receive())["type"] != kind:
            pass
        return message

    async def _receive(self) -> dict[str, Any]:
        frame = await self._socket.receive(_TIMEOUT_S)
        if frame.type is aiohttp.WSMsgType.BINARY:
            return {"type": "audio"}
        if frame.type is not aiohttp.WSMsgType.TEXT:
            raise RuntimeError("the server closed the session")
        if (message := frame.json())["type"] == "error":
            raise RuntimeError(message["message"])
        return message


async def measure(url: str, sessions: int, turns: int, api_key: str | None = None) -> Times:
    """Seconds, by what was timed. A first turn of each session is left out."""
    route = f"{url.rstrip('/')}/v1/audio/speech/stream"
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else None
    warm_up: Times = defaultdict(list)
    times: Times = defaultdict(list)
    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers)
        )
        opened = []
        for seed in range(sessions):
            opened.append(_Session(await stack.enter_async_context(client.ws_connect(route)), seed))
            await opened[-1].configure()
        await asyncio.gather(*(session.run("while speaking", 1, warm_up) for session in opened))
        for situation in _SITUATIONS:
            await asyncio.gather(*(session.run(situation, turns, times) for session in opened))
    return times


def main(argv: list[str] | None = None) -> None:
    parser = argument_parser("cancel", __doc__)
    parser.add_argument("url")
    parser.add_argument("--sessions", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--turns", type=int, default=20, help="of each kind, in each session")
    parser.add_argument("--api-key")
    arguments = parser.parse_args(argv)
    print("| Sessions | Time | Count | Median, ms | p99, ms |\n|--:|---|--:|--:|--:|")
    for sessions in arguments.sessions:
        times = asyncio.run(measure(arguments.url, sessions, arguments.turns, arguments.api_key))
        for name, seconds in times.items():
            median, p99 = 1000 * np.percentile(seconds, [50, 99])
            print(f"| {sessions} | {name} | {len(seconds)} | {median:.1f} | {p99:.1f} |")


if __name__ == "__main__":
    main()
