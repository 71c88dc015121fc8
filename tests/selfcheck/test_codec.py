"""The codec's start-up check, on the references with faults planted in them."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from drama3_kernels.codec import fast, frames, reference
from sglang_drama3.clips.recording import samples_of
from sglang_drama3.codec.checkpoint import CodecWeights
from sglang_drama3.codec.encoder import Encoder
from sglang_drama3.codec.encoder_network import EncoderNetwork
from sglang_drama3.codec.network import DecoderNetwork
from sglang_drama3.errors import KernelMismatchError
from sglang_drama3.selfcheck import codec as selfcheck
from tests.codec.helpers import CPU, ODD_SIZES, write_codec

FRAMES, LIVE = 41, 40


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_codec(tmp_path_factory.mktemp("codec"), ODD_SIZES)


@pytest.fixture(scope="module")
def networks(folder):
    weights = CodecWeights.load(folder, CPU)
    return DecoderNetwork(weights, torch.float16), EncoderNetwork(weights, torch.float16)


def check(networks, monkeypatch, **faults):
    ops = {name: getattr(reference, name) for name in fast.__all__} | faults
    monkeypatch.setattr(selfcheck, "fast", SimpleNamespace(**ops))
    decoder, encoder = networks
    errors = selfcheck.check_kernels(decoder, FRAMES, LIVE)
    return max(errors, selfcheck.check_encoder_kernels(encoder, FRAMES, LIVE))


def swapped_scale(layer, *args, **options):
    if layer.scale is not None:
        layer = replace(layer, scale=layer.scale.roll(1))
    return reference.conv(layer, *args, **options)


def bf16_results(*args, **options):
    results = reference.conv(*args, **options)
    return results._make(part.bfloat16().to(part.dtype) for part in results)


def dropped_tap(wide, *args):
    weight = wide.weight.clone()
    weight[:, : wide.channels] = 0
    return reference.residual_unit(replace(wide, weight=weight), *args)


def one_stale_step(*args):
    results = reference.residual_unit(*args)
    results.snaked[100] = results.snaked[99]
    return results


def unsaved_history(*args):
    return reference.depthwise(*args[:-1], args[-1].clone())


def shared_slot(qkv, rotation, table, cache):
    table = table.clone()
    table[:, frames.SLOT] = 0
    return reference.attend(qkv, rotation, table, cache)


def short_window(layer, *args):
    return reference.attend_clips(replace(layer, window=layer.window - 1), *args)


def lost_residue(layer, *args):
    return reference.quantize(replace(layer, vectors=layer.vectors * 0), *args)


def test_sound_operations_pass(networks, monkeypatch):
    assert check(networks, monkeypatch) == 0


@pytest.mark.parametrize(
    ("op", "fault"),
    [
        ("conv", swapped_scale),
        ("conv", bf16_results),
        ("residual_unit", dropped_tap),
        ("residual_unit", one_stale_step),
        ("depthwise", unsaved_history),
        ("attend", shared_slot),
        ("attend_clips", short_window),
        ("quantize", lost_residue),
    ],
)
def test_a_fault_is_refused_by_name(networks, monkeypatch, op, fault):
    with pytest.raises(KernelMismatchError, match=rf"codec kernel {op}\b"):
        check(networks, monkeypatch, **{op: fault})


@pytest.mark.parametrize("gain", [1.02, torch.nan])
def test_one_wrong_frame_of_latents_is_refused(networks, folder, gain):
    exact = Encoder(folder, "cpu")

    def served(gain):
        def latents(clips):
            results = [exact.latent(torch.from_numpy(samples_of(clip))) for clip in clips]
            results[-1][-1] *= gain
            return results

        return SimpleNamespace(graphs=SimpleNamespace(network=networks[1], latents=latents))

    assert selfcheck.check_latents(served(1)) > 0  # the weights are rounded to half precision
    with pytest.raises(KernelMismatchError, match="latents"):
        selfcheck.check_latents(served(gain))
