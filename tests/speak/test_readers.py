"""Each kind of script, as it should be and as people save it."""

import io
import random
import re
import zipfile

import pytest

from sglang_drama3.speak import readers
from sglang_drama3.speak.work import SpeakError

FOUNTAIN = """Title: Salt Road
Credit: by
Author: M. Reyes
Draft date: 3/4/2025

FADE IN:

EXT. QUARRY - DAWN

Dust hangs low. IDA (50s) counts carts.

IDA
(under her breath)
One is *missing*.

TOM (O.S.)
Count again.

[[too abrupt?]]

SMASH CUT TO:

INT. OFFICE - LATER

/* IDA
Cut this. */

@McBRIDE
Sign here.
"""
RADIO = """SCENE 2: The kitchen
SFX: A kettle boils.
MUSIC: Strings, rising.
IDA: Is that you? (pause) Tom?
(He drops a cup.)
COOK 1: Out.
COOK 2: Out!
TOM: Sorry.
"""
MARKDOWN = """# Bread

## Before you start

1. **Warm** the water,
   but not too much.

***

| Flour | Salt |
|---|---|
| 500 | 9 |

![A loaf](loaf.png)

```
knead(10)
```

## Baking

[calmly] Read [the table](https://example.org/t) <whisper>twice</whisper>.

🍞
"""
SRT = """1
00:00:02,000 --> 00:00:04,250
Mind the step,
it is wet.

2
00:01:05,000 --> 00:01:06,000
I know.
"""
VTT = """WEBVTT - Episode 1

NOTE timed by ear

STYLE
::cue { color: red }

opening
00:02.000 --> 00:04.250 align:start
<v Ida>Mind the step,
it is wet.

01:05.000 --> 01:06.000
<v.loud Tom>I <00:01:05.500>know &amp; care.</v>
"""
CSV = 'id,speaker,text\nm_01,ida,Mind the step.\nm_02,tom,"Yes, I ""know""."\n'
SCRIPTS = {"fountain": FOUNTAIN, "txt": RADIO, "md": MARKDOWN, "srt": SRT, "vtt": VTT, "csv": CSV}


@pytest.fixture
def read(tmp_path):
    def read(data, suffix, cast=(), prose=False, encoding=None):
        path = tmp_path / f"script.{suffix}"
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return readers.read(str(path), None, encoding, cast, prose)

    return read


def said(screenplay):
    return [(turn.role, turn.words) for turn in screenplay.turns]


def whole(screenplay):
    return [(turn.role, turn.words, turn.id, turn.cue) for turn in screenplay.turns]


def skipped(screenplay):
    return {item.line: item.reason.partition(";")[0] for item in screenplay.skipped}


def epub(pages, contents, linear="yes", listed="p", stored="p"):
    items = "".join(
        f'<item id="p{n}" href="text/{listed}{n}.xhtml" media-type="application/xhtml+xml"/>'
        for n in range(len(pages))
    )
    spine = "".join(f'<itemref idref="p{n}"/>' for n in range(len(pages) - 1))
    links = "".join(f'<li><a href="text/{to}">{title}</a></li>' for to, title in contents)
    page = (
        '<?xml version="1.0" encoding="utf-8"?><html xmlns="http://www.w3.org/1999/xhtml"'
        ' xmlns:epub="http://www.idpf.org/2007/ops"><head><title>x</title></head><body>{}</body>'
        "</html>"
    )
    files = {
        "mimetype": "application/epub+zip",
        "META-INF/container.xml": '<container version="1.0"'
        ' xmlns="urn:oasis:names:tc:opendocument:xmlns:container"><rootfiles><rootfile'
        ' full-path="book/book.opf" media-type="application/oebps-package+xml"/></rootfiles>'
        "</container>",
        "book/book.opf": '<package xmlns="http://www.idpf.org/2007/opf" version="3.0"><metadata'
        ' xmlns:dc="http://purl.org/dc/elements/1.1/"><dc:identifier>1</dc:identifier><dc:title>'
        "Salt Road</dc:title><dc:creator>M. Reyes</dc:creator><dc:language>en</dc:language>"
        f'</metadata><manifest>{items}<item id="nav" href="nav.xhtml" properties="nav"'
        f' media-type="application/xhtml+xml"/></manifest><spine><itemref idref="nav"/>{spine}'
        f'<itemref idref="p{len(pages) - 1}" linear="{linear}"/></spine></package>',
        "book/nav.xhtml": page.format(f'<nav epub:type="toc"><ol>{links}</ol></nav>'),
    } | {f"book/text/{stored}{n}.xhtml": page.format(body) for n, body in enumerate(pages)}
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return data.getvalue()


