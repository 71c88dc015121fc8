"""EPUB books, in the order of their spine. A "line" is a paragraph, counted through the book."""

import io
import posixpath
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from html.parser import HTMLParser
from typing import Any
from urllib.parse import unquote
from xml.etree import ElementTree

from fast_ebook import epub

from sglang_drama3.speak.console import encoding_note
from sglang_drama3.speak.screenplay import TextLine, read_lines
from sglang_drama3.speak.work import NARRATOR, Screenplay, SpeakError, one_line
from sglang_drama3.voices.textfile import TextFileError, decode_text

_MAX_UNPACKED_BYTES = 1 << 30
_MAX_TEXT_BYTES = 64 << 20
_HEADINGS = {f"h{level}" for level in range(1, 7)}
_BLOCKS = {
    *_HEADINGS,
    *("p", "div", "li", "dt", "dd", "tr", "blockquote", "section", "pre", "hr"),
    *("address", "article", "aside", "caption", "figcaption", "footer", "header"),
}
_VOID = {"br", "hr", "img", "meta", "link", "col", "wbr", "input", "area", "source"}
# By tag, `epub:type` or ARIA role. Those with no reason are not worth a mention.
_UNSPOKEN = {
    **dict.fromkeys(("head", "script", "style", "svg", "rt", "rp", "pagebreak", "noteref"), ""),
    **dict.fromkeys(("nav", "toc", "landmarks", "page-list"), "a table of contents"),
    **dict.fromkeys(("footnote", "footnotes", "endnote", "endnotes", "rearnote"), "a footnote"),
}
# EPUB 2 has no `epub:type`. Its notes and contents are known by their class or their links.
_CLASSES = {"pagenum": "pagebreak", "footnote": "footnote", "toc": "toc"}
_NOTE_MARK = re.compile(r"\[?(?:[\d⁰¹²³⁴-⁹]{1,4}|[*†‡]{1,3})\]?")
_FEWEST_CONTENTS = 3
_RAISED = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")  # or ten cubed is read as 103


def read(data: bytes, encoding: str | None, cast: Collection[str]) -> Screenplay:
    try:
        with zipfile.ZipFile(io.BytesIO(data), metadata_encoding="utf-8") as archive:
            if sum(entry.file_size for entry in archive.infolist()) > _MAX_UNPACKED_BYTES:
                raise SpeakError("unpacks to more than 1 GiB")
            book = epub.read_epub(data)
            pages = _pages(book, archive)
    except (
        zipfile.BadZipFile,
        zlib.error,
        SyntaxError,
        ValueError,
        OSError,
        RuntimeError,
    ) as error:
        raise SpeakError(f"is not a readable EPUB: {error}") from error
    screenplay = Screenplay()
    titles, authors = (book.get_metadata("DC", key) for key in ("title", "creator"))
    screenplay.title = one_line(titles[0][0]) if titles else ""
    screenplay.author = ", ".join(one_line(author) for author, _ in authors)
    contents: dict[str, list[tuple[str, str, str]]] = {}
    for entry in _contents(book.toc):
        contents.setdefault(posixpath.basename(entry[0]), []).append(entry)
    parser = _Parser(screenplay, by_heading=not contents)
    for name, content in pages:
        if content is None:
            screenplay.skip(len(parser.lines) + 1, "outside the reading order", name)
            continue
        declared = re.match(rb"<\?xml[^>]*encoding=[\"']([\w-]+)", content)
        try:
            text = decode_text(content, encoding or (declared[1].decode() if declared else None))
        except TextFileError as error:
            raise SpeakError(f"{name} {error}. A book with DRM cannot be read") from error
        if text.assumed:
            screenplay.notes.append(encoding_note(name, text))
        entries = reversed(contents.get(posixpath.basename(name), []))
        parser.read(text, {at: title for path, at, title in entries if _same_file(path, name)})
    # A book's own colons are not names, unless the caller expects some.
    return read_lines(parser.lines, cast, set(cast) <= {NARRATOR}, screenplay)


def _pages(book: epub.EpubBook, archive: zipfile.ZipFile) -> list[tuple[str, bytes | None]]:
    """The name of each file of the spine, and its content if it is to be read.

    The library gives an empty page for a file that is missing, or whose address has an escape
    such as `%20`, so the content comes from the archive.
    """
    container = ElementTree.fromstring(archive.read("META-INF/container.xml").lstrip())
    package = next(entry.get("full-path", "") for entry in container.iterfind(".//{*}rootfile"))
    folder, files = posixpath.dirname(package), set(archive.namelist())
    pages: list[tuple[str, bytes | None]] = []
    size = 0
    for identifier, linear in book.get_spine():
        item = book.get_item_with_id(identifier)
        if item is None:
            raise SpeakError(f"is damaged: its spine lists {identifier!r}, which is missing")
        name = unquote(item.get_name())
        if not linear or "html" not in item.get_media_type():
            pages.append((name, None))
            continue
        path = posixpath.normpath(posixpath.join(folder, item.get_name()))
        path = path if path in files else unquote(path)
        if path not in files:
            raise SpeakError(f"is damaged: its spine lists {name!r}, which is missing")
        if (size := size + archive.getinfo(path).file_size) > _MAX_TEXT_BYTES:
            raise SpeakError("has more than 64 MiB of text")
        pages.append((name, archive.read(path)))
    return pages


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
        self._heading, self._raised = "", False
        self._open: list[str] = []  # the tags from the unspoken one inwards
        self._unspoken: list[str] = []
        self._link: int | None = None  # where in `_words` a link within the book starts
        self._linked, self._link_lines = "", 0  # the last link's words; lines with nothing else
        first = len(self.lines)
        self.feed(text)
        self.close()
        self._end_paragraph()
        if self._link_lines >= max(_FEWEST_CONTENTS, 0.75 * (len(self.lines) - first)):
            page = " ".join(line.text for line in self.lines[first:])
            self._screenplay.skip(first + 1, _UNSPOKEN["toc"], page)
            del self.lines[first:]

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        values = {name: value or "" for name, value in attrs}
        if (anchor := values.get("id") or values.get("name")) and anchor in self._starts:
            self._end_paragraph()
            self._chapter = self._starts[anchor]
        kinds = f"{tag} {values.get('epub:type', '')} {values.get('role', '')}".replace("doc-", "")
        classes = (_CLASSES.get(name, "") for name in values.get("class", "").split())
        reasons = [_UNSPOKEN[kind] for kind in (*kinds.split(), *classes) if kind in _UNSPOKEN]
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
        elif tag == "a" and ":" not in values.get("href", ":"):
            self._link = len(self._words)
        elif tag == "sup":
            self._raised = True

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
        elif tag == "sup":
            self._raised = False
        elif tag == "a" and (start := self._link) is not None:
            self._link, self._linked = None, one_line("".join(self._words[start:]))
            attached = start and not self._words[start - 1][-1].isspace()
            if attached and _NOTE_MARK.fullmatch(self._linked):
                del self._words[start:]

    def handle_data(self, data: str) -> None:
        if data:
            data = data.translate(_RAISED) if self._raised else data
            (self._unspoken if self._open else self._words).append(data)

    def _end_paragraph(self) -> None:
        words, self._words, self._link = one_line("".join(self._words)), [], None
        if words:
            self._link_lines += words == self._linked
            chapter = words if self._by_heading and self._heading in ("h1", "h2") else self._chapter
            self.lines.append(
                TextLine(len(self.lines) + 1, words, True, bool(self._heading), chapter)
            )
            self._chapter = None
