"""Reads multipart forms. Starlette's reader turns text that is not UTF-8 into Latin-1 unasked."""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass, field

from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request

from sglang_drama3.api.http.failures import short
from sglang_drama3.errors import RequestError
from sglang_drama3.voices.textfile import TextFileError, codec_name, decode_text

ENCODING_FIELD = "encoding"
_TEXT_BYTES = 64 << 10
_FRAMING_BYTES = 64 << 10  # all that is no part's content; the parser takes it a byte at a time
_STEP_BYTES = 64 << 10


@dataclass(frozen=True, slots=True)
class Upload:
    data: bytes
    media_type: str


@dataclass(frozen=True, slots=True)
class Form:
    files: dict[str, Upload] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    assumed: dict[str, str] = field(default_factory=dict)  # the encodings that were guessed

    def assumed_header(self) -> dict[str, str]:
        guesses = ", ".join(f"{name}={encoding}" for name, encoding in self.assumed.items())
        return {"x-assumed-encoding": guesses} if guesses else {}


def is_form(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("multipart/form-data")


async def read_form(request: Request, files: Collection[str], texts: Collection[str]) -> Form:
    """Takes these fields, each at most once. A text may come as a file: `-F ref_text=@anna.txt`.

    The field `encoding`, or else a `charset`, names the encoding of the texts that are not UTF-8.
    """
    if not is_form(request):
        raise RequestError("body", "must be multipart/form-data")
    _, options = parse_options_header(request.headers["content-type"])
    reader = _Reader(files, (*texts, ENCODING_FIELD))
    try:
        parser = MultipartParser(options[b"boundary"], reader.callbacks())  # type: ignore[arg-type]
        async for data in request.stream():
            for start in range(0, len(data), _STEP_BYTES):
                reader.feed(parser, data[start : start + _STEP_BYTES])
                await asyncio.sleep(0)
    except RequestError:
        raise
    except (ValueError, LookupError):
        raise RequestError("body", "is not valid multipart/form-data") from None
    return await asyncio.to_thread(_form, reader.parts, files, options.get(b"charset", b""))


@dataclass(slots=True)
class _Part:
    headers: list[list[bytes]] = field(default_factory=list)  # each a name and a value
    pieces: list[bytes] = field(default_factory=list)
    name: str = ""
    size: int = 0

    def header(self, name: bytes) -> bytes:
        return next((value for key, value in self.headers if key.lower() == name), b"")


class _Reader:
    """Collects what the parser finds, and refuses a part as soon as it is known to be wrong."""

    def __init__(self, files: Collection[str], texts: Collection[str]) -> None:
        self.parts: dict[str, _Part] = {}
        self._files, self._texts = files, texts
        self._part, self._framing = _Part(), 0

    def callbacks(self) -> dict[str, object]:
        return {
            "on_header_begin": lambda: self._part.headers.append([b"", b""]),
            "on_header_field": lambda data, start, end: self._add_to_header(0, data[start:end]),
            "on_header_value": lambda data, start, end: self._add_to_header(1, data[start:end]),
            "on_headers_finished": self._open,
            "on_part_data": lambda data, start, end: self._add(data[start:end]),
            "on_part_end": self._close,
        }

    def feed(self, parser: MultipartParser, data: bytes) -> None:
        self._framing += len(data)
        parser.write(data)
        if self._framing > _FRAMING_BYTES:
            raise RequestError("body", f"has over {_FRAMING_BYTES} bytes outside its fields")

    def _add_to_header(self, place: int, data: bytes) -> None:
        self._part.headers[-1][place] += data

    def _open(self) -> None:
        _, options = parse_options_header(self._part.header(b"content-disposition"))
        self._part.name = name = options[b"name"].decode(errors="replace")
        if name not in self._files and name not in self._texts:
            raise RequestError(short(name), "is not a field that this route takes")
        if name in self.parts:
            raise RequestError(name, "must be sent once")
        if name in self._files and b"filename" not in options:
            raise RequestError(name, f"must be sent as a file, as in curl -F {name}=@clip.wav")

    def _add(self, data: bytes) -> None:
        part = self._part
        part.pieces.append(data)
        part.size += len(data)
        self._framing -= len(data)
        if part.size > _TEXT_BYTES and part.name in self._texts:
            raise RequestError(part.name, f"must be at most {_TEXT_BYTES} bytes")

    def _close(self) -> None:
        self.parts[self._part.name], self._part = self._part, _Part()


def _form(parts: dict[str, _Part], files: Collection[str], form_charset: bytes) -> Form:
    form = Form()
    named = _encoding(b"".join(parts.pop(ENCODING_FIELD, _Part()).pieces), ENCODING_FIELD)
    for name, part in parts.items():
        data, content_type = b"".join(part.pieces), part.header(b"content-type")
        if name in files:
            media_type = content_type[:100].decode("latin-1") or "application/octet-stream"
            form.files[name] = Upload(data, media_type)
            continue
        charset = parse_options_header(content_type)[1].get(b"charset", form_charset)
        try:
            text = decode_text(data, legacy=named or _stated(charset, name))
        except TextFileError as error:
            raise RequestError(name, str(error)) from None
        form.texts[name] = text.strip()
        if text.assumed:
            form.assumed[name] = text.assumed
    return form


def _encoding(name: bytes, field: str) -> str | None:
    try:
        return codec_name(name.strip().decode("latin-1")) if name.strip() else None
    except TextFileError as error:
        raise RequestError(field, str(error)) from None


def _stated(charset: bytes, field: str) -> str | None:
    """Clients label all text with one of these by default, whatever it holds."""
    encoding = _encoding(charset, field)
    return None if encoding in ("utf-8", "ascii", "iso8859-1") else encoding
