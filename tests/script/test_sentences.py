"""Text in fragments, cut into sentences."""

import random
import re

import pytest

from sglang_drama3.prompt.text import SPEAKER_TAG
from sglang_drama3.script import markdown, tape
from sglang_drama3.script.sentences import SentenceSplitter
from sglang_drama3.script.splitter import split_script
from tests.script.texts import ATOMS, HOSTILE, noise, prose, sentences_of

# Each ¦ stands where a cut belongs, and nowhere else may there be one.
CUTS = {
    "cues": "[glad] Come in.¦ [laughs. Then stops] [slow] Really?¦[sad]No. [sighs]",
    "hints": "Come in. [audio tokens: 40]¦ [sad] Sit. [language: en] [audio tokens: 9]¦ Go.",
    "notes": "It was so.[1]¦ Then not.",
    "pairs": "Hush.¦ <whisper>Not a word. None!</whisper>¦ <b>One. Two.</b>¦ Go.",
    "phonemes": "Ask <|phoneme_start|>SH IH0. V<|phoneme_end|>.¦ She knows.",
    "english quotes": '"Stop!" he said.¦ "Why?"¦ \'Fine.\'¦ (It was.)¦ “One.¦ Two.”¦ Go.',
    "german quotes": "„Komm her!“¦ Er ging.¦ »Nein.«¦ Sie blieb.",
    "french quotes": "« Non ! » dit-il.¦ « Bon. »¦ Il part.",
    "swedish quotes": "”Hej.”¦ Hon gick.¦ ”Nej.”",
    "spanish marks": "¿Qué tal?¦ ¡Bien!¦ El Sr. García llegó.",
    "russian dashes": "— Стой! — сказал он.¦ — Куда?¦ Это ул. Мира, т. е. центр.",
    "japanese": "「行こう。」と言った。¦「うん。」¦彼は笑った。¦『はい！』",
    "chinese": "他说：“你好。”¦她笑了。¦“再见！”¦3.14是圆周率。",
    "chinese, narrow marks": "真的吗?¦OK!¦好的。¦¥100起。¦-5度。",
    "korean": '안녕하세요.¦ "가자!" 하고 말했다!¦ 네?',
    "thai": "ดร.สมชายเกิดปีพ.ศ. 2510 เวลา 10.30 น. ที่บ้านครับ.¦ จริงหรือ?¦ จริง",
    "georgian": "„გამარჯობა.“¦ როგორ ხარ?",
    "hindi": "डॉ. राव आए।¦ सब बैठ गए॥¦ फिर चाय आई।",
    "arabic and urdu": "مرحبا.¦ كيف حالك؟¦ بخیر۔¦ شكرا",
    "armenian": "Բարև։¦ Լավ եմ։",
    "amharic": "ሰላም ነው።¦ እንዴት ነህ፧¦ ደህና።",
    "greek": "Τι κάνεις;¦ Ο κ. Παπάς ήρθε.¦ Καλά.",
    "titles": "Mrs. Hale met Mr. Anderson and Dr. Who.¦ Prof. J. A. Lee left, e.g. by bus.",
    "one letter": "So am I.¦ Then stay.¦ Take vitamin C.¦ It helps John F. Kennedy.",
    "abbreviations": "The U.S. Army came at 5 a.m. today.¦ See Fig. 3 there.¦ I said no.¦ He left.",
    "german numbers": "Er kam am 3. Oktober.¦ Das kostet ca. 5 Euro.¦ Der 2. Zug fuhr.",
    "german nouns": "Es ist sein 50. Geburtstag.¦ Es gibt Tee bzw. Kaffee inkl. Milch.",
    "plain words": "Tell me.¦ Everything is ok.¦ No.¦ Please see No. 5 in vol. 2 first.",
    "exclamations": "Great!¦ 20 are left!¦ 1. Open it.",
    "numbers": "It was 1999.¦ We paid 3.14 for v1.2.3 then.¦ 2. Close it.",
    "addresses": "See example.com now.¦ Try https://a.org/B.c?d=1!¦ Mail a.b@c.de.¦ Done.",
    "ellipses": "Wait... what?¦ Well…¦ Maybe.",
    "lower case": "that is all.¦ we can go now.",
    "blank lines": "Part Two¦\n\nThe Mill¦\n \nIt stood empty.",
    "lists": "We need:¦\n- flour¦\n- salt¦\n1. Mix them",
    "unspaced lists": "步骤：¦\n1.打开¦\n二、关闭¦\n・開く",
    "marks alone": "* * *\n\nOne. 😊¦ Two.\n\n---¦\n\nThree! 🇫🇷",
}


@pytest.mark.parametrize("step", [1, 3, 1000])
@pytest.mark.parametrize("kind", CUTS)
def test_cuts(kind, step):
    expected = [sentence.strip() for sentence in CUTS[kind].split("¦")]
    assert sentences_of(CUTS[kind].replace("¦", ""), step) == expected


@pytest.mark.parametrize("language", ["pl", "pl-PL", "PL"])
def test_a_language_brings_its_abbreviations(language):
    assert sentences_of("To ul. Długa. Tak.", 1, language=language) == ["To ul. Długa.", "Tak."]