def test_a_blank_line_is_a_break_and_a_single_one_is_a_space(read):
    text = "Chapter Two\n\nThe Quarry\n\nThe carts came\nback empty.\n\n* * *\n\nNote: none."
    screenplay = read(text, "txt", {"narrator"}, prose=True)
    words = ["Chapter Two", "The Quarry", "The carts came back empty.", "Note: none."]
    assert said(screenplay) == [("narrator", line) for line in words]
    assert (screenplay.chapters, skipped(screenplay)) == ({0: "Chapter Two"}, {8: "no words"})


def test_speaker_tags_are_roles(read):
    screenplay = read("Who?<|speaker:1|>Me.<|speaker:0|>Oh.", "txt")
    assert said(screenplay) == [("narrator", "Who?"), ("speaker 1", "Me."), ("narrator", "Oh.")]


def test_a_radio_play(read):
    screenplay = read(RADIO, "txt")
    assert said(screenplay) == [
        ("ida", "Is that you? [pause] Tom?"),
        ("cook 1", "Out."),
        ("cook 2", "Out!"),
        ("tom", "Sorry."),
    ]
    reasons = {1: "a scene heading", 2: "a sound effect", 3: "music", 5: "a stage direction"}
    assert skipped(screenplay) == reasons
    assert ("music", "Strings, rising.") in said(read(RADIO, "txt", {"music"}))


def test_a_stage_play(read):
    text = (
        "CHARACTERS:\nIDA, a carter\nTOM, her son\n\n[A yard. IDA waits.]\nIDA: Tom?\n[SFX: a gate]"
        "\nMUSIC - low drums\nTOM:\n[sighs]\nHere.\n\nCURTAIN"
    )
    screenplay = read(text, "txt")
    assert said(screenplay) == [("ida", "Tom?"), ("tom", "[sighs] Here.")]
    assert list(skipped(screenplay)) == [1, 2, 3, 5, 7, 8, 13]


WRAPPED = """CHARACTERS

IDA, a carter

TOM (her son)

(A yard at dawn. IDA is counting carts, and
does not look up.)

IDA: I have asked you for just one
thing: be here. (She turns away.) I have no ear for
music: you know that.
SFX: A gate swings in the wind, and
then falls shut.
TOM: "Here?" (beat) (gently) We lost them in the last
act two. (I was there.)
[He sits down]
IDA:
YOU HAVE TO.

Exit TOM.
"""


def test_a_wrapped_play_loses_no_words_and_speaks_no_directions(read):
    assert said(read(WRAPPED, "txt")) == [
        (
            "ida",
            "I have asked you for just one thing: be here. [She turns away.] I have no ear for"
            " music: you know that.",
        ),
        ("tom", '"Here?" [beat] [gently] We lost them in the last act two. (I was there.)'),
        ("ida", "YOU HAVE TO."),
    ]


@pytest.mark.parametrize(
    ("suffix", "text", "lines"),
    [
        ("txt", "ida: all in small letters, and long too\ntom: yes", "ida: .*|tom: yes"),
        ("txt", "IDA: In the U.S. (far off) they do.", r"ida: .* \(far off\) they do."),
        ("txt", "IDA: 好。（笑）走。", r"ida: 好。\[笑\]走。"),
        ("txt", "IDA: So,\nSFX: A bell.\nas I said.", "ida: So, as I said."),
        ("fountain", "IDA\nYOU HAVE TO.\n\nTOM\nTHE END.", "ida: YOU HAVE TO.|tom: THE END."),
        ("fountain", "IDA\n(beat) Go. (sighs)", r"ida: \[beat\] Go. \[sighs\]"),
        ("fountain", "IDA\nSo\n(as if I\ncared)\ngo.", r"ida: So \[as if I cared\] go."),
        ("fountain", 'BANG!\nIt falls.\n\nSUPER: "1990"\nRain.\n\n@HA!\nHi.', "ha!: Hi."),
        ("md", "1990. A bad year.", "narrator: 1990. A bad year."),
        ("md", "[sighs]: No.", r"narrator: \[sighs\]: No."),
        ("md", "A [b][c].[^1]\n\n[^1]: Note.\n\n[c]: d.html", "narrator: A b."),
        ("md", "Press <Enter> <kbd>now</kbd>.", "narrator: Press <Enter> now."),
        ("csv", "text\nPress <Enter>\\n[b]now[/b].", "narrator: Press <Enter> now."),
        ("csv", "name,text\nida,(sharply) Go.", r"ida: \[sharply\] Go."),
        ("vtt", "WEBVTT\n\n00:01.000 --> 00:02.000\n \nOne\n\ntwo.", "narrator: One two."),
        ("srt", SRT.replace("I know.", "It was\n1990"), "narrator: .*|narrator: It was 1990"),
    ],
)
def test_words_are_neither_lost_nor_miscast(read, suffix, text, lines):
    heard = [f"{role}: {words}" for role, words in said(read(text, suffix))]
    for line, pattern in zip(heard, lines.split("|"), strict=True):
        assert re.fullmatch(pattern, line)


