"""Takes the marks out of Markdown, whole or as it arrives, and keeps its words and our cues.

A parser wants a whole document, and a listener cannot wait for one. So `markdown-it` is given the
least that it can read alone: the head of each line, and then the text up to each word's first
letter, with links, code and tags kept whole. Those stretches do not depend on the fragments.
"""

import re
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Any

import regex

from sglang_drama3.prompt.text import SPEAKER_TAG
from sglang_drama3.script.tape import HINT, MAX_SPAN, TAG

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.rules_inline import StateInline
    from markdown_it.token import Token

_BREAK = "\n\n"
_BREAKS = re.compile(r"(?<!\s)[^\S\n]*+\n[^\S\n]*+\n\s*+")
_FEED_CHARS = 1024
_LABEL = r"\[(?:[^\[\]\n]++|\n(?!\s*\n)|\[[^\[\]\n]*+\])*+\]"
_WHOLE = (
    rf"{_LABEL}\((?:[^()\n]++|\([^()\n]*+\))*+\)|\[\^[\w-]++\](?::|(?=[^:]))"
    r"|(?<!`)(?P<ticks>`++)(?:[^`\n]++|(?!(?P=ticks)[^`])`++)++(?P=ticks)(?=[^`])"
    rf"|<[^\s<>]++>|{TAG}|<!--[^>]*+>|&#?\w++;|\\[^\w\n]|\\_"
)
_INLINE = regex.compile(_WHOLE)
_INLINE_OR_REFERENCE = regex.compile(rf"{_WHOLE}|{_LABEL}(?:\[[^\[\]\n]*+\]|(?=[^(\[]))")
_STRAY_BRACKET = regex.compile(rf"!?(?!{_LABEL})\[")
_NEXT = regex.compile(r"[\[`<&\\\n]|(?<![\p{L}\p{M}])\p{L}")
_HEAD = regex.compile(r"[^\p{L}\n\[<]*+(?:\[[ xX]\] |[\p{L}\n<]|\[(?=[^ xX]|.[^\]]|.\][^ ]))")
_DEFINITION = regex.compile(r"\[[^\[\]\n^]++\]: *+<?(?:\w++://|[/#]|www\.)[^\n]*+\n")
_LINE = regex.compile(r"[^\n]*+\n")
_RULE = re.compile(r"[\s|:=*_-]*")  # also a heading's underline, and the row below a table's head
_TOKEN = re.compile(r"<\|[^|>\s]+\|>")
_MARKED = re.compile(r"[\]`>\\*_~|]|&#?\w+;")
_DROPPED = re.compile(r"\[\^[\w-]+\]:?|(?<=\s)#+(?=\s*\Z)|\\(?=\n)")
_CELL = "\x00"  # the parser lets none through from the text
_NO_CELL = re.compile(rf"(?<! ){_CELL}|{_CELL}(?!\s)")  # as in P(A|B), unless a bar opens the line
_LAST_CELL = re.compile(rf"(?<![ {_CELL}])[ {_CELL}]++(?=\n|\Z)")
_CELLS = re.compile(rf"(?<! ) *+{_CELL}[ {_CELL}]*+")
_HARD_BREAKS = "  \n", "\\\n"
_BOLD = "**", "__"
_UNSURE_MARKS = " *_~|#\\"  # what these are depends on the character after them
_HTML = re.compile(
    r"<!--|</?(?:a|b|blockquote|br|code|del|details|div|em|h[1-6r]|i|img|kbd|li|mark|ol|p|pre|s"
    r"|small|span|strong|su[bp]|summary|t[dhr]|table|tbody|thead|u|ul)[\s/>]",
    re.I,
)
_HTML_BREAK = re.compile(r"</?(?:br|div|h[1-6r]|li|p|summary|t[dhr])\b", re.I)


def plain_text(markdown: str) -> str:
    """A whole text also has its reference links read, whose targets may come last."""
    definitions = [found[0] for line in markdown.split("\n") if (found := _defines(line))]
    references: dict[str, Any] = {}
    for definition in definitions:
        _parser().parse(definition, references)
    reader = MarkdownReader(references)
    return _BREAKS.sub(_BREAK, reader.feed(markdown) + reader.flush()).strip()


