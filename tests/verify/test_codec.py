from drama3_kernels.codec.frames import ZERO_BANK
from sglang_drama3.codec.decoder import StreamDecoder
from sglang_drama3.verify.codec import verify_codec


def test_a_sound_codec_passes(odd_codec):
    findings = verify_codec(odd_codec, "cpu")
    assert [finding.passed for finding in findings] == [True] * 4


def test_a_decoder_that_forgets_between_packets_fails(odd_codec, monkeypatch):
    advance = StreamDecoder._advance
    monkeypatch.setattr(
        StreamDecoder, "_advance", lambda *args: advance(*args)._replace(source=ZERO_BANK)
    )
    failed = [finding.name for finding in verify_codec(odd_codec, "cpu") if not finding.passed]
    assert len(failed) == 1
    assert failed[0].startswith("streamed")