def test_chapter_headings_in_plain_text(read):
    titles = ["CHAPTER I. The Yard.", "Chapter 2 The Road", "Part Two: home", "Chapitre 3 - le sel"]
    prose = ["Book one - that was his name for it", "Part two. We leave.", "Chapter 2 was dull."]
    text = "\n\n".join(["CHAPTER I. The Yard\nCHAPTER II. The Road", *titles, *prose])
    assert list(read(text, "txt", prose=True).chapters.values()) == titles


def test_numbered_roles_are_no_misspellings(read):
    screenplay = read("name,text\nguard_01,Halt.\nguard_02,Go.", "csv", {"guard_01"})
    assert list(screenplay.roles) == ["guard_01", "guard_02"]


def test_fountain(read):
    screenplay = read(FOUNTAIN, "fountain")
    assert [(turn.line, turn.role, turn.words) for turn in screenplay.turns] == [
        (12, "ida", "[under her breath] One is missing."),
        (16, "tom", "Count again."),
        (28, "mcbride", "Sign here."),
    ]
    assert (screenplay.title, screenplay.author) == ("Salt Road", "M. Reyes")
    assert screenplay.chapters == {0: "EXT. QUARRY - DAWN", 2: "INT. OFFICE - LATER"}
    assert skipped(screenplay) == {
        1: "the title page",
        6: "a transition",
        8: "a scene heading",
        10: "action",
        19: "a note",
        21: "a transition",
        23: "a scene heading",
        25: "commented out",
    }
    action = said(read(FOUNTAIN, "fountain", {"narrator"}))[0]
    assert action == ("narrator", "Dust hangs low. IDA (50s) counts carts.")


def test_markdown(read):
    screenplay = read(MARKDOWN, "md")
    assert [words for _, words in said(screenplay)] == [
        "Bread",
        "Before you start",
        "Warm the water, but not too much.",
        "Baking",
        "[calmly] Read the table <whisper>twice</whisper>.",
    ]
    assert screenplay.chapters == {0: "Bread", 1: "Before you start", 3: "Baking"}
    reasons = {8: "a rule", 10: "a table", 14: "a picture", 16: "code", 24: "no words"}
    assert skipped(screenplay) == reasons


def test_markdown_speaks_nothing_that_a_browser_hides(read):
    text = "<STYLE media=all>\np { color: red }\n\nb {}\n</style>\n\nOne. <!-- cut -->\n\n"
    screenplay = read(f"{text}<script>go()</script>\n\nA `<script>` ends at `</script>`.", "md")
    assert [turn.line for turn in screenplay.turns] == [7, 11]
    assert said(screenplay)[1] == ("narrator", "A <script> ends at </script>.")
    skipped = [(item.line, item.reason) for item in screenplay.skipped]
    assert skipped == [(1, "code"), (7, "a comment"), (9, "code")]


def test_epub(read):
    pages = [
        '<h1>I</h1><p>Warning: the <em>ro</em>ad<br/>is salt.<a epub:type="noteref">1</a></p>'
        '<aside epub:type="footnote"><p>Rock salt.</p></aside><h2 id="b">II</h2><p>Caf&eacute;</p>',
        "<p>It goes on.</p>",
        "<p>Buy the sequel.</p>",
    ]
    screenplay = read(epub(pages, [("p0.xhtml", "Dawn"), ("p0.xhtml#b", "Noon")], "no"), "epub")
    words = ["I", "Warning: the road is salt.", "II", "Café", "It goes on."]
    assert said(screenplay) == [("narrator", line) for line in words]
    assert (screenplay.title, screenplay.author) == ("Salt Road", "M. Reyes")
    assert screenplay.chapters == {0: "Dawn", 2: "Noon"}
    reasons = ["a table of contents", "a footnote", "outside the reading order"]
    assert [item.reason for item in screenplay.skipped] == reasons
    assert read(epub(pages, []), "epub").chapters == {0: "I", 2: "II"}


