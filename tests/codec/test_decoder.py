import numpy as np
import pytest

from sglang_drama3.codec.decoder import StreamDecoder
from sglang_drama3.errors import OverloadedError
from tests.codec.helpers import assert_same_samples, decode_ragged, decode_whole, random_codes


@pytest.fixture
def decoder(odd_codec):
    return StreamDecoder(odd_codec, "cpu", 4)


@pytest.mark.parametrize("largest", [1, 7, 100])
def test_packets_of_many_streams_equal_whole_lone_decodes(decoder, rng, largest):
    takes = [random_codes(decoder.config, frames, rng) for frames in (1, 9, 45, 70)]
    for codes, samples in zip(takes, decode_ragged(decoder, takes, rng, largest), strict=True):
        assert len(samples) == codes.shape[1] * decoder.config.samples_per_frame
        assert samples.std() > 100
        assert_same_samples(samples, decode_whole(decoder, codes))


def test_a_stream_may_appear_twice_in_a_launch(decoder, rng):
    codes = random_codes(decoder.config, 80, rng)
    first, second = decoder.open(), decoder.open()
    packets = [(first, codes[:, :70]), (second, codes[:, :3]), (first, codes[:, 70:])]
    head, _, tail = decoder.launch(packets).samples()
    assert_same_samples(np.concatenate((head, tail)), decode_whole(decoder, codes))


def test_an_idle_stream_is_untouched(decoder, rng):
    codes = random_codes(decoder.config, 12, rng)
    idle = decoder.open()
    (head,) = decoder.launch([(idle, codes[:, :5])]).samples()
    decode_ragged(decoder, [random_codes(decoder.config, 30, rng) for _ in range(3)], rng, 9)
    (tail,) = decoder.launch([(idle, codes[:, 5:])]).samples()
    assert_same_samples(np.concatenate((head, tail)), decode_whole(decoder, codes))


def test_a_reused_slot_remembers_nothing(odd_codec, rng):
    decoder = StreamDecoder(odd_codec, "cpu", 1)
    codes = random_codes(decoder.config, 6, rng)
    fresh = decode_whole(decoder, codes)
    decode_whole(decoder, random_codes(decoder.config, 70, rng))
    np.testing.assert_array_equal(decode_whole(decoder, codes), fresh)


@pytest.mark.parametrize("heard", [0, 5])
@pytest.mark.parametrize("primed", [0, 1, 7, 8, 30, 150])
def test_priming_equals_decoding(decoder, rng, heard, primed):
    codes = random_codes(decoder.config, heard + primed + 4, rng)
    stream = decoder.open()
    decoder.launch([(stream, codes[:, :heard])])
    decoder.prime(stream, codes[:, heard:-4])
    (tail,) = decoder.launch([(stream, codes[:, -4:])]).samples()
    assert_same_samples(tail, decode_whole(decoder, codes)[-len(tail) :])


def test_codes_outside_a_codebook_take_the_nearest_entry(decoder):
    last = np.array(decoder.config.codebook_sizes, np.int32)[:, None] - 1
    outside = decode_whole(decoder, np.hstack((last + 1000, last * 0 - 5)))
    np.testing.assert_array_equal(outside, decode_whole(decoder, np.hstack((last, last * 0))))


def test_an_empty_launch_is_done(decoder):
    pending = decoder.launch([])
    assert pending.done()
    assert pending.samples() == []


def test_streams_are_bounded_and_come_back(decoder):
    streams = [decoder.open() for _ in range(decoder.max_streams)]
    with pytest.raises(OverloadedError):
        decoder.open()
    decoder.close(streams[1])
    assert decoder.open_streams == 3
    with pytest.raises(ValueError, match="not open"):
        decoder.close(streams[1])
    assert decoder.open() == streams[1]


def test_a_refused_launch_advances_no_stream(decoder, rng):
    codes = random_codes(decoder.config, 3, rng)
    good, bad = decoder.open(), decoder.open()
    with pytest.raises(ValueError, match="codes must be"):
        decoder.launch([(good, codes), (bad, codes[1:])])
    (samples,) = decoder.launch([(good, codes)]).samples()
    np.testing.assert_array_equal(samples, decode_whole(decoder, codes))
