"""`PipelineBackend` on the real coordinator, with the test standing in for the stages."""

import asyncio
from unittest.mock import AsyncMock

import pytest
from sglang_omni.pipeline.coordinator import Coordinator
from sglang_omni.proto import CompleteMessage

from sglang_drama3.errors import BackendError
from sglang_drama3.runtime.transport.client import PipelineBackend
from tests.runtime.scheduling.test_scheduler import take


@pytest.mark.parametrize(("error", "fatal"), [("scheduler crashed: CUDA", True), ("other", False)])
async def test_a_crashed_stage_fails_all_requests_before_its_process_has_ended(error, fatal):
    coordinator = Coordinator("", "", "tts_engine", ["vocoder"])
    coordinator.control_plane = AsyncMock()
    await coordinator.start()
    coordinator.register_stage("tts_engine", "")
    backend = PipelineBackend(coordinator)
    failed, other = (asyncio.ensure_future(anext(backend.generate(take()))) for _ in range(2))
    await asyncio.sleep(0)

    first, _ = coordinator.requests
    await coordinator.handle_completion(CompleteMessage(first, "tts_engine", False, error=error))
    with pytest.raises(BackendError, match=error):
        await failed
    assert coordinator.running is not fatal  # which /health reports
    if fatal:
        with pytest.raises(BackendError):
            await other
    else:
        assert other.cancel()