def test_no_page_of_an_epub_is_lost(read):
    book = epub(["<p>One.</p>"], [("a%20é0.xhtml", "Dawn")], listed="a%20%C3%A9", stored="a é")
    screenplay = read(book, "epub")
    assert (said(screenplay), screenplay.chapters) == ([("narrator", "One.")], {0: "Dawn"})
    with pytest.raises(SpeakError, match=r"lists 'text/p0\.xhtml', which is missing"):
        read(epub(["<p>One.</p>"], [], stored="q"), "epub")


def test_an_epub_that_does_not_label_its_notes_and_contents(read):
    pages = [
        "<h1>Contents</h1>" + '<p><a href="p1.xhtml">Dawn</a></p>' * 3,
        '<p>Salt.<sup><a href="#n">1</a></sup> See <a href="#n">2</a>,<span class="pagenum">[7]'
        "</span> 10<sup>3</sup>.</p><figcaption>A map</figcaption><aside>Rain</aside>",
    ]
    words = [words for _, words in said(read(epub(pages, []), "epub"))]
    assert words == ["Salt. See 2, 10³.", "A map", "Rain"]


def test_who_speaks_in_subtitles(read):
    def cues(*texts):
        text = "".join(f"00:00:01,000 --> 00:00:02,000\n{text}\n\n" for text in texts)
        return [f"{role}: {words}" for role, words in said(read(text, "srt"))]

    assert cues("IDA: We lived", "SFX: Gulls.", "by the sea.", "Why?") == [
        "ida: We lived",
        "ida: by the sea.",
        "narrator: Why?",
    ]
    assert cues("Ida: Go.", "Tom: No.") == ["ida: Go.", "tom: No."]
    assert cues(*["Look: it moves.", "Yes.", "No.", "Oh."] * 2)[0] == "narrator: Look: it moves."


def test_subtitles(read):
    first = "Mind the step, it is wet.", "", (2, 4.25)
    assert whole(read(SRT, "srt")) == [("narrator", *first), ("narrator", "I know.", "", (65, 66))]
    assert whole(read(VTT, "vtt")) == [("ida", *first), ("tom", "I know & care.", "", (65, 66))]


def test_two_speakers_share_a_cue_and_sounds_are_left_out(read):
    text = SRT.replace("I know.", "- IDA: Go.\n- TOM: No.").replace(
        "Mind the step,\nit is wet.", "♪"
    )
    screenplay = read(f"{text}\n3\n00:02:00,000 --> 00:02:01,000\n[door slams]\n", "srt")
    assert whole(screenplay) == [("ida", "Go.", "", (65, 65.5)), ("tom", "No.", "", (65.5, 66))]
    assert skipped(screenplay) == {2: "no words", 11: "no words"}


def test_csv(read):
    lines = [("ida", "Mind the step.", "m_01", None), ("tom", 'Yes, I "know".', "m_02", None)]
    assert whole(read(CSV, "csv")) == lines
    table = "Start;End;Character;Line;Direction;Budget\n1,5;0:03;Ida;Go.;sharply;12"
    screenplay = read(table, "csv")
    assert whole(screenplay) == [("ida", "Go.", "", (1.5, 3))]
    assert screenplay.turns[0].direction == "sharply"
    assert screenplay.notes == ["these columns are not used: Budget"]


@pytest.mark.parametrize("suffix", SCRIPTS)
def test_any_way_of_saving_gives_the_same_lines(read, suffix):
    text = SCRIPTS[suffix]
    saved = [
        text.encode("utf-8-sig"),
        text.replace("\n", "\r\n").encode("utf-16"),
        text.replace("\n", "\r"),
        text.replace("\n", " \n"),
        f"\n\n{text}\n\n",
        text.rstrip(),
    ]
    expected = whole(read(text, suffix))
    assert [whole(read(data, suffix)) for data in saved] == [expected] * len(saved)
    assert whole(read(text, suffix.upper())) == whole(read(text, "txt")) == expected


