"""EPUB books, in the order of their spine. A "line" is a paragraph, counted through the book."""

import io
import posixpath
import re
import zipfile
from collections.abc import Collection, Iterator
from html.parser import HTMLParser
from typing import Any
from urllib.parse import unquote

from fast_ebook import epub

from sglang_drama3.speak.screenplay import TextLine, read_lines
from sglang_drama3.speak.work import NARRATOR, Screenplay, SpeakError, one_line
from sglang_drama3.voices.textfile import TextFileError, decode_text

_MAX_UNPACKED_BYTES = 1 << 30
_MAX_TEXT_BYTES = 64 << 20
_HEADINGS = {f"h{level}" for level in range(1, 7)}
_BLOCKS = _HEADINGS | {"p", "div", "li", "dt", "dd", "tr", "blockquote", "section", "pre", "hr"}
_VOID = {"br", "hr", "img", "meta", "link", "col", "wbr", "input", "area", "source"}
# By tag, `epub:type` or ARIA role. Those with no reason are not worth a mention.
_UNSPOKEN = {
    **dict.fromkeys(("head", "script", "style", "svg", "rt", "rp", "pagebreak", "noteref"), ""),
    **dict.fromkeys(("nav", "toc", "landmarks", "page-list"), "a table of contents"),
    **dict.fromkeys(("footnote", "footnotes", "endnote", "endnotes", "rearnote"), "a footnote"),
}


def read(data: bytes, encoding: str | None, cast: Collection[str]) -> Screenplay:
    book, screenplay = _open(data), Screenplay()
    titles, authors = (book.get_metadata("DC", key) for key in ("title", "creator"))
    screenplay.title = one_line(titles[0][0]) if titles else ""
    screenplay.author = ", ".join(one_line(author) for author, _ in authors)
    contents = list(_contents(book.toc))
    parser = _Parser(screenplay, by_heading=not contents)
    size = 0
    for identifier, linear in book.get_spine():
        item = book.get_item_with_id(identifier)
        if item is None:
            raise SpeakError(f"is damaged: its spine lists {identifier!r}, which is missing")
        name = unquote(item.get_name())
        if not linear or "html" not in item.get_media_type():
            screenplay.skip(len(parser.lines) + 1, "outside the reading order", name)
            continue
        content = item.get_content()
        if (size := size + len(content)) > _MAX_TEXT_BYTES:
            raise SpeakError("has more than 64 MiB of text")
        declared = re.match(rb"<\?xml[^>]*encoding=[\"']([\w-]+)", content)
        try:
            text = decode_text(content, encoding or (declared[1].decode() if declared else None))
        except TextFileError as error:
            raise SpeakError(f"{name} {error}. A book with DRM cannot be read") from error
        if text.assumed:
            screenplay.notes.append(f"{name} was read as {text.assumed}; if not, set --encoding")
        starts = {at: title for path, at, title in contents[::-1] if _same_file(path, name)}
        parser.read(text, starts)
    # A book's own colons are not names, unless the caller expects some.
    return read_lines(parser.lines, cast, set(cast) <= {NARRATOR}, screenplay)


def _open(data: bytes) -> epub.EpubBook:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > _MAX_UNPACKED_BYTES:
                raise SpeakError("unpacks to more than 1 GiB")
        return epub.read_epub(data)
    except (zipfile.BadZipFile, ValueError, OSError, RuntimeError) as error:
        raise SpeakError(f"is not a readable EPUB: {error}") from error


def _contents(entries: list[Any]) -> Iterator[tuple[str, str, str]]:
    """The file, anchor and title of each entry, at any depth."""
    for entry in entries:
        path, _, anchor = entry.href.partition("#")
        yield posixpath.normpath(unquote(path)).lstrip("./"), unquote(anchor), entry.title
        yield from _contents(entry.children)


def _same_file(link: str, name: str) -> bool:
    """A link is relative to the table of contents, and a name to the package."""
    return bool(link) and (f"/{name}".endswith(f"/{link}") or link.endswith(f"/{name}"))


class _Parser(HTMLParser):
    def __init__(self, screenplay: Screenplay, by_heading: bool) -> None:
        super().__init__()
        self.lines: list[TextLine] = []
        self._screenplay, self._by_heading = screenplay, by_heading
        self._words: list[str] = []
        self._chapter: str | None = None

    def read(self, text: str, starts: dict[str, str]) -> None:
        self.reset()
        self._starts, self._chapter = starts, starts.get("", self._chapter)
        self._heading = ""
        self._open: list[str] = []  # the tags from the unspoken one inwards
        self._unspoken: list[str] = []
        self.feed(text)
        self.close()
        self._end_paragraph()

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        values = {name: value or "" for name, value in attrs}
        if (anchor := values.get("id") or values.get("name")) and anchor in self._starts:
            self._end_paragraph()
            self._chapter = self._starts[anchor]
        kinds = f"{tag} {values.get('epub:type', '')} {values.get('role', '')}".replace("doc-", "")
        reasons = [_UNSPOKEN[kind] for kind in kinds.split() if kind in _UNSPOKEN]
        if self._open or reasons or "hidden" in values:
            if not self._open:
                self._reason = reasons[0] if reasons else "hidden"
            if tag not in _VOID:
                self._open.append(tag)
        elif tag in _BLOCKS:
            self._end_paragraph()
            self._heading = tag if tag in _HEADINGS else ""
        elif tag in ("br", "td", "th"):
            self._words.append(" ")

    def handle_endtag(self, tag: str) -> None:
        if tag in self._open:
            while self._open.pop() != tag:
                pass
            if not self._open:
                if self._reason and (text := one_line(" ".join(self._unspoken))):
                    self._screenplay.skip(len(self.lines) + 1, self._reason, text)
                self._unspoken = []
        elif tag in _BLOCKS and not self._open:
            self._end_paragraph()
            self._heading = ""

    def handle_data(self, data: str) -> None:
        (self._unspoken if self._open else self._words).append(data)

    def _end_paragraph(self) -> None:
        words, self._words = one_line("".join(self._words)), []
        if words:
            chapter = words if self._by_heading and self._heading in ("h1", "h2") else self._chapter
            self.lines.append(
                TextLine(len(self.lines) + 1, words, True, bool(self._heading), chapter)
            )
            self._chapter = None