def _defines(line: str) -> "regex.Match[str] | None":
    return _DEFINITION.match(line.lstrip() + "\n")


class MarkdownReader:
    def __init__(self, references: dict[str, Any] | None = None) -> None:
        self._references = references or {}
        self._whole = _INLINE_OR_REFERENCE if references else _INLINE
        self._reset()

    def feed(self, fragment: str) -> str:
        plain = []
        for start in range(0, len(fragment), _FEED_CHARS):
            self._source += fragment[start : start + _FEED_CHARS]
            plain.append(self._read(final=False))
        return "".join(plain)

    def pause(self) -> str:
        """What is held only because the next word has not begun."""
        undecided = self._source[self._scanned :]
        if self._at_head or (undecided and not undecided.endswith("]")):
            return ""
        if HINT.fullmatch(undecided):  # any other brackets may yet be a link's
            return self._inline(len(self._source))
        length = len(self._source[: self._scanned].rstrip(_UNSURE_MARKS))
        return self._inline(length + self._source.endswith(". ", 0, length + 1))

    def flush(self) -> str:
        self._source += "\n"
        plain = self._read(final=True)
        self._reset()
        return plain

    def _reset(self) -> None:
        self._source, self._scanned = "", 0
        self._before = ""  # the character before `_source`, within a line
        self._at_head = True
        self._opening = ""  # the line's first characters, after the marks of its block
        self._ends_block = False  # the line is a heading or a table's row
        self._fence = ""

    def _read(self, final: bool) -> str:
        plain = []
        while self._source:
            step = self._code if self._fence else self._head if self._at_head else self._words
            if (text := step(final)) is None:
                break
            plain.append(text)
        return "".join(plain)

    def _match(self, pattern: "regex.Pattern[str]", at: int, final: bool) -> Any:
        """The match may be partial, if more text could complete it."""
        growing = not final and len(self._source) < at + MAX_SPAN
        return pattern.match(self._source, at, at + MAX_SPAN, partial=growing)

    def _take(self, length: int) -> str:
        taken, self._source, self._scanned = self._source[:length], self._source[length:], 0
        return taken

    def _code(self, final: bool) -> str | None:
        """A line between fences is read as it stands."""
        found = self._match(_LINE, 0, final)
        if found and found.partial:
            return None
        line = self._take(found.end() if found else MAX_SPAN)
        mark = line.lstrip("> \t").rstrip()
        if mark.startswith(self._fence) and not mark.strip(self._fence[0]):
            self._fence = ""
            return _BREAK
        return line + "\n" * bool(found)

    def _head(self, final: bool) -> str | None:
        """Drops the marks that open a line."""
        found = self._match(_HEAD, 0, final)
        if found is None:
            self._at_head = False
            return ""
        if found.partial:
            return None
        head = found[0]
        if head.endswith("\n") and _RULE.fullmatch(head.replace(">", "")):
            self._take(len(head))
            return _BREAK
        if head.lstrip() == "[" and (defined := self._match(_DEFINITION, len(head) - 1, final)):
            return None if defined.partial else self._take(defined.end())[:0]
        tokens = [] if head.lstrip()[0].isalpha() else _parser().parse(head.lstrip())
        kinds = {token.type: token for token in tokens}
        if "fence" in kinds:
            line = self._match(_LINE, 0, final)
            if line and line.partial:
                return None
            if line and "`" not in line[0].partition(kinds["fence"].markup)[2]:
                self._fence = kinds["fence"].markup
                self._take(line.end())
                return _BREAK
        content = head.strip()
        if tokens and "fence" not in kinds:
            content = kinds["inline"].content if "inline" in kinds else ""
        self._opening = content = "" if content in ("[ ]", "[x]", "[X]") else content
        self._ends_block = "heading_open" in kinds or content.startswith("|")
        # A list's numbers are words: the text may refer to them.
        items = (token.info for token in tokens if token.type == "list_item_open")
        numbers = "".join(f"{number}. " for number in items if number)
        self._take(len(head))
        self._source = content.lstrip("| ") + "\n" * head.endswith("\n") + self._source
        self._at_head, self._before = False, ""
        return _BREAK * (self._ends_block or "list_item_open" in kinds) + numbers

    def _words(self, final: bool) -> str | None:
        source = self._source
        while found := _NEXT.search(source, self._scanned, MAX_SPAN):
            self._scanned = found.end()
            if found[0] == "\n":
                return self._inline(found.end(), ends_line=True)
            if found[0].isalpha() and (found.start() or not self._before.isalpha()):
                return self._inline(found.end())
            if whole := self._match(self._whole, found.start(), final):
                self._scanned = found.start() if whole.partial else whole.end()
                if whole.partial:
                    return None
                if SPEAKER_TAG.fullmatch(whole[0]):  # a turn may open with a heading or an item
                    self._at_head = True
                    return self._inline(whole.end()) + " "
                if whole[0][0] in "[`":  # its words may be a sentence's first
                    return self._inline(whole.end())
        self._scanned = max(self._scanned, min(len(source), MAX_SPAN))
        return self._inline(self._scanned) if self._scanned >= MAX_SPAN else None

    def _inline(self, length: int, ends_line: bool = False) -> str:
        text = self._take(length)
        # Whether `*` and `_` are marks depends on the character before them.
        before = self._before if self._before.isalnum() else "." * bool(self._before.strip())
        self._before = text[-1:] or self._before
        if ends_line:
            bold_line = self._opening.startswith(_BOLD) and text.rstrip(": \n").endswith(_BOLD)
            self._ends_block |= bold_line or text.endswith(_HARD_BREAKS)
        if ends_line or "[^" in text:
            text = _DROPPED.sub("", text)
        if _MARKED.search(text):
            tokens = _parser().parseInline(before + text.removesuffix("\n"), self._references)
            text = _words_of(tokens)[len(before) :] + "\n" * ends_line
            if not self._opening.startswith("|"):
                text = _NO_CELL.sub("|", text)
            self._ends_block |= _CELL in text
            text = _CELLS.sub(", ", _LAST_CELL.sub("", text) if ends_line else text)
        if ends_line:
            self._at_head = True
            return text + "\n" * self._ends_block
        return text


