"""`takes.Backend` on SGLang-Omni's coordinator, in the API process."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sglang_omni.pipeline.coordinator import Coordinator
from sglang_omni.proto import OmniRequest, StreamMessage

from sglang_drama3.clips.recording import Clip, Recording
from sglang_drama3.errors import BackendError
from sglang_drama3.runtime.transport import wire
from sglang_drama3.takes import AudioPacket, Codes, Lane, TakeEnd, TakeRequest

_STATS_TIMEOUT_S = 5.0
_CRASH = "scheduler crashed"  # how a stage fails its requests when its thread has raised


class PipelineBackend:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._ids = itertools.count()
        self._releases: set[asyncio.Task[None]] = set()

    async def generate(self, take: TakeRequest) -> AsyncGenerator[AudioPacket | TakeEnd, None]:
        """The engine never waits for the reader: to hold a take back, close this."""
        async with self._request(wire.pack_take(take)) as replies:
            while isinstance(message := await replies.get(), StreamMessage):
                yield AudioPacket(*map(wire.unpack_array, message.chunk))
        yield TakeEnd(*await self._result(message))

    async def encode(self, samples: NDArray[np.float32]) -> Codes:
        return await self._encode(samples)

    async def encode_recording(self, recording: Recording) -> Codes:
        return await self._encode(recording)

    async def _encode(self, clip: Clip) -> Codes:
        async with self._request(wire.pack_clip(clip), wire.VOCODER_STAGE) as replies:
            return wire.unpack_array(await self._result(await replies.get()))

    async def decode(
        self, codes: Codes, lead_in: Codes | None = None, lane: Lane = "bulk"
    ) -> NDArray[np.int16]:
        parts = [np.empty(0, np.int16)]
        params = wire.pack_decode(codes, lead_in, lane)
        async with self._request(params, wire.VOCODER_STAGE) as replies:
            while isinstance(message := await replies.get(), StreamMessage):
                parts.append(wire.unpack_array(message.chunk[1]))
        await self._result(message)
        return np.concatenate(parts)

    async def stats(self) -> dict[str, float]:
        try:
            reply = await self._coordinator.admin(wire.STATS_ACTION, timeout_s=_STATS_TIMEOUT_S)
        except (RuntimeError, TimeoutError) as error:
            raise BackendError(f"the stages gave no figures: {error!r}") from error
        return {name: value for each in reply["results"] for name, value in each["data"].items()}

    async def running_calls(self, timeout_s: float) -> list[str] | None:
        """The device calls that are under way, or None if the stages do not say."""
        try:
            reply = await self._coordinator.admin(wire.CALLS_ACTION, timeout_s=timeout_s)
        except (RuntimeError, TimeoutError):
            return None
        return [call for each in reply["results"] for call in each["data"].get("calls", ())]

    @contextlib.asynccontextmanager
    async def _request(
        self, params: dict[str, Any], stage: str | None = None
    ) -> AsyncIterator[asyncio.Queue[Any]]:
        """Yields the request's messages. Leaving aborts it, if it still runs."""
        request_id = str(next(self._ids))
        replies: asyncio.Queue[Any] = asyncio.Queue()
        try:
            await self._submit(request_id, params, replies, stage)
            yield replies
        finally:
            future = self._coordinator.completion_futures.get(request_id)
            if future is not None:  # in a task, so that cancellation cannot skip it
                task = asyncio.create_task(self._coordinator.release_submission(request_id, future))
                self._releases.add(task)
                task.add_done_callback(self._releases.discard)

    async def _submit(
        self,
        request_id: str,
        params: dict[str, Any],
        replies: asyncio.Queue[Any],
        stage: str | None,
    ) -> None:
        # The coordinator sends `inputs` twice, and its limit would refuse running streams too.
        try:
            await self._coordinator.submit_request(
                request_id,
                OmniRequest(None, params),
                stream_queue=replies,
                target_stage=stage,
                should_bypass_admission=True,
            )
        except RuntimeError as error:
            raise BackendError(str(error)) from error

    async def _result(self, message: Any) -> Any:
        if message.success:
            return message.result
        if message.error.startswith(_CRASH):  # its process takes seconds more to end
            await self._coordinator.fail_pending_requests(message.error)
        raise wire.unpack_error(message.error)
