"""The encoders and their effects, without a server."""

import io

import av
import numpy as np
import pytest
import soxr

from sglang_drama3.audio import encode
from sglang_drama3.audio.effects import Resampler, Stretcher, compand
from sglang_drama3.audio.encode import Output, StreamEncoder
from sglang_drama3.audio.formats import FORMATS

RATE, FRAME = 44100, 2048
NOISE = np.random.default_rng(0).integers(-16000, 16000, 40 * FRAME, dtype=np.int16)


@pytest.mark.parametrize("rate", [8000, 11025, 16000, 22050, 24000, 32000, 44099, 48000])
def test_resampling_holds_back_little_and_equals_one_pass(rate):
    resampler, parts, heard = Resampler(RATE, rate), [], 0
    for packet in np.split(NOISE, FRAME * np.cumsum([2, 2, 3, 1, 5, 8, 12])):
        parts.append(resampler.process(packet, False))
        heard += len(packet)
        assert heard * rate / RATE - sum(map(len, parts)) <= 110
    parts.append(resampler.process(NOISE[:0], True))
    assert np.abs(np.concatenate(parts) - soxr.resample(NOISE.astype("f4"), RATE, rate)).max() < 1


@pytest.mark.parametrize("speed", [0.25, 0.8, 1.1, 4])
@pytest.mark.parametrize("frames", [0, 1, 40])
def test_a_stretched_take_has_exactly_the_length_that_its_timings_say(speed, frames):
    stretcher = Stretcher(RATE, speed)
    parts = [stretcher.process(part, False) for part in NOISE.reshape(-1, FRAME)[:frames]]
    parts.append(stretcher.process(NOISE[:0], True))
    assert sum(map(len, parts)) == round(frames * FRAME / speed)


async def test_a_streams_short_packets_need_no_thread(monkeypatch):
    monkeypatch.setattr(encode, "_POOL", None)
    monkeypatch.setattr(encode, "_in_pool", None)
    encoder = StreamEncoder(Output(FORMATS["pcm"], RATE, 24000))
    data = await encoder.write(NOISE[: 2 * FRAME]) + await encoder.finish()
    encoder.close()
    assert len(data) == 2 * round(2 * FRAME * 24000 / RATE)


@pytest.mark.parametrize("speed", [1, 1.5])
async def test_a_pause_gives_all_that_the_effects_hold(speed):
    output = Output(FORMATS["pcm"], RATE, 24000, speed)
    ended, paused = StreamEncoder(output), StreamEncoder(output)
    whole = await ended.write(NOISE) + await ended.finish()
    for _ in range(2):
        assert await paused.write(NOISE) + await paused.pause() == whole
    assert await paused.finish() == b""


@pytest.mark.parametrize(("name", "container"), [("ulaw", "mulaw"), ("alaw", "alaw")])
def test_ffmpeg_reads_every_companded_sample_back(name, container):
    samples = np.arange(-32768, 32768).astype(np.int16)
    with av.open(io.BytesIO(compand(samples, FORMATS[name].companding)), format=container) as file:
        heard = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])
    half_a_step = np.abs(samples.astype(int)) / 32 + 16
    assert (np.abs(heard.astype(int) - samples) <= half_a_step).all()
