"""Whole texts, cut into chunks."""

import json
import random
import re

import pytest
import regex

from sglang_drama3.prompt.text import SPEAKER_TAG
from sglang_drama3.script import splitter
from sglang_drama3.script.splitter import partition, split_script
from tests.script.texts import HOSTILE, noise, prose

PHONEMES = "<|phoneme_start|>SH IH0 V AO1 N<|phoneme_end|>"


def chunks_of(text, max_bytes=300, **options):
    return split_script(text, max_bytes, 3, **options)


def test_golden_chunks(golden):
    """Fish's cuts, but for a line break inside a sentence, and a stop between two numbers."""
    for case in json.loads((golden / "chunking.json").read_bytes())["cases"]:
        ours = split_script(case["text"], case["max_bytes"], case["max_speakers"])
        if re.search(r"\d\. \d", case["text"]):
            assert " ".join(ours) == " ".join(case["chunks"])
            assert max(map(len, ours)) <= case["max_bytes"]
        else:
            assert ours == [re.sub(r"(?<=\w)\n(?=\w)", " ", chunk) for chunk in case["chunks"]]


@pytest.mark.parametrize("text", ["  Hello there.\n", "One.\nTwo.", "[laughs]", "😊"])
def test_a_short_text_is_not_touched(text):
    assert chunks_of(text) == [text]


def test_a_short_line_is_not_even_read(monkeypatch):
    monkeypatch.setattr(splitter, "Cutter", None)
    monkeypatch.setattr(splitter, "Tape", None)
    assert chunks_of("<|speaker:1|>Hello. Bye.") == ["<|speaker:1|> Hello. Bye."]


@pytest.mark.parametrize(
    "sentence",
    [
        "[worried] The bridge was shut by {}.",
        "“The bridge was shut by {}.”",
        "« Le pont est fermé à {} ! »",
        "„Die Brücke ist um {} zu!“",
        "¿Cierran el puente a las {}?",
        "The bridge was shut by {}. [audio tokens: 40]",
        "It was shut by Mrs. Hale at {}.",
        "At {} see bridges.example.com for more.",
        "Tor {} öffnet am 3. Oktober für ca. 5 Euro.",
        "पुल {} बजे बंद हो गया।",
        "پل {} بجے بند ہوا۔",
        "「橋は{}時に閉まった。」",
    ],
)
def test_a_chunk_is_whole_sentences_wherever_its_limit_falls(sentence):
    sentences = [sentence.format(number) for number in range(10, 16)]
    size = len(sentences[0].encode())
    for max_bytes in range(size, 3 * size, 3):
        count = (max_bytes + 1) // (size + 1)
        expected = [" ".join(sentences[at : at + count]) for at in range(0, 6, count)]
        assert chunks_of(" ".join(sentences), max_bytes) == expected


def test_a_line_break_inside_a_sentence_is_a_space():
    text = "The mill had stood\nempty for years. Nobody\nknew who owned it.\n\nThen it sold."
    sentences = ["The mill had stood empty for years.", "Nobody knew who owned it."]
    assert chunks_of(text, 36) == [*sentences, "Then it sold."]
    assert chunks_of(text) == [" ".join(sentences) + "\n\nThen it sold."]


@pytest.mark.parametrize(
    "whole",
    [
        PHONEMES,
        "<soft>not here. Nor here</soft>",
        "[takes a breath. Waits] on",
        "1,234,567.89",
        "10 000 000",
        "12:30:45",
        "250 €",
        "https://example.com/a,b?c=d.E",
        "first.last@example.co.uk",
        "Mrs. Hale",
    ],
)
def test_a_long_sentence_is_never_cut_inside(whole):
    for words in range(48, 62):
        text = "word " * words + whole + " word" * 9
        assert any(whole in chunk for chunk in chunks_of(text)), words


def test_a_long_sentence_is_cut_at_its_strongest_mark():
    assert chunks_of("one two; three, four five six", 24) == ["one two;", "three, four five six"]
    assert chunks_of("one two three, four five six", 24) == ["one two three,", "four five six"]
    assert chunks_of("one two three four [sad] five", 26) == ["one two three four", "[sad] five"]


@pytest.mark.parametrize("character", ["e\u0301\u0323", "क्षि", "น้ำ", "👨‍👩‍👧", "🇫🇷", "각"])
def test_a_character_keeps_its_marks(character):
    text = character * 60
    for max_bytes in range(40, 60):
        chunks = chunks_of(text, max_bytes)
        assert all(len(chunk.encode()) <= max_bytes for chunk in chunks)
        assert [c for chunk in chunks for c in regex.findall(r"\X", chunk)] == [character] * 60


@pytest.mark.parametrize("marks", ["---", "* * *", "😊", "…", "|---|---|", "=" * 70, "。」"])
def test_no_chunk_is_without_words(marks):
    text = f"{marks}\n\nThe first line is here.\n\n{marks}\n\nThe second one too. {marks}"
    for max_bytes in range(24, 60):
        chunks = chunks_of(text, max_bytes)
        assert all(re.search(r"\w", chunk) for chunk in chunks), chunks
        assert re.findall(r"\w+", " ".join(chunks)) == re.findall(r"\w+", text)


def test_turns_can_be_takes_of_their_own():
    text = "[sad] <|speaker:1|>Hi.<|speaker:2|>...<|speaker:0|>[laughs]<|speaker:1|>Bye."
    assert chunks_of(text, split_turns=True) == [
        "<|speaker:1|> [sad] Hi.",
        "<|speaker:0|> [laughs]",
        "<|speaker:1|> Bye.",
    ]


def test_parts_add_up_to_the_text():
    rng = random.Random(0)
    for _ in range(500):
        text = noise(rng)
        assert "".join(partition(text, rng.randint(4, 40))) == text


def test_every_word_keeps_its_order_and_its_speaker():
    def spoken(text):
        parts = SPEAKER_TAG.split("<|speaker:0|>" + text)[1:]
        turns = zip(parts[::2], parts[1::2], strict=True)
        return [(speaker, mark) for speaker, turn in turns for mark in turn if not mark.isspace()]

    rng = random.Random(1)
    for _ in range(100):
        turns = (f"<|speaker:{rng.choice([0, 1, 2, 3, 15])}|>{prose(rng)}" for _ in range(5))
        text, max_bytes = prose(rng) + "".join(turns), rng.randint(60, 200)
        chunks = chunks_of(text, max_bytes)
        assert [mark for chunk in chunks for mark in spoken(chunk)] == spoken(text)
        for chunk in chunks:
            assert len(set(SPEAKER_TAG.findall(chunk))) <= 3
            assert len(SPEAKER_TAG.sub("", chunk).strip().encode()) <= max_bytes


@pytest.mark.slow
@pytest.mark.parametrize("unit", HOSTILE)
def test_a_long_row_of_one_mark(unit):
    text = "<a" + unit * (20_000 // len(unit)) + ">"
    assert "".join(partition(text, 300)) == text


def test_earlier_names_can_still_be_imported():
    with pytest.deprecated_call():
        from sglang_drama3.script.splitter import SENTENCE_ENDS, PairedTags
    assert PairedTags("<a>b</a> c").end(0) == 8
    assert "。" in SENTENCE_ENDS
