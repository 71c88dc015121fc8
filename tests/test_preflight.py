"""The check that precedes a download, with the driver's answers mocked."""

import json
from types import SimpleNamespace

import pynvml
import pytest
import torch

from sglang_drama3 import preflight
from sglang_drama3.errors import CheckpointError
from sglang_drama3.hub import DEFAULT_MODEL

GIB = 1 << 30


@pytest.fixture
def card(monkeypatch):
    card = SimpleNamespace(name="Card", major=9, minor=0, uuid="7", total_memory=80 * GIB)
    card.free = 79 * GIB
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda gpu: card)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", {"GPU-7": card}.get)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda handle: handle)
    return card


def test_a_card_without_fp8_is_refused_however_large(card):
    preflight.check_gpu(DEFAULT_MODEL, 0)
    card.major = 8
    with pytest.raises(CheckpointError, match=r"compute capability 8\.0.*Hopper.*built-in backend"):
        preflight.check_gpu(DEFAULT_MODEL, 0)


def test_the_int4_checkpoint_is_named_before_any_want_of_memory(card, tmp_path):
    card.free = GIB
    config = {"quantization_config": {"quant_method": "drama3-int4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    for model in ("fishaudio/drama-3-int4", str(tmp_path)):
        with pytest.raises(CheckpointError, match=r"is the INT4 checkpoint.*built-in backend"):
            preflight.check_gpu(model, 0)


@pytest.mark.parametrize(("total", "pointed"), [(32, True), (80, False)])
def test_only_a_card_that_is_too_small_is_pointed_to_the_built_in_backend(card, total, pointed):
    card.free, card.total_memory = 30 * GIB, total * GIB
    with pytest.raises(CheckpointError, match="GiB free") as refusal:
        preflight.check_gpu(DEFAULT_MODEL, 0)
    assert ("built-in backend" in str(refusal.value)) == pointed


def test_free_memory_is_held_against_the_size_of_the_checkpoint(card, checkpoint):
    card.free = 30 * GIB
    preflight.check_gpu(str(checkpoint), 0)
    with pytest.raises(CheckpointError, match=r"30\.0 of 80\.0 GiB free.* at least 42\.9 GiB"):
        preflight.check_gpu(DEFAULT_MODEL, 0)


def test_cuda_is_asked_when_the_driver_does_not_know_the_card(card, monkeypatch):
    def not_found(uuid):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", not_found)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (10 * GIB, 80 * GIB))
    with pytest.raises(CheckpointError, match=r"10\.0 of 80\.0 GiB free"):
        preflight.check_gpu(DEFAULT_MODEL, 0)
