import pytest

from sglang_drama3.speak.screenplay import SpeakError, read_screenplay
from sglang_drama3.voices.textfile import TextFileError, decode_text

SCRIPT = "ANNA: [sighs] Fine – it’s 12:30.\nZOË: Café?\nOLD MAN: Yes: two.\nANNA: Good.\n"
CAST = {"anna", "zoë", "old man"}


def read(text, cast=CAST):
    return [(turn.role, turn.words) for turn in read_screenplay(text, cast).turns]


def test_roles_are_numbered_as_they_appear():
    assert read_screenplay(SCRIPT, CAST).text == (
        "<|speaker:0|>[sighs] Fine – it’s 12:30.<|speaker:1|>Café?<|speaker:2|>Yes: two."
        "<|speaker:0|>Good."
    )


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n", "\n \n\n", "\u2028"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_encodings_and_line_endings(encoding, newline):
    newline = "\f" if (encoding, newline) == ("cp1252", "\u2028") else newline
    assert read(decode_text(SCRIPT.replace("\n", newline).encode(encoding))) == read(SCRIPT)


def test_decomposed_accents():
    assert decode_text("Cafe\u0301".encode()) == "Café"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("ANNA", "anna"),
        ("OLD MAN", "Old\xa0 man"),
        ("ZOË", "Zoe\u0308"),
        ("ANNA: ", "ANNA :\t"),
        ("ZOË: ", "\t\u200bZOË："),
        ("ZOË: ", "ZOË:\n"),
        ("it’s ", "it’s\n  "),
        (": [sighs]", " (sighs):"),
        (": [sighs]", " (CONT’D) (sighs):"),
        ("ANNA: [sighs]", "**ANNA** *(sighs)*:"),
        ("ZOË: ", "ZOË (V.O.): "),
        ("ZOË: ", "\u200fZOË:"),
        ("ZOË: ", "**ZOË:** "),
        ("ZOË: ", "__ZOË__: "),
        ("ZOË: ", "- ZOË: "),
        ("ZOË: ", "12. ZOË: "),
    ],
)
def test_ways_of_typing(old, new):
    assert read(decode_text(SCRIPT.replace(old, new).encode())) == read(SCRIPT)


def test_prose_keeps_its_colons():
    lines = ["A title", "He said: go.", "At 12:30 see", "https://example.com", "1: and so on"]
    assert read("\n".join(lines), {}) == [("narrator", " ".join(lines))]


def test_a_text_for_one_voice_has_no_names():
    screenplay = read_screenplay("CHAPTER 1: Rain\n\nWarning: wet.", {"narrator"}, prose=True)
    assert (screenplay.text, screenplay.doubtful_lines) == ("CHAPTER 1: Rain\nWarning: wet.", [])


@pytest.mark.parametrize(
    "line", ["the cat: Miaow.", "Zoë, softly: Go.", "ZOË - Go.", "[ZOË] Go.", "ZOË\tGo.", "Zoë"]
)
def test_a_name_that_is_read_aloud_is_pointed_out(line):
    screenplay = read_screenplay(f"ANNA: Come\nat 12:30, says Zoë.\n{line}", CAST)
    assert (list(screenplay.roles), screenplay.doubtful_lines) == (["anna"], [3])


def test_names_that_are_all_read_aloud_are_pointed_out():
    assert read_screenplay("Old Man: Go.\nYoung Man: No.", ()).doubtful_lines == [1, 2]


@pytest.mark.parametrize(("name", "cast"), [("Speaker", ()), ("Guard", {"guard 1"})])
def test_numbered_names_in_any_letter_case(name, cast):
    text = f"{name} 1: Halt.\n{name} 2: Go."
    expected = [(f"{name.lower()} 1", "Halt."), (f"{name.lower()} 2", "Go.")]
    assert read(text, cast) == read(text.replace(name, name.upper()), cast) == expected


def test_names_need_not_be_cast():
    text = "Bob: a\nTHE CAT: b\nMrs. Lee: c\nmrs. lee: d"
    assert [role for role, _ in read(text)] == ["bob", "the cat", "mrs. lee", "mrs. lee"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n \nANNA:\n", "nothing to say"),
        ("ANNA\nFine.\n\nZOË\nGood.", "no line opens with a name and a colon"),
        ("ANNA: a\n\nANA: b", "line 3: ANA is not cast, but ANNA is"),
        ("ANNA: a\nANNA: <speaker:1> b", "line 2: <speaker:1> is not"),
        ("ANNA: a <|speaker:1|> b", "line 1: use names or speaker tags"),
        ("<|speaker:1|> a\nANNA: b", "line 2: use names or speaker tags"),
    ],
)
def test_mistakes_name_their_line(text, message):
    with pytest.raises(SpeakError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"PK\x03\x04...", "Word"),
        (b"{\\rtf1 ANNA: Hi}", "RTF"),
        (b"RIFF\x24\x08\x01\x00WAVEfmt \x10", "control character"),
        ("ANNA: Hi".encode("utf-16")[:-1], "damaged UTF-16"),
    ],
)
def test_other_files_are_refused_not_misread(data, message):
    with pytest.raises(TextFileError, match=message):
        decode_text(data)
