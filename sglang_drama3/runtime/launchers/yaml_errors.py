"""Keeps a config file's values out of its errors, whichever launcher reads the file."""

import functools
import re
from typing import Any

from sglang_omni.config.sources import DuplicateKeyRefusingLoader
from yaml import MarkedYAMLError

# YAML takes a value that starts with * or ! for a name, and repeats it. It may be the API key.
_NAME = re.compile(r"(undefined alias|undefined tag handle|constructor for the tag) .*")


@functools.cache
def hide_values() -> None:
    stock = DuplicateKeyRefusingLoader.get_single_data

    def get_single_data(loader: Any) -> Any:
        try:
            return stock(loader)
        except MarkedYAMLError as error:
            error.problem = _NAME.sub(r"\1; put the value in quotes", error.problem or "")
            raise

    DuplicateKeyRefusingLoader.get_single_data = get_single_data