@pytest.mark.parametrize(
    ("suffix", "old", "new"),
    [
        ("srt", "I know.", '{\\an8}<font color="#fff"><i>I know.</i></font>'),
        ("srt", "step,\n", "step,<br>"),
        ("srt", ",250", ".25"),
        ("srt", "\n\n2", "\n2"),
        ("srt", " --> ", "-->"),
        ("vtt", "04.250", "04,250"),
        ("vtt", "\n\n01:05", "\n01:05"),
        ("csv", CSV, 'ID;Speaker;TEXT\nm_01;Ida;Mind the step.\n;;\nm_02;TOM;"Yes, I ""know""."'),
        ("csv", CSV, 'text\tid\tspeaker\nMind the step.\tm_01\tida\nYes, I "know".\tm_02\ttom'),
        ("csv", "id,", "sep=,\nAct 1,,\n\nid,"),
        ("csv", ",ida,", " , ida , "),
        ("csv", "Mind the step.", '"Mind\nthe step.",,'),
        ("csv", "ida,Mind the step.", "Ida.,<color=red>Mind</color>&nbsp;the <b>step.</b>"),
        ("srt", "wet.\n", "wet." + " \n" * 20_000),
        ("md", "## Baking", "##\xa0Baking"),
        ("fountain", "Count again.", "Count" + " " * 50_000 + "again."),
        ("fountain", "IDA\n(under", "\t\tIDA\n\t(under"),
        ("fountain", "DAWN\n\n", "DAWN\n"),
        ("fountain", "TOM (O.S.)", "TOM (CONT'D) ^"),
    ],
    ids=lambda value: value[:20],
)
def test_ways_of_typing(read, suffix, old, new):
    assert old in SCRIPTS[suffix]
    clean = whole(read(SCRIPTS[suffix], suffix))
    assert whole(read(SCRIPTS[suffix].replace(old, new), suffix)) == clean


def test_a_guessed_encoding_is_named_and_can_be_set(read):
    screenplay = read("Non è vero.".encode("cp1252"), "txt")
    assert said(screenplay) == [("narrator", "Non è vero.")]
    assert "read as cp1252 ('Non è vero.')" in screenplay.notes[0]
    screenplay = read("Işık ağır.".encode("cp1254"), "txt", encoding="cp1254")
    assert (said(screenplay), screenplay.notes) == ([("narrator", "Işık ağır.")], [])


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        ("srt", SRT.replace("05,000 -->", "05,000 ->"), "line 7: write the times as"),
        ("srt", SRT.replace("01:06", "01:04"), "line 7: the cue does not end after"),
        ("srt", SRT.replace("00:01:06", "90:01:06"), "line 7: the cue ends after 24 hours"),
        ("srt", SRT.replace("05,000 -->", "05,000"), "line 7: write the times as"),
        ("srt", SRT.replace("00:01:0", "01:0"), "line 7: write the times as"),
        ("csv", "Line,Name,English\n1,Ida,Go.", "line 1: Line holds numbers"),
        ("srt", "Just words.", "has no times"),
        ("csv", "m_01,ida,Hello.", "line 1: there is no header"),
        ("csv", CSV.replace("Mind the", "Mind, the"), "line 2: has more cells"),
        ("csv", CSV.replace("Mind", '"Mind'), "line 2: a quotation mark"),
        ("csv", CSV.replace("m_02", "m_01"), "line 3: the id 'm_01' is also that of line 2"),
        ("csv", "start,end,text\nsoon,2,Go.", "line 2: start is 'soon'"),
        ("csv", "id,text\na,<|im_end|>", "line 2: must not contain"),
        ("epub", "Just words.", "is not a readable EPUB"),
        ("md", "---\n", "has nothing to say"),
    ],
)
def test_mistakes_name_their_line(read, suffix, text, message):
    with pytest.raises(SpeakError, match=message):
        read(text, suffix)


@pytest.mark.parametrize("suffix", SCRIPTS)
def test_a_mangled_script_is_read_or_refused_in_words(read, suffix):
    rng, results = random.Random(suffix), set()
    for _ in range(25):
        text = list(SCRIPTS[suffix])
        for _ in range(3):
            at = rng.randrange(len(text))
            text[at : at + rng.randrange(6)] = rng.choice(["", "\n", "\n\n", *'"<>([*#@:^,9'])
        try:
            results |= {
                bool(turn.role and turn.words) for turn in read("".join(text), suffix).turns
            }
        except SpeakError as error:
            assert str(error).partition(": ")[2]
    assert results == {True}
