"""Puts a function between the model and its operations."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

from drama3_kernels.ops import Ops


class _Spy:
    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._call, name)


def intercepted(call: Callable[..., Any]) -> Ops:
    """Operations whose result is `call(name, *arguments)`."""
    return cast(Ops, _Spy(call))


def watched(ops: Ops, after: Callable[[str, tuple[Any, ...], Any], None]) -> Ops:
    """`ops`, with a call of `after(name, arguments, result)` behind each."""

    def call(name: str, *args: Any) -> Any:
        result = getattr(ops, name)(*args)
        after(name, args, result)
        return result

    return intercepted(call)
