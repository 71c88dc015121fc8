"""The stream on half of a card."""

import torch
import triton
import triton.language as tl
from cuda.bindings import driver

from sglang_drama3.capturing import capturing
from sglang_drama3.engine.half_card import half_card_stream
from tests.kernels.where import DEVICE, needs_gpu

pytestmark = needs_gpu


@triton.jit
def _note_multiprocessor(out):
    number = tl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r", [], tl.int32, False, 1)
    tl.store(out + tl.program_id(0), number)


def share_used_by_a_graph(stream):
    out = torch.zeros(1 << 16, dtype=torch.int32, device=DEVICE)
    _note_multiprocessor[(1,)](out)
    torch.cuda.synchronize()
    with capturing(stream) as graph:
        _note_multiprocessor[(len(out),)](out)
    with torch.cuda.stream(stream):
        graph.replay()
    stream.synchronize()
    return len(out.unique()) / torch.cuda.get_device_properties(DEVICE).multi_processor_count


def test_its_graphs_keep_to_half_and_leave_the_whole_card_to_others():
    stream = half_card_stream(DEVICE, -1)
    assert stream.priority == -1
    assert 0.4 < share_used_by_a_graph(stream) <= 0.5
    assert share_used_by_a_graph(torch.cuda.Stream()) == 1


def test_a_card_that_cannot_be_divided_is_used_whole_with_a_warning(monkeypatch, caplog):
    refusal = driver.CUresult.CUDA_ERROR_NOT_SUPPORTED, None
    monkeypatch.setattr(driver, "cuGreenCtxCreate", lambda *_: refusal)
    stream = half_card_stream.__wrapped__(DEVICE, -1)
    assert "cannot be divided (CUDA_ERROR_NOT_SUPPORTED)" in caplog.text
    assert stream.priority == -1
    assert share_used_by_a_graph(stream) == 1
