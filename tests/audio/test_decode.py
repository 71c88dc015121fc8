"""Reference clips as people have them."""

import io
import struct
import tracemalloc

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_drama3.audio.decode import decode
from sglang_drama3.errors import RequestError
from tests.api.helpers import amr, compressed, pitch, remuxed, sine, sound_file
from tests.api.scripted import RATE


def with_size(size):
    """A WAV as a program writes it to a pipe, before it knows the length."""
    wav, field = sound_file(), struct.pack("<I", size)
    return wav[:4] + field + wav[8:40] + field + wav[44:]


def channels(count):
    return np.tile(sine()[:, None], count)


CLIPS = {
    "8 kHz": lambda: sound_file(rate=8000),
    "44,056 Hz": lambda: sound_file(rate=44056),
    "192 kHz": lambda: sound_file(rate=192_000, subtype="PCM_24"),
    "8-bit": lambda: sound_file(subtype="PCM_U8"),
    "32-bit": lambda: sound_file(subtype="PCM_32"),
    "double": lambda: sound_file(subtype="DOUBLE"),
    "mu-law": lambda: sound_file(rate=8000, subtype="ULAW"),
    "stereo": lambda: sound_file(channels(2)),
    "six channels": lambda: sound_file(channels(6), container="WAVEX"),
    "RF64": lambda: sound_file(container="RF64"),
    "unknown size": lambda: with_size(0xFFFFFFFF),
    "zero size": lambda: with_size(0),
    "ID3 tag first": lambda: b"ID3\3\0\0\0\0\1\2" + bytes(130) + sound_file(),
    "ADPCM": lambda: sound_file(sine()[: 5 * 4089], subtype="IMA_ADPCM"),  # whole blocks
    "AIFF": lambda: sound_file(container="AIFF"),
    "CAF": lambda: sound_file(channels(2), container="CAF"),
    "AU, 8-bit": lambda: sound_file(container="AU", subtype="PCM_S8"),
    "FLAC": lambda: sound_file(container="FLAC", subtype="PCM_24"),
    "Vorbis": lambda: sound_file(container="OGG"),
    "mp3": lambda: compressed("mp3", "libmp3lame", layout="stereo"),
    "m4a": lambda: compressed("ipod", "aac"),
    "m4a, 7.1": lambda: compressed("ipod", "aac", layout="7.1"),
    "Apple Lossless": lambda: compressed("ipod", "alac"),
    "AAC": lambda: compressed("adts", "aac"),
    "AVI": lambda: compressed("avi", "pcm_s16le"),
    "FLV": lambda: compressed("flv", "aac"),
    "MPEG program stream": lambda: compressed("mpeg", "mp2"),
    "MPEG transport stream": lambda: compressed("mpegts", "aac"),
    "AC-3": lambda: compressed("ac3", "ac3"),
    "WavPack": lambda: compressed("wv", "wavpack"),
    "Opus": lambda: compressed("ogg", "libopus"),
    "WebM": lambda: compressed("webm", "libopus", layout="stereo"),
}


@pytest.mark.parametrize("name", CLIPS)
def test_a_clip_keeps_its_length_pitch_and_level(name):
    samples = decode(CLIPS[name](), RATE)
    assert samples.dtype == np.float32
    assert len(samples) / RATE == pytest.approx(0.5, abs=0.05)
    assert pitch(samples, RATE) == pytest.approx(300, abs=3)
    level = np.sqrt(2 * np.mean(samples[4000:18000] ** 2))
    assert level == pytest.approx(0.3, rel=0.15)  # AAC filters the subwoofer's channel out


def test_mono_at_the_codecs_rate_is_untouched():
    samples = sine().astype(np.float32)
    assert np.array_equal(decode(sound_file(samples, subtype="FLOAT"), RATE), samples)


def hiss(shape, level=0.003):
    return level * np.random.default_rng(0).standard_normal(shape)


