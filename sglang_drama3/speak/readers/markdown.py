"""Markdown. Headings are read and start chapters; code, tables and pictures are left out."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import pairwise

from markdown_it import MarkdownIt
from markdown_it.token import Token

from sglang_drama3.speak.screenplay import TextLine, read_lines
from sglang_drama3.speak.work import Screenplay, closed_tags, left_of_tag, one_line

_SKIPPED = {"fence": "code", "table_open": "a table", "hr": "a rule"}
_FRONT_MATTER = re.compile(
    r"\s*---\n(?:[\w-]+:.*\n)(?:(?:[\w-]+:|[ \t#-]).*\n|\n)*?(?:---|\.\.\.)\n"
)
_HIDDEN = re.compile(
    r"<!--(?:(?!<!--).)*?-->|^ {0,3}<(style|script)\b(?:(?!<(?:style|script)\b).)*?</\1>",
    re.DOTALL | re.IGNORECASE | re.MULTILINE,
)
# To be escaped: the parser would drop `1984.` as a list's number, and a footnote or `[ANNA]: Hi.`
# as a link's address.
_MISREAD = re.compile(
    r"(?m)^( {0,3}(?:\d{4}(?=\. )"
    r"|(?=\[\^[^\[\]\n]+\]:|\[[^\[\]\n]+\]:(?!\s*(?:<|\S*[/#]|\S+\.\w)))))"
)
_FOOTNOTE = re.compile(r"\[\^[^\[\]\s]+\]")


def read(text: str, cast: Collection[str], prose: bool) -> Screenplay:
    screenplay = Screenplay()
    if front := _FRONT_MATTER.match(text):
        for key, value in re.findall(r"(?m)^(title|author): *(.*)", front[0]):
            setattr(screenplay, key, value.strip("\"' "))
        screenplay.skip(1, "front matter", front[0])
        text = "\n" * front[0].count("\n") + text[front.end() :]
    number, done = 1, 0
    for hidden in _HIDDEN.finditer(text):
        number, done = number + text.count("\n", done, hidden.start()), hidden.start()
        screenplay.skip(number, "code" if hidden[1] else "a comment", hidden[0])
    text = _HIDDEN.sub(lambda hidden: "\n" * hidden[0].count("\n"), text)
    # Manuscripts indent their paragraphs, and a line may open with one of the model's tags.
    parser = MarkdownIt().enable(["table", "strikethrough"]).disable(["code", "html_block"])
    tokens = parser.parse(_MISREAD.sub(r"\1\\", text))
    lines = list(_lines(tokens, text.split("\n"), closed_tags(text), screenplay))
    return read_lines(lines, cast, prose, screenplay)


def _lines(
    tokens: list[Token], source: list[str], closed: set[str], screenplay: Screenplay
) -> Iterator[TextLine]:
    # A heading that occurs once above the others is the title, and the chapters lie below it.
    levels = Counter(token.tag for token in tokens if token.type == "heading_open")
    deepest = min((tag for tag, count in levels.items() if count > 1), default="h2")
    for opening, token in pairwise([*tokens, Token("end", "", 0)]):
        number = opening.map[0] + 1 if opening.map else 0
        if reason := _SKIPPED.get(opening.type):
            screenplay.skip(number, reason, opening.content or source[number - 1])
        elif opening.type == "heading_open":
            words = one_line(_words(token, number, closed, screenplay))
            if opening.tag == "h1" and levels["h1"] == 1:
                screenplay.title = screenplay.title or words
            chapter = words if opening.tag <= deepest else None
            yield TextLine(number, words, heading=True, chapter=chapter)
        elif opening.type == "paragraph_open" and token.content.startswith("\\[^"):
            screenplay.skip(number, "a footnote", token.content[1:])
        elif opening.type == "paragraph_open":
            for index, words in enumerate(_words(token, number, closed, screenplay).split("\n")):
                yield TextLine(number + index, one_line(words), opens=not index)


def _words(inline: Token, number: int, closed: set[str], screenplay: Screenplay) -> str:
    words = []
    for token in inline.children or ():
        if token.type in ("text", "code_inline"):
            words.append(_FOOTNOTE.sub("", token.content))
        elif token.type in ("softbreak", "hardbreak"):
            words.append("\n")
        elif token.type == "image":
            screenplay.skip(number, "a picture", token.content)
        elif token.type == "html_inline":
            words.append(left_of_tag(token.content, closed))
    return "".join(words)
