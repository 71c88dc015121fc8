from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from drama3_kernels.codec import reference
from sglang_drama3.codec import clip_calls
from sglang_drama3.codec import encoder as encoder_module
from sglang_drama3.codec.checkpoint import CodecWeights
from sglang_drama3.codec.encoder import Encoder
from sglang_drama3.codec.encoder_network import EncoderNetwork
from sglang_drama3.codec.runner import make_table
from tests.codec.helpers import CPU


@pytest.fixture(scope="module")
def encoder(odd_codec):
    return Encoder(odd_codec, "cpu")


@pytest.mark.parametrize(("samples", "frames"), [(0, 0), (1, 1), (144, 1), (145, 2)])
def test_a_partial_frame_counts(encoder, rng, samples, frames):
    codes = encoder.encode(rng.uniform(-1, 1, samples).astype(np.float32))
    assert codes.shape == (encoder.config.codebooks, frames)
    assert codes.dtype == np.int32


@pytest.mark.parametrize("window", [1, 9, 39, 40])
def test_windows_change_nothing(encoder, rng, monkeypatch, window):
    samples = torch.from_numpy(rng.uniform(-1, 1, 40 * 144).astype(np.float32))
    whole = encoder.latent(samples)
    monkeypatch.setattr(encoder_module, "WINDOW_FRAMES", window)
    torch.testing.assert_close(encoder.latent(samples), whole, rtol=0, atol=1e-4)


def test_threads_get_their_own_codes(encoder, rng):
    clips = [rng.uniform(-1, 1, size).astype(np.float32) for size in (900, 5000, 2000)]
    with ThreadPoolExecutor(3) as pool:
        for clip, codes in zip(clips, pool.map(encoder.encode, clips), strict=True):
            np.testing.assert_array_equal(codes, encoder.encode(clip))


def test_packed_calls_of_the_gpus_layers_equal_float32(encoder, odd_codec, rng, monkeypatch):
    monkeypatch.setattr(clip_calls, "MAX_FRAMES", 40)
    network = EncoderNetwork(CodecWeights.load(odd_codec, CPU), torch.float32)
    state = network.new_state(clip_calls.MAX_CLIPS, 40)
    sizes = (1, 500, 0, 144, 145, 300, 150 * 144 + 7, 900, 80 * 144, 2000)
    clips = [rng.uniform(-1, 1, size).astype(np.float32) for size in sizes]
    results, counts = {}, []
    for call in clip_calls.pack_clips(network.config, clips):
        table = make_table(network, [part.packet for part in call])
        samples = clip_calls.call_samples(network.config, call)
        latent = network.latent(reference, state, table, torch.from_numpy(samples))
        codes = reference.quantize(network.quantizer, latent, table)
        counts.append(len(call))
        for part in call:
            results.setdefault(part.clip, []).append((latent[part.span], codes[part.span]))
    assert counts == [4, 1, 1, 1, 1, 2, 1, 1, 1] and len(results) == len(clips) - 1
    for clip, parts in results.items():
        latent, codes = map(torch.cat, zip(*parts, strict=True))
        expected = encoder.latent(torch.from_numpy(clips[clip]))
        torch.testing.assert_close(latent, expected, rtol=0, atol=1e-4)
        np.testing.assert_array_equal(codes.T, encoder.encode(clips[clip]))


def test_stereo_is_refused(encoder):
    with pytest.raises(ValueError, match="mono"):
        encoder.encode(np.zeros((2, 500), np.float32))
