"""Keeps a config file's values out of its errors, whichever launcher reads the file."""

import functools
import re
from typing import Any

from sglang_omni.config.sources import DuplicateKeyRefusingLoader
from yaml import MarkedYAMLError, Node
from yaml.constructor import ConstructorError

# YAML takes a value that starts with * or ! for a name, and repeats it. It may be the API key.
_NAME = re.compile(r"(undefined alias|undefined tag handle|constructor for the tag) .*")


@functools.cache
def hide_values() -> None:
    stock = DuplicateKeyRefusingLoader.get_single_data
    stock_construct = DuplicateKeyRefusingLoader.construct_object

    def get_single_data(loader: Any) -> Any:
        try:
            return stock(loader)
        except MarkedYAMLError as error:
            error.problem = _NAME.sub(r"\1; put the value in quotes", error.problem or "")
            raise

    def construct_object(loader: Any, node: Node, deep: bool = False) -> Any:
        try:
            return stock_construct(loader, node, deep)
        except (ValueError, LookupError, AttributeError):  # as from `!!int word` or `2027-13-45`
            problem = "the value is not of the type that it looks like; put it in quotes"
            raise ConstructorError(None, None, problem, node.start_mark) from None

    DuplicateKeyRefusingLoader.get_single_data = get_single_data
    DuplicateKeyRefusingLoader.construct_object = construct_object