def _words_of(tokens: "Iterable[Token]") -> str:
    words = []
    for token in tokens:
        if token.children is not None:
            words.append(_words_of(token.children))
        elif token.type == "html_inline" and _HTML.match(token.content):
            words.append(_BREAK if _HTML_BREAK.match(token.content) else "")
        else:
            words.append(" " if token.type.endswith("break") else token.content)
    return "".join(words)


def _our_marks(state: "StateInline", silent: bool) -> bool:
    """An inline rule for our tokens, a table's bars, emphasis, and brackets that open no link.

    Emphasis is dropped without looking for its other end, which may be sentences away.
    """
    source, at = state.src, state.pos
    if token := _TOKEN.match(source, at, state.posMax):
        length, kept = len(token[0]), token[0]
    elif stray := _STRAY_BRACKET.match(source, at, state.posMax):
        length, kept = len(stray[0]), stray[0]  # the parser would search on from each, 20 deep
    elif source[at] == "|":
        length, kept = 1, _CELL
    elif source[at] in "*_~":
        run = state.scanDelims(at, source[at] != "_")
        length, sides = run.length, source[at - 1 : at] + source[at + 1 : at + 2]
        product = length == 1 and len(sides) == 2 and sides.isascii() and sides.isalnum()
        about = source[at : at + length] == "~"
        is_mark = (run.can_open or run.can_close) and not product and not about
        kept = "" if is_mark else source[at : at + length]
    else:
        return False
    if not silent:
        state.pending += kept
    state.pos += length
    return True


@cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt

    parser = MarkdownIt("commonmark").disable(["code", "html_block", "emphasis"])
    parser.inline.add_terminator_char("|")
    parser.inline.ruler.before("link", "our_marks", _our_marks)
    parser.validateLink = lambda url: True  # type: ignore[method-assign]
    return parser
