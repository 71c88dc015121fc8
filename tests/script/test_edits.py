"""`/v1/audio/decode` and `/v1/audio/infill`, in front of a codec that remembers earlier frames."""

import msgpack
import numpy as np
import pytest

from sglang_drama3.script.infill import Infill
from sglang_drama3.script.speech import Speech
from tests.api.helpers import SPEECH, assert_refused, b64, listen, outcome, sine, sound_file
from tests.script.scripted import clip, decode, make_performer, pattern
from tests.script.web import END, VOICE, layout, tokens

DECODE, INFILL = "/v1/audio/decode", "/v1/audio/infill"
TAKE = clip("", 50).codes
TEXT = "It comes on Friday."
PACKED = {"content-type": "application/msgpack"}


def samples(reply):
    return np.frombuffer(reply.raise_for_status().content, np.int16)


def codes_of(front, reply):
    return np.array(outcome(front.client, reply.raise_for_status())["vq_codes"], np.int32)


def infill(front, **fields):
    body = {"transcript": TEXT, "vq_codes": TAKE.tolist(), "format": "pcm"}
    return front.client.post(INFILL, json=body | fields)


@pytest.mark.parametrize(("frames", "stream"), [(1, False), (700, True), (1292, False)])
def test_decode_gives_the_samples_of_one_pass(front, play, frames, stream):
    backend, codes = play(), clip("", frames).codes
    body = {"vq_codes": codes.tolist(), "response_format": "pcm", "stream": stream}
    assert np.array_equal(samples(front.client.post(DECODE, json=body)), decode(codes))
    assert {lane for _, lane in backend.decodes} == {"live" if stream else "bulk"}


def test_decode_takes_the_reply_of_encode(front, play):
    play()
    encoded = front.client.post("/v1/audio/encode", json={"audio": b64(sound_file())}).json()
    audio, rate, container = listen(front.client.post(DECODE, json=encoded).content)
    assert (len(audio), rate, container) == (2048 * encoded["frames"], 44100, "wav")
    other = front.client.post(DECODE, json=encoded | {"format": "flac", "sample_rate": 16000})
    assert listen(other.content)[1:] == (16000, "flac")


@pytest.mark.parametrize(
    "codes",
    [None, [], [[]] * 10, [[1]] * 9, [[1]] * 9 + [[1, 2]], [[9999]] * 10, [[1] * 1293] * 10],
    ids=["none", "empty", "no frames", "rows", "ragged", "range", "over 60 s"],
)
def test_decode_refuses(front, play, codes):
    backend = play()
    assert_refused(front.client.post(DECODE, json={"vq_codes": codes}), "vq_codes")
    assert backend.decodes == []


def test_a_duration_hint_raises_the_servers_cap_on_a_span(builder):
    studio = make_performer(builder, None, max_new_tokens=20).studio
    for hint, cap in (("", 20), (" [audio tokens: 80]", 100)):
        edit = Infill(studio, Speech(TEXT + hint), TAKE, TAKE)
        assert edit._speech.max_new_tokens == cap


def test_infill_has_the_models_layout(front, play, builder):
    backend = play("#" * 7)
    infill(front, prefix_frames=10, suffix_frames=30).raise_for_status()
    task = "fill in the missing part of the speech; the suffix follows <|fim_suffix|> and the"
    opening = "<|im_start|>system\n", f"{task} prefix follows\n", "<|fim_prefix|>", END
    opening += "<|im_start|>user\n", f"<|speaker:0|> {TEXT}\n", "<|fim_suffix|>"

    def text(*strings):
        return [[token] + [0] * 10 for token in tokens(builder, *strings)]

    later, earlier = (builder.audio_rows(codes).tolist() for codes in (TAKE[:, 30:], TAKE[:, :10]))
    expected = text(*opening) + later + text("<|fim_prefix|>") + earlier + text(END, VOICE)
    assert backend.takes[0].prompt.rows.tolist() == expected


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("span", "start", "end"),
    [
        ({"prefix_frames": 10, "suffix_frames": 30}, 10, 30),
        ({"prefix_seconds": 1, "suffix_seconds": 1.0}, 22, 22),
        ({"suffix_frames": 0}, 0, 0),
        ({"prefix_frames": 50}, 50, 50),
        ({"prefix_frames": 20}, 20, 50),
    ],
)
def test_infill_keeps_the_frames_outside_its_span(front, play, span, start, end, stream):
    play("#" * 7)
    reply = infill(front, **span, stream=stream)
    codes, record = codes_of(front, reply), outcome(front.client, reply)
    kept = np.delete(codes, np.s_[start : start + 7], axis=1)
    assert np.array_equal(kept, np.delete(TAKE, np.s_[start:end], axis=1))
    assert np.array_equal(samples(reply), decode(codes))
    assert (record["span"]["start_frame"], record["span"]["end_frame"]) == (start, start + 7)
    (chunk,) = record["chunks"]
    assert (chunk["text"], chunk["frames"], chunk["start_seconds"]) == (TEXT, codes.shape[1], 0)


