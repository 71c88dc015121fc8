import numpy as np
import pytest
import soxr

from sglang_drama3.clips.resampling import resample


@pytest.mark.parametrize("rate", [4000, 8000, 16000, 22050, 24000, 44056, 48000, 47999, 384_000])
@pytest.mark.parametrize("seconds", [0, 0.04, 1.3, 4.77])
def test_a_clip_resampled_in_parts_equals_one_resampled_whole(rate, seconds):
    noise = np.random.default_rng(0).uniform(-0.9, 0.9, round(rate * seconds)).astype(np.float32)
    whole, parts = soxr.resample(noise, rate, 44100).clip(-1, 1), resample(noise, rate, 44100)
    assert parts.shape == whole.shape and parts.dtype == np.float32
    assert np.abs(parts - whole).max(initial=0) < 2**-15  # a step of 16-bit audio
