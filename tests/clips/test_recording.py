import io

import numpy as np
import pytest
import soundfile

from sglang_drama3.audio.decode import decode, read_clip
from sglang_drama3.clips.recording import Recording, kept_rates


def wav(rate):
    noise = np.random.default_rng(rate).uniform(-0.5, 0.5, rate // 2)
    soundfile.write(file := io.BytesIO(), noise, rate, format="WAV")
    return file.getvalue()


@pytest.mark.parametrize("rate", kept_rates(44_100))
def test_a_recording_is_as_long_as_it_is_resampled(rate):
    for length in range(1, 700, 3):
        recording = Recording(np.zeros(length, np.float32), rate, 44_100)
        assert len(recording) == len(recording.resampled())


@pytest.mark.parametrize(("rate", "kept"), [(24_000, True), (44_101, False), (96_000, False)])
def test_only_a_usual_rate_is_kept(rate, kept):
    clip = read_clip(wav(rate), 44_100)
    assert isinstance(clip, Recording) == kept
    assert len(clip) == len(decode(wav(rate), 44_100)) == int(rate // 2 * 44_100 / rate + 0.5)


@pytest.mark.parametrize("rate", [24_000, 44_100])
def test_a_file_that_overshoots_is_limited_at_any_rate(rate):
    loud = np.sin(np.arange(rate) / 9) * 1.5
    soundfile.write(file := io.BytesIO(), loud, rate, "FLOAT", format="WAV")
    assert np.abs(decode(file.getvalue(), 44_100)).max() == 1


def test_a_codec_of_another_rate_keeps_only_what_its_filters_can_take():
    assert kept_rates(16_000) == (8000, 12_000, 16_000)
    assert kept_rates(8001) == (8001,)
