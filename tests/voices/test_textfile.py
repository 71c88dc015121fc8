"""Text as people save it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_drama3.voices.textfile import TextFileError, decode_text

QUICK = settings(max_examples=60, deadline=None, derandomize=True, database=None)
WESTERN = [
    "Il a mangé un œuf.",
    "That will be £20, please.",
    "Você não está sozinho.",
    "Der Bär läuft über die Straße.",
    "¡Qué sorpresa!",
    "He said, “Don’t go…”",
    "Zoë",
    "OTTO: Schön, dich zu sehen.",  # opens as a font file does
    # So few accents that the library would rather take a neighbour of Windows-1252.
    "Non è vero.",
    "Lui è già partito, però tornerà lunedì.",
    "Je suis à la maison.",
    "She was naïve to trust him with the keys.",
    "Això és molt fàcil.",
    "Introduïu una hora vàlida.",
    "Ai nuk është në shtëpi, por do të vijë nesër në mëngjes.",
    "1\n00:00:01,000 --> 00:00:02,500\nMañá\n\n2\n00:00:03,000 --> 00:00:04,500\nOK\n",
    # Too short to look like any language.
    "…",
    "üç",
    "20 €",
]
LEGACY = [
    ("cp1254", "Bu bir kitap değil."),
    ("cp1250", "Dobar dan, kako ste večeras?"),
    ("cp1251", "Мы уйдём на рассвете, пока все спят."),
    ("koi8-r", "Мы уйдём на рассвете, пока все спят."),
    ("cp1254", "Bugün hava çok güzel, dışarı çıkalım."),
    ("cp1250", "To było wczoraj, późno w nocy."),
    (
        "cp1254",
        "Bu bir kitap değil. Yarın sabah eski değirmene gideceğiz, çünkü hava çok güzel. " * 2,
    ),
    ("cp1253", "Καλημέρα, τι κάνεις;"),
    ("cp1255", "שלום, מה שלומך היום?"),
    ("cp1256", "مرحبا، كيف حالك اليوم؟"),
    ("cp932", "今日はいい天気ですね。"),
    ("cp932", "ご利用ありがとうございました！"),
    ("gb18030", "今天天气很好，我们去公园吧。"),
    ("cp949", "안녕하세요, 반갑습니다."),
]


@pytest.mark.parametrize("line", WESTERN)
def test_a_western_line_is_read_rightly_and_its_encoding_is_told(line):
    text = decode_text(line.encode("cp1252"))
    assert (text, text.assumed) == (line, "cp1252")


@QUICK
@given(st.text("aeinst ,.1\nàèéëïñöüßœ€’…", min_size=1))
def test_western_text_is_never_taken_for_another_script(words):
    line = f"é {words}."  # a lone accent, so that the bytes cannot be UTF-8 by chance
    assert decode_text(line.encode("cp1252")) == line


@pytest.mark.parametrize(("encoding", "line"), LEGACY)
def test_another_legacy_encoding_never_passes_silently_and_can_be_named(encoding, line):
    data = line.encode(encoding)
    if "\ufffd" in data.decode("cp1252", "replace"):
        with pytest.raises(TextFileError, match=r"neither Unicode nor CP1252 .* name its encoding"):
            decode_text(data)
    else:
        guessed = decode_text(data)
        assert (guessed, guessed.assumed) == (data.decode("cp1252"), "cp1252")
    assert decode_text(data, encoding) == decode_text(data, legacy=encoding) == line


def test_a_wrong_guess_shows_in_what_the_user_is_told():
    script = "Act one\n" * 50 + "ANNA: Привет!\nBEN: Hi."
    assert decode_text(script.encode("cp1251")).reading == "cp1252 ('ANNA: Ïðèâåò!')"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_unicode_wins_over_a_legacy_encoding_named_for_a_folder(encoding):
    text = decode_text("It’s a\r\n“café”.".encode(encoding), legacy="cp1251")
    assert text == "It’s a\n“café”."
    assert (text.assumed is None) == encoding.startswith("utf-8")


def test_a_named_encoding_is_not_guessed_at():
    for named in ({"encoding": "mac-roman"}, {"legacy": "Mac Roman"}):
        text = decode_text("It’s late".encode("mac-roman"), **named)
        assert (text, text.assumed) == ("It’s late", None)


@pytest.mark.parametrize("name", ["klingon", "zlib", "punycode", "utf-7", "a\0", "é" * 999])
def test_what_is_no_encoding_is_refused(name):
    with pytest.raises(TextFileError, match="name an encoding"):
        decode_text(b"Hello.", name)


@pytest.mark.parametrize(
    "line", ["+AGE-", "C++ ~{x~}", "<meta charset=latin1> café", "GIF89a, déjà vu", "a", ""]
)
def test_utf_8_that_looks_like_something_else_is_utf_8(line):
    text = decode_text(line.encode())
    assert (text, text.assumed) == (line, None)


@QUICK
@given(st.text(st.characters(categories=["Lu", "Ll", "Nd", "Po"], max_codepoint=0x52F)))
def test_utf_8_is_never_guessed_at(line):
    assert decode_text(f"A {line}".encode()).assumed is None


@QUICK
@given(st.binary(max_size=60))
def test_any_bytes_give_clean_text_or_a_refusal(data):
    try:
        text = decode_text(data)
    except TextFileError:
        return
    assert "\r" not in text and "\0" not in text and text.encode().decode() == text


def test_long_runs_are_read_or_refused():
    """Either would take minutes in quadratic time."""
    assert decode_text(b"a" + b"\r" * 600_000 + b"b") == "a" + "\n" * 600_000 + "b"
    with pytest.raises(TextFileError, match="combining marks in a row on line 2"):
        decode_text(("\na" + "\u0301\u0316" * 300_000).encode())
