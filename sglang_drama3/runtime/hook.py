"""Runs a callback once a module has been imported, without importing it.

`sglang_drama3.pth` imports this file in every Python process, so it may import only `sys`.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any


class _Watcher:
    """An import finder that leaves finding to the others, and only watches one module load."""

    def __init__(self, name: str, callback: "Callable[[], None]") -> None:
        self._name, self._callback = name, callback

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name != self._name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target)
            if spec is not None:
                self._watch(spec.loader)
                return spec
        return None

    def _watch(self, loader: "Any") -> None:
        execute = loader.exec_module

        def execute_then_call(module: "Any") -> None:
            execute(module)
            if module.__name__ == self._name and self in sys.meta_path:
                sys.meta_path.remove(self)
                self._callback()

        loader.exec_module = execute_then_call


def when_imported(name: str, callback: "Callable[[], None]") -> None:
    if name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _Watcher(name, callback))


def call_when_imported(name: str, target: str) -> None:
    """`target` is "module:function", and is not imported before `name` is."""

    def call() -> None:
        from pkgutil import resolve_name

        resolve_name(target)()

    when_imported(name, call)


def arm() -> None:
    """Makes SGLang-Omni pick this backend, should this process ever load its registry."""
    call_when_imported(
        "sglang_omni.models.registry", "sglang_drama3.runtime.launchers.register:register"
    )
