import asyncio
import inspect
import threading
from types import SimpleNamespace

import pytest
from sglang_omni.pipeline.stage.runtime import Stage
from sglang_omni.scheduling.message import put_messages

from sglang_drama3.runtime.transport.outbox import Outbox, install


async def test_a_stage_gets_every_message_in_order_and_needs_no_thread():
    install()
    outbox = Outbox()
    stage = SimpleNamespace(scheduler=SimpleNamespace(outbox=outbox))

    def send():
        for first in range(0, 3000, 3):
            outbox.put(first)
            put_messages(outbox, [first + 1, first + 2])

    asyncio.get_running_loop().call_later(0.01, threading.Thread(target=send).start)
    async with asyncio.timeout(30):
        assert [await Stage.wait_outbox_message(stage) for _ in range(3000)] == list(range(3000))


async def test_a_cancelled_wait_loses_nothing():
    outbox = Outbox()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(outbox.take(), 0.01)
    outbox.put("late")
    assert await outbox.take() == "late"


def test_upstream_waits_through_the_method_that_we_replace():
    assert "await self.wait_outbox_message()" in inspect.getsource(Stage.drain_outbox_external)
