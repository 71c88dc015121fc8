"""The float32 path against outputs of Fish's own codec."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from sglang_drama3.codec.decoder import StreamDecoder
from sglang_drama3.codec.encoder import Encoder
from sglang_drama3.verify.codec import MIN_SNR_DB, snr_db
from tests.codec.helpers import decode_ragged, decode_whole


@pytest.fixture(scope="module")
def expected(golden):
    return load_file(golden / "codec.safetensors")


@pytest.fixture(scope="module")
def decoder(tiny):
    return StreamDecoder(tiny, "cpu", 3)


@pytest.mark.parametrize("case", ["one", "clamped", "long"])
def test_whole_decode(decoder, expected, case):
    samples = decode_whole(decoder, expected[f"decode.{case}.codes"])
    np.testing.assert_allclose(samples / 32767, expected[f"decode.{case}.audio"], 0, 1e-4)


def test_ragged_decode(decoder, expected, rng):
    cases = ["long", "clamped", "one"]
    takes = decode_ragged(decoder, [expected[f"decode.{case}.codes"] for case in cases], rng, 12)
    for case, samples in zip(cases, takes, strict=True):
        np.testing.assert_allclose(samples / 32767, expected[f"decode.{case}.audio"], 0, 1e-4)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_half_precision_decode(tiny, expected, rng):
    decoder = StreamDecoder(tiny, "cuda", 1)
    (samples,) = decode_ragged(decoder, [expected["decode.long.codes"]], rng, 40)
    assert snr_db(samples / 32767, expected["decode.long.audio"]) > MIN_SNR_DB


@pytest.mark.parametrize("case", ["short", "long"])
def test_encode(tiny, expected, case):
    encoder = Encoder(tiny, "cpu")
    samples = expected[f"encode.{case}.pcm"].astype(np.float32) / 32768
    latent = encoder.latent(torch.from_numpy(samples)).T
    np.testing.assert_allclose(latent, expected[f"encode.{case}.latent"], 0, 1e-4)
    codes = encoder.encode(samples)
    decided = np.minimum.accumulate(expected[f"encode.{case}.margins"]) >= 1e-4
    assert codes.dtype == np.int32
    np.testing.assert_array_equal(codes[decided], expected[f"encode.{case}.codes"][decided])