@pytest.mark.parametrize("container", ["WAV", "FLAC", "CAF", "OGG"])
@pytest.mark.parametrize("gains", [(1, -1), (-0.6, 1), (1, -0.5, -0.5), (1, -1, 1, -1)], ids=str)
def test_channels_that_oppose_each_other_keep_the_voice(container, gains):
    miswired = channels(len(gains)) * gains + hiss((RATE // 2, len(gains)))
    samples = decode(sound_file(miswired, container=container), RATE)
    assert abs(np.corrcoef(samples, sine())[0, 1]) > 0.99
    assert samples.std() == pytest.approx(sine().std(), rel=0.05)


def test_channels_that_oppose_each_other_for_a_while_keep_the_voice():
    voice = sine(6)
    right = voice * np.where(np.arange(len(voice)) < 4 * RATE, 1, -1)
    samples = decode(sound_file(np.stack([voice, right], 1), subtype="FLOAT"), RATE)
    assert np.allclose(samples, voice, atol=1e-6)


@pytest.mark.parametrize("right", [sine(pitch=470), sine() / 3, 0 * sine(), hiss(RATE // 2, 0.2)])
def test_other_channels_are_averaged(right):
    samples = decode(sound_file(np.stack([sine(), right], 1), subtype="FLOAT"), RATE)
    assert np.allclose(samples, (sine() + right) / 2, atol=1e-6)


@pytest.mark.parametrize("tail", [b"", b"LIST\4\0\0\0INFO"])
def test_a_plain_wav_gives_the_samples_that_libsndfile_does(tail):
    flac = sound_file(soundfile.read(io.BytesIO(sound_file()), dtype="int16")[0], container="FLAC")
    assert np.array_equal(decode(sound_file() + tail, RATE), decode(flac, RATE))


def test_joined_mp3_files_may_differ_in_rate():
    joined = compressed("mp3", "libmp3lame") + compressed("mp3", "libmp3lame", rate=32000)
    samples = decode(joined, RATE)
    assert len(samples) / RATE == pytest.approx(1.0, abs=0.15)
    assert pitch(samples[-15000:], RATE) == pytest.approx(300, abs=4)


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("container", [None, "3gp"])
@pytest.mark.parametrize("middle", ["#" * 10, "~..~......"], ids=["sound", "pause"])
def test_amr_keeps_its_length_and_its_pauses(wide, container, middle):
    data = amr("#" * 20 + middle + "#" * 20, wide)
    samples = decode(remuxed(data, container) if container else data, RATE)
    assert len(samples) == RATE
    before, between, after = (samples[n * RATE // 50 :][: RATE // 10].std() for n in (10, 23, 40))
    assert min(before, after) > 1e-3
    assert (between < 1e-4) == ("~" in middle)


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: b"", "not audio"),
        (lambda: b"This is a transcript, sent by mistake." * 9, "not audio"),
        (lambda: sound_file(np.zeros(RATE)), "silent"),
        (lambda: sound_file(np.full(RATE, 0.5)), "silent"),
        (lambda: sound_file(np.array([0.5])), "too short"),
        (lambda: sound_file(np.append(sine(), np.nan), subtype="FLOAT"), "NaN"),
        (lambda: sound_file(np.append(sine(), np.inf), 8000, subtype="FLOAT"), "infinite"),
        (lambda: sound_file(sine() * 32768, subtype="FLOAT"), "scale them"),
        (lambda: sound_file()[:24] + bytes(4) + sound_file()[28:], "not audio|rate"),
        (lambda: sound_file(sine(), rate=1), "rate"),
        (lambda: sound_file(channels(40)), "channels"),
        (lambda: sound_file(sine(61, 8000), 8000), "longer than 60 s"),
        (lambda: amr("#~" + "." * 3050), "longer than 60 s"),
    ],
)
def test_an_unusable_clip_is_refused_with_its_cause(make, problem):
    with pytest.raises(RequestError, match=problem) as refusal:
        decode(make(), RATE, "ref_audio")
    assert refusal.value.field == "ref_audio"


@pytest.mark.parametrize("container", ["flac", "matroska"])
def test_decoding_stops_at_the_limit(container):
    data = compressed(container, "flac", np.zeros(8000 * 300), rate=8000)
    decode(compressed(container, "flac"), RATE)  # its imports are not counted
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match="longer than 2 s"):
            decode(data, RATE, max_seconds=2)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20  # all of it would take 9.6 MB
    finally:
        tracemalloc.stop()


def test_a_playlist_does_not_open_the_files_that_it_names(tmp_path, monkeypatch):
    (tmp_path / "private.wav").write_bytes(sound_file())
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RequestError, match="not audio"):
        decode(b"ffconcat version 1.0\nfile private.wav\n", RATE)


@pytest.mark.parametrize("name", ["stereo", "FLAC", "mp3", "m4a", "WebM"])
def test_a_damaged_file_decodes_or_is_refused(name):
    whole = CLIPS[name]()

    @settings(max_examples=25, deadline=None, derandomize=True, database=None)
    @given(
        keep=st.integers(0, len(whole)) | st.just(len(whole)),
        damage=st.dictionaries(st.integers(-600, 600), st.integers(0, 255), max_size=6),
    )
    def check(keep, damage):
        data = bytearray(whole)
        for position, value in damage.items():
            data[position] = value
        try:
            samples = decode(bytes(data[:keep]), RATE)
        except RequestError:
            return
        assert np.abs(samples).max() <= 1

    check()
