"""Lists the public names of the installed packages, one a line, with each one's parameters.

To record a release: python tests/release/surface.py > tests/release/VERSION.txt
"""

import ast
import dataclasses
import inspect
from importlib import import_module
from inspect import Parameter
from pathlib import Path

PACKAGES = ("drama3_kernels", "sglang_drama3")
_PROTOCOLS = ("__call__", "__enter__", "__aenter__", "__iter__", "__aiter__", "__len__")


def parameters(value):
    """As written in a `def`, without types, and with `...` for every default."""
    bare = [
        Parameter(each.name, each.kind, default=each.empty if each.default is each.empty else ...)
        for each in inspect.signature(value).parameters.values()
    ]
    return str(inspect.Signature(bare)).replace("Ellipsis", "...")


def attributes(cls):
    """Of its instances too, as far as the class declares them or its methods assign them."""
    names = {*dir(cls), *getattr(cls, "model_fields", ())}
    for base in _own_bases(cls):
        names.update(_members(base))
    return names


def _own_bases(cls):
    return [base for base in cls.__mro__ if base.__module__.startswith(PACKAGES)]


def _members(cls):
    (tree,) = ast.parse(inspect.getsource(cls)).body
    yield from _defined(tree)
    for node in ast.walk(tree):
        stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if stored and ast.unparse(node.value) == "self":
            yield node.attr


def _defined(tree):
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in getattr(node, "targets", None) or [node.target]:
                yield from (
                    each.id
                    for each in getattr(target, "elts", [target])
                    if isinstance(each, ast.Name)
                )


def _public(names):
    return sorted({name for name in names if not name.startswith("_") or name in _PROTOCOLS})


def _describe(name, value):
    if inspect.isclass(value) and value.__module__.startswith(PACKAGES):
        built = dataclasses.is_dataclass(value) or any(
            {"__init__", "_fields"} & set(vars(base)) for base in _own_bases(value)
        )
        yield name + (parameters(value) if built else "")
        for member in _public(_members(value)):
            method = getattr(value, member, None)
            called = inspect.isroutine(method) and callable(method)
            yield f"{name}.{member}{parameters(method) if called else ''}"
    elif not type(value).__module__.startswith(("triton", "logging")):  # device code and loggers
        yield name + (parameters(value) if inspect.isfunction(value) else "")


def surface():
    for package in PACKAGES:
        root = Path(import_module(package).__file__).parent
        for file in sorted(set(root.rglob("*.py")) - set(root.rglob("__main__.py"))):
            path = file.relative_to(root.parent).with_suffix("")
            module = import_module(".".join(path.parts).removesuffix(".__init__"))
            yield f"[{module.__name__}]"
            names = [*_defined(ast.parse(file.read_bytes())), *getattr(module, "__all__", ())]
            for name in _public(names):
                yield from _describe(name, getattr(module, name))


if __name__ == "__main__":
    print(*surface(), sep="\n")
