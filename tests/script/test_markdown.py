import re

import pytest

from sglang_drama3.script.markdown import MarkdownReader, plain_text
from sglang_drama3.script.sentences import SentenceSplitter
from tests.api.scripted import serve_scripted
from tests.script.texts import sentences_of
from tests.servers import ROOT

SPOKEN = {
    "## Tea ##\nBoil it": ["Tea", "Boil it"],
    "Tea\n===\nBoil it": ["Tea", "Boil it"],
    "**Warm it. Then** *pour*, __now__ ~~or not~~.": ["Warm it.", "Then pour, now or not."],
    "中文**粗体**。**你好。**世界": ["中文粗体。", "你好。", "世界"],
    "- [ ] milk\n- [x] **tea**\n  * green\n2) two": ["milk", "tea", "green", "2. two"],
    "> One\n> line.\n>\n> > Two.": ["One line.", "Two."],
    "One\n\n---\n\n* * *\n\nTwo 😊": ["One", "Two 😊"],
    "| Tea | Cups |\n|:--|--:|\n| Green | `2` |": ["Tea, Cups", "Green, 2"],
    'Read [the *notes*](https://a.org/b_(c) "d"). Then ![a cup](c.png).': [
        "Read the notes.",
        "Then a cup.",
    ],
    "At <https://a.org/b_c_d>.": ["At https://a.org/b_c_d."],
    "Run `a*b*c`:\n```sh\nx = *y*\n```\nDone": ["Run a*b*c:", "x = *y*", "Done"],
    "**Tea**\nBoil it  \nPour it\\\nDrink\nit": ["Tea", "Boil it", "Pour it", "Drink it"],
    "42.": ["42."],
    "1.\n   Boil\n\n#\n\nPour": ["1. Boil", "Pour"],
    "Tea | Cups\n--|--\nGreen | 2": ["Tea, Cups", "Green, 2"],
    "So[^a-1] it is.\n\n[^a-1]: A note.": ["So it is.", "A note."],
    "Tea &amp; \\*milk\\*<br>Then <b>sugar</b><!-- no -->": ["Tea & *milk*", "Then sugar"],
}
KEPT = [
    "[whispers] Come here [laughs] (slowly). [audio tokens: 40]",
    "<soft>Come here.</soft>",
    "<|speaker:1|> Ask <|phoneme_start|>SH IH0 V<|phoneme_end|> now.",
    "In C# my_long_name is 2*3*4 or 5 * 3, for ~5 min, if a<b.",
    "-5 degrees is #1.",
    "Take P(A|B) for |x| in [0, 1) or ![a.",
]


@pytest.mark.parametrize("source", SPOKEN)
def test_marks_are_dropped(source):
    assert sentences_of(source, 1, markdown=True) == SPOKEN[source]
    assert sentences_of(plain_text(source), 1000) == SPOKEN[source]


@pytest.mark.parametrize("text", KEPT)
def test_our_cues_and_plain_words_stay(text):
    assert plain_text(text) == text
    assert sentences_of(text, 1, markdown=True) == [text]


@pytest.mark.parametrize("link", ["[the notes][1]", "[the notes][]", "[the notes]"])
def test_a_whole_text_has_its_reference_links_read(link):
    source = f"[sad] See {link}.\n\n[1]: https://a.org/notes\n[the notes]: https://a.org/notes"
    assert plain_text(source) == "[sad] See the notes."


@pytest.mark.parametrize("source", [*SPOKEN, *KEPT])
def test_a_pause_changes_no_mark(source):
    reader = MarkdownReader()
    fragments = re.findall(r"(?s)!\[.*?\)|.", source)  # a pause after ! ends a sentence
    paused = "".join(reader.feed(fragment) + reader.pause() for fragment in fragments)
    assert (paused + reader.flush()).split() == plain_text(source).split()


@pytest.mark.parametrize("unit", ["[", "![", "[["])
def test_a_bracket_that_opens_no_link_starts_no_search(monkeypatch, unit):
    monkeypatch.setattr("markdown_it.helpers.parseLinkLabel", None)
    assert plain_text(f"Go {unit * 50} *on*") == f"Go {unit * 50} on"


def test_blocks_are_one_blank_line_apart():
    source = "# Tea\n\n\n- Boil\n- Pour\n\n---\n"
    assert plain_text(source) == "Tea\n\nBoil\n\nPour"


def test_a_turn_may_open_with_a_block():
    assert sentences_of("<|speaker:1|># Tea\nGo", 1, markdown=True) == [
        "<|speaker:1|> Tea",
        "<|speaker:1|> Go",
    ]


def test_marks_alone_say_nothing():
    assert plain_text("---\n\n* * *\n") == ""


def test_open_emphasis_holds_nothing_back():
    assert SentenceSplitter(300, markdown=True).feed("**Warm it. T") == ["Warm it."]


def test_the_default_is_plain():
    assert sentences_of("**Tea** [a](b)", 1) == ["**Tea** [a](b)"]


def test_the_documented_example(checkpoint, tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "text.md").read_text(), re.DOTALL)
    with serve_scripted(checkpoint, tmp_path) as server:
        names = {}
        exec(code.replace("http://127.0.0.1:8000", server.url), names)
        names["server"].close()
    assert names["reply"].status_code == 200