def test_a_line_break_inside_a_sentence_is_a_space():
    assert sentences_of("It stood\nempty. Then \r\n Anna came.", 1) == [
        "It stood empty.",
        "Then Anna came.",
    ]


@pytest.mark.parametrize("step", [1, 1000])
def test_the_speaker_carries_over(step):
    assert sentences_of("Hi. <|speaker:2|>\nOne. Two. <|speaker:1|>Three. Four", step) == [
        "Hi.",
        "<|speaker:2|> One.",
        "<|speaker:2|> Two.",
        "<|speaker:1|>Three.",
        "<|speaker:1|> Four",
    ]


@pytest.mark.parametrize(
    "sentence",
    [
        "Hello there.",
        "Mail <desk@example.org> now.",
        'Hold on, <break time="2s"/> found it.',
        "When x<y we stop.",
        "Press <Enter> twice.",
        "请按<Enter>键。",
        "It takes a List<int> here.",
        "I <3 you.",
    ],
)
def test_a_sentence_goes_out_at_the_first_letter_of_the_next(sentence):
    splitter = SentenceSplitter(300)
    assert not any(map(splitter.feed, sentence + " "))
    assert splitter.feed("W") == [sentence]


@pytest.mark.parametrize("markdown", [False, True])
@pytest.mark.parametrize(
    ("text", "finished"),
    [
        *((text, True) for text in ("Hello there.", '"Stop!" ', "你好。", "Go. [audio tokens: 9]")),
        *((text, True) for text in ("So do I!", "It was 1999. ", "<soft>Go.</soft>", "Title\n\n")),
        *((text, True) for text in ("Tell me.", "No.", "OK.")),
        *((text, False) for text in ("Hello", "Ask Dr.", "It is 3.", "<soft>Go.", "Go. [aud")),
    ],
)
def test_a_pause_lets_a_finished_sentence_out(text, finished, markdown):
    splitter = SentenceSplitter(300, markdown=markdown)
    assert splitter.feed(text) == []
    assert splitter.pause() == [text.strip()] * finished
    assert splitter.flush() == [text.strip()] * (not finished)


def test_what_follows_a_pause_is_no_take_unless_it_has_words():
    splitter = SentenceSplitter(300)
    assert splitter.feed("Go. [sad]") + splitter.pause() == ["Go."]
    assert splitter.feed(" Stay.") + splitter.pause() == ["[sad] Stay."]
    assert splitter.feed('" 😊 [audio tokens: 9]') + splitter.flush() == []


def test_clauses_on_request():
    assert sentences_of("At 12:30, pay 1,000: now", 1, clauses=True) == [
        "At 12:30,",
        "pay 1,000:",
        "now",
    ]


@pytest.mark.parametrize("opening", ["", "[", "<soft>", "<|"])
def test_text_without_an_end_does_not_wait_for_ever(opening):
    splitter = SentenceSplitter(300)
    early = [sentence for _ in range(400) for sentence in splitter.feed(opening + "word ")]
    assert early
    assert all(len(sentence) <= 300 for sentence in early)
    assert " ".join(early + splitter.flush()).count("word") == 400


def test_fragments_change_nothing():
    rng = random.Random(0)
    for _ in range(300):
        text = noise(rng, [*ATOMS, "<|speaker:0|>", "<|speaker:1|>"]) * rng.choice([1, 1, 4])
        options = {
            "max_bytes": rng.choice([8, 20, 50, 300]),
            "clauses": rng.random() < 0.3,
            "markdown": rng.random() < 0.4,
        }
        assert sentences_of(text, rng, **options) == sentences_of(text, len(text), **options), text


def test_no_word_is_lost():
    rng = random.Random(1)
    atoms = [atom for atom in ATOMS if atom not in "<[]>" and not re.match(r"<.|\[a", atom)]
    for _ in range(300):
        text = noise(rng, atoms)
        said = "".join(sentences_of(text, rng, rng.randint(12, 80)))
        assert re.findall(r"[^\W_]", said) == re.findall(r"[^\W_]", text), text


def test_a_whole_text_is_cut_only_where_a_stream_is():
    rng = random.Random(2)
    for _ in range(100):
        text = f"<|speaker:1|>{prose(rng)}{prose(rng)}"
        ends = [_ends(parts) for parts in (split_script(text, 80, 3), sentences_of(text, rng, 80))]
        assert set(ends[0]) <= set(ends[1])
        assert ends[0][-1] == ends[1][-1] == _ends([text])[-1]


def _ends(parts):
    lengths = [len("".join(SPEAKER_TAG.sub("", part).split())) for part in parts]
    return [sum(lengths[: count + 1]) for count in range(len(parts))]


@pytest.mark.slow
@pytest.mark.parametrize("unit", HOSTILE)
def test_the_text_that_is_held_stays_bounded(unit):
    """Each fragment costs at most a reading of what is held, so time is linear."""
    splitter = SentenceSplitter(300, markdown=True)
    for character in "Go <soft>" + unit * (8000 // len(unit)):
        splitter.feed(character)
        held = splitter._cutter._tape
        assert len(held.text) + len(held.unread) <= 300 + 3 * tape.MAX_SPAN
        assert len(splitter._markdown._source) <= 2 * markdown.MAX_SPAN
