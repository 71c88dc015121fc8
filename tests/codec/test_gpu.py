"""The graphed decoder and the encoder at the real sizes, on random weights."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from sglang_drama3.clips.recording import TAPS, Recording, kept_rates
from sglang_drama3.codec.decoder import StreamDecoder
from sglang_drama3.codec.encoder import Encoder
from sglang_drama3.selfcheck.codec import LATENT_TOLERANCE, check_codec, latent_error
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


@pytest.fixture(scope="module")
def float_encoder(folder):
    return Encoder(folder, "cuda", exact=True)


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


@pytest.mark.parametrize(("frames", "level"), [(20, 0.001), (104, 0.1), (600, 0.3)])
def test_the_encoder_agrees_with_float32(encoder, float_encoder, rng, frames, level):
    clip = rng.normal(0, level, frames * 2048 - 7).astype(np.float32)
    samples = torch.from_numpy(clip).cuda()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        error = latent_error(encoder.latent(samples), float_encoder.latent(samples))
        same = encoder.encode(clip) == float_encoder.encode(clip)
    print(f"latents: {error:.1e}; equal codes: {same.mean():.3f}")
    assert error < LATENT_TOLERANCE
    assert same.mean() > 0.85  # one near-tie changes the rest of its frame


def test_a_clip_does_not_depend_on_its_batch(encoder, rng):
    sizes = [1, 0, 2048, 70_001, 5000, 212_000, 300 * 2048, 33_333, 150_000, 100, 256 * 2048]
    clips = [rng.normal(0, 0.2, size).astype(np.float32) for size in sizes]
    alone = [(encoder.graphs.latents([clip])[0], encoder.encode(clip)) for clip in clips]
    for _ in range(4):
        order = rng.permutation(len(clips))
        # Its neighbour in the call, and what that leaves in the rings, is not even finite.
        batch = [np.full(9000, np.nan, np.float32), *(clips[place] for place in order)]
        latents, codes = encoder.graphs.latents(batch)[1:], encoder.encode_batch(batch)[1:]
        for place, latent, own in zip(order, latents, codes, strict=True):
            assert torch.equal(latent, alone[place][0]), sizes[place]
            np.testing.assert_array_equal(own, alone[place][1])


@pytest.mark.parametrize("rate", kept_rates(44_100))
def test_a_recording_is_resampled_as_soxr_does_it_whatever_its_batch(encoder, rng, rate):
    noise = np.pad(rng.normal(0, 0.1, 13 * rate).astype(np.float32), (TAPS, 0))  # two calls
    recording = Recording(noise, rate, 44_100)
    got, expected = encoder.graphs.latents([recording, recording.resampled()])
    print(f"latents from {rate} Hz: {(error := latent_error(got, expected)):.1e}")
    assert error < LATENT_TOLERANCE
    short = Recording(noise[:rate], rate, 44_100)
    (alone,), (_, beside) = (encoder.encode_batch(each) for each in ([short], [noise[:999], short]))
    np.testing.assert_array_equal(alone, beside)


def test_the_start_up_check_passes(decoder, encoder):
    check_codec(decoder, encoder)


def test_odd_sizes_match_float32(odd_codec, rng):
    decoder, exact = StreamDecoder(odd_codec, "cuda", 3), StreamDecoder(odd_codec, "cpu", 1)
    takes = [random_codes(decoder.config, 90, rng) for _ in range(3)]
    for codes, samples in zip(takes, decode_ragged(decoder, takes, rng, 70), strict=True):
        assert snr_db(samples, decode_whole(exact, codes)) > MIN_SNR_DB
    samples = torch.from_numpy(rng.uniform(-1, 1, 300 * 144).astype(np.float32))
    got, expected = (Encoder(odd_codec, device).latent(samples) for device in ("cuda", "cpu"))
    assert latent_error(got.cpu(), expected) < LATENT_TOLERANCE


def test_the_round_trip_check_passes(folder):
    findings = verify_codec(folder, "cuda")
    print(*findings, sep="\n")
    assert all(finding.passed for finding in findings)