def test_infill_by_id_counts_seconds_as_they_were_heard_and_can_be_repeated(front, play, builder):
    backend = play("#" * 44, "#" * 7)
    take = front.client.post(SPEECH, json={"input": "It comes on Monday.", "speed": 2})
    span = {"vq_codes": None, "prefix_seconds": 0.5, "suffix_seconds": 0.75}
    once = infill(front, id=take.headers["x-sglang-omni-speech-id"], **span)
    assert np.array_equal(codes_of(front, once)[:, 29:], codes_of(front, take)[:, 32:])
    edited = once.headers["x-sglang-omni-speech-id"]
    assert codes_of(front, infill(front, id=edited, **span)).shape[1] == 41 - 5 + 7
    front.client.post(SPEECH, json={"input": "Good.", "previous_takes": [{"id": edited}]})
    assert f"{TEXT}{END}{VOICE}(41 frames)" in layout(builder, backend.takes[-1].prompt)


def test_infill_takes_audio_in_every_kind_of_body(front, play):
    play("#" * 7)
    whole, other = sound_file(), sound_file(sine(1))  # 11 and 22 frames
    bodies = [
        ({"audio": whole}, {"prefix_frames": 2, "suffix_seconds": 0.2}, 2 + 7 + 7),
        ({"prefix_audio": whole, "suffix_audio": other}, {"silence_guard": False}, 11 + 7 + 22),
        ({"prefix_audio": other}, {"temperature": 0.5}, 22 + 7),
    ]
    for files, fields, frames in bodies:
        fields = fields | {"transcript": TEXT, "seed": 2**60 + 1, "mp3_bitrate": 64}
        replies = [
            front.client.post(INFILL, json=fields | {name: b64(f) for name, f in files.items()}),
            front.client.post(INFILL, content=msgpack.packb(fields | files), headers=PACKED),
            front.client.post(INFILL, data=fields, files=files),
        ]
        assert [codes_of(front, reply).shape[1] for reply in replies] == [frames] * 3
        assert len({reply.content for reply in replies}) == 1
        assert listen(replies[0].content)[2] == "mp3"


def test_a_form_takes_numbers_as_a_shell_writes_them(front, play):
    play("#" * 7)
    fields = {"transcript": TEXT, "prefix_seconds": ".1", "suffix_frames": "08", "stream": "False"}
    reply = front.client.post(INFILL, data=fields, files={"audio": sound_file()})
    assert reply.headers["x-completion-tokens"] == str(2 + 7 + 3)


def test_a_transcript_in_another_encoding_is_read_and_told(front, play):
    play("#" * 7)
    words = "Il viendra vendredi, et non lundi, comme on l’avait d’abord pensé à l’hôtel."
    files = {"prefix_audio": sound_file(), "transcript": words.encode("cp1252")}
    reply = front.client.post(INFILL, data={"format": "pcm", "seed": ""}, files=files)
    assert outcome(front.client, reply)["chunks"][0]["text"] == words
    assert reply.headers["x-assumed-encoding"] == "transcript=cp1252"


def test_the_new_span_is_capped_and_guarded(front, play):
    backend = play("#" * 5 + "." * 3000, "#" * 9)
    reply = infill(
        front, prefix_frames=10, suffix_frames=30, max_new_tokens=5000, transcript=TEXT * 20
    )
    assert backend.takes[0].max_frames == 1024
    assert pattern(codes_of(front, reply)) == "#" * 15 + "." * 78 + "#" * 24
    assert outcome(front.client, reply)["guard"][0]["frame"] == 15 + 78
    play("")
    assert "every take was empty" in assert_refused(infill(front, prefix_frames=10), None, 500)


@pytest.mark.parametrize(
    ("fields", "field", "words"),
    [
        ({"prefix_frames": None}, "prefix_frames", "suffix_frames keep none"),
        ({"prefix_frames": 51}, "prefix_frames", "past the end"),
        ({"suffix_seconds": 3}, "suffix_seconds", "past the end"),
        ({"suffix_frames": 9}, "suffix_frames", "before prefix_frames"),
        ({"prefix_seconds": 1}, "prefix_seconds", "with prefix_frames"),
        ({"id": "x"}, "vq_codes", "with id"),
        ({"prefix_audio": "x"}, "prefix_audio", "with vq_codes"),
        ({"vq_codes": None, "prefix_audio": "x"}, "prefix_frames", "with prefix_audio"),
        ({"vq_codes": None}, "audio", "is required"),
        ({"vq_codes": None, "id": "x"}, "id", "unknown"),
        ({"vq_codes": None, "audio": b64(b"x" * 999)}, "audio", "not audio"),
        ({"vq_codes": [[1] * 8200] * 10, "suffix_frames": 10}, "transcript", "limit of 8192"),
        ({"reference_id": "anna"}, "reference_id", "with transcript"),
        ({"previous_takes": [{"id": "x"}]}, "previous_takes", "with transcript"),
        ({"transcript": None}, "transcript", "is required"),
        ({"transcript": " "}, "transcript", "nothing to say"),
        ({"transcript": "A <|fim_suffix|>"}, "transcript", "control token"),
        ({"transcript": "<speaker:1> A"}, "transcript", "write <|speaker:1|>"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_infill_refuses(front, play, fields, field, words):
    backend = play("#" * 7)
    assert words in assert_refused(infill(front, **{"prefix_frames": 10} | fields), field)
    assert backend.takes == backend.decodes == []
