"""The graphed decoder and the encoder at the real sizes, on random weights."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from sglang_drama3.codec.decoder import StreamDecoder
from sglang_drama3.codec.encoder import Encoder
from sglang_drama3.verify.codec import MIN_SNR_DB, snr_db, verify_codec
from tests.codec.helpers import decode_ragged, decode_whole, random_codes, write_codec

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_codec(tmp_path_factory.mktemp("full_codec"), {}, torch.device("cuda"))


@pytest.fixture(scope="module")
def decoder(folder):
    return StreamDecoder(folder, "cuda", 40)


@pytest.fixture(scope="module")
def exact(folder):
    return StreamDecoder(folder, "cuda", 1, exact=True)


@pytest.fixture(scope="module")
def encoder(folder):
    return Encoder(folder, "cuda")


def worst_frame_db(got, expected):
    """By frame, since a fault at one seam would vanish in a whole take."""
    return min(map(snr_db, got.reshape(-1, 2048), expected.reshape(-1, 2048)))


@pytest.mark.parametrize(
    ("streams", "frames", "largest"), [(2, 140, 3), (40, 6, 2), (6, 150, 20), (8, 300, 150)]
)
def test_ragged_calls_match_float32(decoder, exact, rng, streams, frames, largest):
    takes = [random_codes(decoder.config, frames, rng) for _ in range(streams)]
    results = decode_ragged(decoder, takes, rng, largest)
    worst = min(map(worst_frame_db, results, [decode_whole(exact, codes) for codes in takes]))
    print(f"worst frame: {worst:.1f} dB")
    assert worst > MIN_SNR_DB


def test_priming_matches_float32(decoder, exact, rng):
    codes = random_codes(decoder.config, 204, rng)
    stream = decoder.open()
    decoder.prime(stream, codes[:, :200])
    (tail,) = decoder.launch([(stream, codes[:, 200:])]).samples()
    decoder.close(stream)
    assert worst_frame_db(tail, decode_whole(exact, codes)[-len(tail) :]) > MIN_SNR_DB


def test_other_work_on_the_device_changes_nothing(decoder, encoder, rng):
    takes = [random_codes(decoder.config, 200, rng) for _ in range(6)]
    clip = rng.normal(0, 0.1, 300_000).astype(np.float32)
    alone, codes = decode_ragged(decoder, takes, np.random.default_rng(1), 24), encoder.encode(clip)
    stop = threading.Event()

    def keep_encoding():
        while not stop.is_set():
            np.testing.assert_array_equal(encoder.encode(clip), codes)

    with ThreadPoolExecutor(1) as pool:
        background = pool.submit(keep_encoding)
        try:
            for _ in range(5):
                busy = decode_ragged(decoder, takes, np.random.default_rng(1), 24)
                np.testing.assert_array_equal(busy, alone)
        finally:
            stop.set()
        background.result()


def test_the_encoder_agrees_with_the_cpu(encoder, folder, rng):
    clip = rng.normal(0, 0.1, 20 * 2048).astype(np.float32)
    same = encoder.encode(clip) == Encoder(folder, "cpu").encode(clip)
    print(f"equal codes: {same.mean():.3f}")
    # cuDNN rounds to TF32, and one near-tie changes the rest of its frame.
    assert same.mean() > 0.85


def test_odd_sizes_match_float32(odd_codec, rng):
    decoder, exact = StreamDecoder(odd_codec, "cuda", 3), StreamDecoder(odd_codec, "cpu", 1)
    takes = [random_codes(decoder.config, 90, rng) for _ in range(3)]
    for codes, samples in zip(takes, decode_ragged(decoder, takes, rng, 70), strict=True):
        assert snr_db(samples, decode_whole(exact, codes)) > MIN_SNR_DB


def test_the_round_trip_check_passes(folder):
    findings = verify_codec(folder, "cuda")
    print(*findings, sep="\n")
    assert all(finding.passed for finding in findings)
