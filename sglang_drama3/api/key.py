"""The API key: its type, where it comes from, and keeping it out of logs."""

import logging
import os
import re
from typing import Any

from pydantic_core import CoreSchema, core_schema

KEY_VARIABLE = "SGLANG_DRAMA3_API_KEY"
HIDDEN = "<hidden>"
# Whole queries, since a parameter's name may be escaped. At debug level headers are logged too.
_CREDENTIALS = re.compile(
    r"(?<=\?)[^\s\"]++(?:\"++[^\s\"]++)*+|(?<=authorization: ).+|(?<=cookie: ).+", re.I
)


class ApiKey(str):
    """Shows as `<hidden>` in a repr and in JSON, which is how configs and errors are printed."""

    def __repr__(self) -> str:
        return repr(HIDDEN)

    @classmethod
    def parse(cls, text: str) -> "ApiKey":
        key = text.strip()  # a header cannot carry white space at its ends
        if not key:
            raise ValueError("is empty; give a key, or leave the setting out to serve without one")
        if key == HIDDEN:
            raise ValueError("is what a printed config shows in place of the key; give the key")
        if not key.isprintable():
            raise ValueError("has a line break or another character that no header can carry")
        return cls(key)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> CoreSchema:
        def dump(key: str, info: core_schema.SerializationInfo) -> str:
            return HIDDEN if info.mode_is_json() else cls(key)

        return core_schema.no_info_after_validator_function(
            cls.parse,
            core_schema.str_schema(),
            serialization=core_schema.plain_serializer_function_ser_schema(dump, info_arg=True),
        )


def key_from_environment() -> ApiKey | None:
    if KEY_VARIABLE not in os.environ:
        return None
    try:
        return ApiKey.parse(os.environ[KEY_VARIABLE])
    except ValueError as error:
        raise ValueError(f"{KEY_VARIABLE} {error}") from None


def keep_out_of_logs() -> None:
    """Covers wrong keys as well, which are often a typo away from the right one."""
    for name in ("uvicorn.access", "uvicorn.error"):  # the second also logs for WebSockets
        logging.getLogger(name).addFilter(_hide_credentials)


def _hide_credentials(record: logging.LogRecord) -> bool:
    if record.name == "uvicorn.access" and isinstance(record.args, tuple):  # formatted from these
        record.args = tuple(_hidden(arg) if isinstance(arg, str) else arg for arg in record.args)
    else:
        record.msg, record.args = _hidden(record.getMessage()), None
        vars(record).pop("color_message", None)
    return True


def _hidden(text: str) -> str:
    return _CREDENTIALS.sub(HIDDEN, text)
