"""Parses JSON and MessagePack at a bounded cost, and says where a bad body goes wrong."""

import re
from typing import Any

import msgpack
import orjson

from sglang_drama3.errors import RequestError
from sglang_drama3.voices.textfile import TextFileError, decode_json

# Parsing holds the GIL, for a time that follows the number of values far more than the bytes.
# A prompt of the greatest length has 82,000 codes.
MAX_VALUES = 500_000
MAX_CONTAINERS = 125_000  # lists and objects, which cost several times as much as a number
_BLOCK_BYTES = 1 << 20
_FEW = 16
_KEY = re.compile(r'"([A-Za-z_]{1,40})"\s*+:')
_KEY_SEARCH_CHARS = 1 << 20
_CHARSET = re.compile(r';\s*+charset="?([^";\s]+)', re.IGNORECASE)
_ARRAY_TAGS = frozenset((*range(0x90, 0xA0), 0xDC, 0xDD))
_MAP_TAGS = frozenset((*range(0x80, 0x90), 0xDE, 0xDF))


def parse_object(raw: bytes, content_type: str = "") -> dict[str, Any]:
    """JSON. The `charset` of `content_type` counts only for a body that is not UTF-8."""
    _bound_json(raw)
    try:
        payload = orjson.loads(raw)
    except orjson.JSONDecodeError:
        payload = _parse_as_text(raw, content_type)
    if not isinstance(payload, dict):
        raise RequestError("body", "must be a JSON object")
    return payload


def parse_msgpack(raw: bytes) -> dict[str, Any]:
    """One map with string keys. Binary values come as `bytes`."""
    try:
        _bound_msgpack(raw)
        payload = msgpack.unpackb(raw, object_hook=_with_text_keys)
    except RequestError:
        raise
    except UnicodeDecodeError:
        raise RequestError("body", "has a string that is not UTF-8; send audio as bin") from None
    except (msgpack.UnpackException, ValueError, IndexError, OverflowError):
        raise RequestError("body", "is not one whole MessagePack map") from None
    if not isinstance(payload, dict):
        raise RequestError("body", "must be a MessagePack map")
    return payload


def _check_counts(values: int, containers: int) -> None:
    if values > MAX_VALUES:
        raise RequestError("body", f"holds more than {MAX_VALUES} values")
    if containers > MAX_CONTAINERS:
        raise RequestError("body", f"holds more than {MAX_CONTAINERS} lists and objects")


def _bound_json(raw: bytes) -> None:
    """Every value but the first follows one of `,:[{`. Those inside strings count too."""
    if len(raw) <= MAX_CONTAINERS:
        return
    separators = containers = 0
    for start in range(0, len(raw), _BLOCK_BYTES):
        separators += sum(_count(raw, mark, start) for mark in b",:")
        containers += sum(_count(raw, mark, start) for mark in b"[{")
        _check_counts(separators + containers, containers)


def _count(raw: bytes, mark: int, start: int) -> int:
    """`find` passes over base64 many times faster than `count`."""
    end = start + _BLOCK_BYTES
    for found in range(_FEW):
        if not (start := raw.find(mark, start, end) + 1):
            return found
    return _FEW + raw.count(mark, start, end)


def _bound_msgpack(raw: bytes) -> None:
    """Reads the headers alone, since the unpacker allocates whatever a header announces."""
    reader = msgpack.Unpacker(max_buffer_size=max(len(raw), 1))
    reader.feed(raw)
    values, containers, seen = 1, 0, 0
    while seen < values:
        seen += 1
        tag = raw[reader.tell()]
        if tag in _ARRAY_TAGS:
            values += reader.read_array_header()
        elif tag in _MAP_TAGS:
            values += 2 * reader.read_map_header()
        else:
            reader.skip()
            continue
        containers += 1
        _check_counts(values, containers)


def _with_text_keys(fields: dict[Any, Any]) -> dict[str, Any]:
    if bytes in map(type, fields):
        raise RequestError("body", "the keys of a map must be strings")
    return fields


def _parse_as_text(raw: bytes, content_type: str) -> Any:
    """Takes a byte-order mark and UTF-16, as Windows tools write them, and a named charset."""
    charset = _CHARSET.search(content_type)
    named = charset[1] if charset and charset[1].lower() not in ("utf-8", "utf8") else None
    try:
        recoded = decode_json(raw, named).encode()
        _bound_json(recoded)
        return orjson.loads(recoded)
    except TextFileError as error:
        raise RequestError("body", str(error)) from None
    except UnicodeDecodeError as error:
        field = _last_key(raw[: error.start][-_KEY_SEARCH_CHARS:].decode("latin-1"))
        problem = f"byte {error.start} is not {(named or error.encoding).upper()}"
        advice = "send JSON in UTF-8, or name its charset in Content-Type"
        raise RequestError(field, f"{problem}; {advice}") from None
    except orjson.JSONDecodeError as error:
        before = error.doc[max(0, error.pos - _KEY_SEARCH_CHARS) : error.pos]
        problem = f"is not valid JSON at character {error.pos}: {error.msg}"
        raise RequestError(_last_key(before), problem) from None


def _last_key(text: str) -> str:
    keys = _KEY.findall(text)
    return keys[-1] if keys else "body"
