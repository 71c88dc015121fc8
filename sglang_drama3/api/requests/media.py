"""Turns a reference's `audio` string into bytes: inline, or from where the operator allows."""

import asyncio
import binascii
import fnmatch
import ipaddress
import os
import re
import socket
import stat
import tempfile
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

import pybase64

from sglang_drama3.api.settings import ApiSettings
from sglang_drama3.errors import RequestError

_MAX_PATH_CHARS = 4096
_MIN_BASE64_CHARS = 128  # no audio file is shorter
_INLINE_CHARS = 1 << 20  # decoded faster than a thread could be woken
_BASE64 = re.compile(r"[A-Za-z0-9+/_=\s-]*")
# A browser's recorder leaves a comma in the type: `video/webm;codecs=vp8,opus`.
_DATA_URI_HEADER = re.compile(r"data:.{0,240}?base64[^,]{0,64},", re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_REDIRECTS = 3
_FETCH_SECONDS = 15

# One message a kind, so that a caller learns nothing about the server's files or network.
_NO_FILE = (
    "is not base64 audio, nor a file that this server may read. Send a data URI or base64; "
    "paths need the server's api.allowed_media_paths"
)
_NO_URL = (
    "is not a URL that this server may fetch, or the fetch failed. Send a data URI or base64; "
    "URLs need the server's api.allowed_media_domains"
)


class MediaReader:
    def __init__(self, settings: ApiSettings) -> None:
        # A blank entry, such as an empty variable, must not open the working directory.
        entries = filter(str.strip, map(_expand, settings.allowed_media_paths))
        self._folders = [Path(entry).expanduser().resolve().parts for entry in entries]
        self._hosts = [host.lower().rstrip(".") for host in settings.allowed_media_domains]
        self._max_bytes = settings.max_body_bytes

    async def read(self, source: str | bytes, field: str) -> bytes:
        if isinstance(source, bytes):  # as MessagePack and forms carry a file
            return source
        source = source.strip()
        start = source[:8].lower()
        if start.startswith(("http://", "https://")):
            return await self._fetch(source, field)
        if start.startswith("data:"):
            if not (header := _DATA_URI_HEADER.match(source)):
                raise RequestError(field, "a data URI must look like data:audio/wav;base64,...")
            source = source[header.end() :]
        elif len(source) <= _MAX_PATH_CHARS and (
            len(source) < _MIN_BASE64_CHARS or not _BASE64.fullmatch(source)
        ):
            if not self._folders:
                raise RequestError(field, _NO_FILE)
            return await asyncio.to_thread(self._read_file, source, field)
        if len(source) <= _INLINE_CHARS:
            return _from_base64(source, field)
        return await asyncio.to_thread(_from_base64, source, field)

    def _read_file(self, source: str, field: str) -> bytes:
        try:
            if source.lower().startswith("file://"):
                source = unquote(source[len("file://") :].removeprefix("localhost"))
            path = Path(source).resolve()
            if not any(_is_inside(path, folder) for folder in self._folders):
                raise PermissionError
            # Non-blocking, so that a named pipe cannot hold the thread.
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
            try:
                status = os.fstat(descriptor)
                if not stat.S_ISREG(status.st_mode) or status.st_size > self._max_bytes:
                    raise PermissionError
                return os.read(descriptor, status.st_size)
            finally:
                os.close(descriptor)
        except (OSError, ValueError, RuntimeError):
            raise RequestError(field, _NO_FILE) from None

    async def _fetch(self, url: str, field: str) -> bytes:
        if not self._hosts or len(url) > _MAX_PATH_CHARS:
            raise RequestError(field, _NO_URL)
        import aiohttp

        try:
            async with asyncio.timeout(_FETCH_SECONDS):
                for _ in range(1 + _REDIRECTS):
                    result = await self._get(url)
                    if isinstance(result, bytes):
                        return result
                    url = urljoin(url, result)
        except (aiohttp.ClientError, OSError, ValueError):
            pass
        raise RequestError(field, _NO_URL)

    async def _get(self, url: str) -> bytes | str:
        """The body, or where a redirect points."""
        import aiohttp
        from yarl import URL

        target = URL(url)
        host = (target.raw_host or "").lower().rstrip(".")
        allowed = any(fnmatch.fnmatchcase(host, pattern) for pattern in self._hosts)
        if not allowed or urlsplit(url).scheme not in ("http", "https"):
            raise PermissionError
        # A host listed by its full name may be private. The check sits where the socket is made,
        # so a name cannot resolve to one address for the check and another for the connection.
        connector = aiohttp.TCPConnector(
            socket_factory=None if host in self._hosts else _public_socket
        )
        async with (
            aiohttp.ClientSession(connector=connector) as session,
            session.get(target, allow_redirects=False) as reply,
        ):
            if reply.status in (301, 302, 303, 307, 308) and "Location" in reply.headers:
                return reply.headers["Location"]
            if reply.status != 200 or (reply.content_length or 0) > self._max_bytes:
                raise PermissionError
            body = bytearray()
            async for part in reply.content.iter_chunked(1 << 16):
                body += part
                if len(body) > self._max_bytes:
                    raise PermissionError
            return bytes(body)


def is_public(address: str) -> bool:
    try:
        parsed = ipaddress.ip_address(address)
    except ValueError:
        return False
    parsed = getattr(parsed, "ipv4_mapped", None) or parsed
    return parsed.is_global and not parsed.is_multicast and not parsed.is_reserved


def _public_socket(address_info: Any) -> socket.socket:
    family, kind, protocol, _, address = address_info
    if not is_public(address[0]):
        raise PermissionError
    return socket.socket(family, kind, protocol)


def _from_base64(text: str, field: str) -> bytes:
    """Also takes line breaks, the URL-safe alphabet, and missing padding."""
    try:
        return pybase64.b64decode(text, validate=True)
    except (binascii.Error, ValueError):
        pass
    try:
        data = text.encode("ascii").translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
        return pybase64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
    except (binascii.Error, ValueError):
        raise RequestError(field, "is not valid base64") from None


def _expand(entry: str) -> str:
    return os.path.expandvars(entry.replace("$TMPDIR", tempfile.gettempdir()))


def _is_inside(path: Path, pattern: tuple[str, ...]) -> bool:
    return len(path.parts) > len(pattern) and all(
        part == wanted or fnmatch.fnmatchcase(part, wanted)
        for part, wanted in zip(path.parts, pattern, strict=False)
    )
