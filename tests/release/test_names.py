"""What a program could import and call in a release, it still can."""

import inspect
import re
from collections import ChainMap
from importlib import import_module
from pathlib import Path

import pytest

from tests.release.surface import attributes

pytestmark = pytest.mark.filterwarnings("ignore:.* is now :DeprecationWarning")


def released():
    for record in sorted(Path(__file__).parent.glob("*.txt")):
        for module, lines in re.findall(r"^\[(.*)\]\n([^[]*)", record.read_text(), re.MULTILINE):
            if lines:
                yield pytest.param(module, lines.splitlines(), id=f"{record.stem}-{module}")


def problem_of(module, line):
    """Why a program that relied on this line of a record would fail, or None."""
    path, bracket, rest = line.partition("(")
    name, _, member = path.partition(".")
    if not hasattr(module, name):
        return "is gone"
    value = getattr(module, name)
    if member and not hasattr(value, member) and member not in attributes(value):
        return "is gone"
    if not bracket:
        return None
    value = getattr(value, member) if member else value
    parts = (value, value.__new__, value.__init__)
    for before, now in ChainMap(*(getattr(p, "renamed_arguments", {}) for p in parts)).items():
        rest = re.sub(rf"\b{before}\b", now, rest)
    new, old = inspect.signature(value), inspect.signature(eval(f"lambda {rest[:-1]}: None"))
    return None if accepts(new, old) else f"is now {path}({', '.join(new.parameters)})"


def accepts(new, old):
    """Whether each way to call `old` binds to `new`, with every argument in the same role."""
    named = [each for each in old.parameters.values() if each.kind in (0, 1, 3)]
    ordered = [each.name for each in named if each.kind != each.KEYWORD_ONLY]
    required = [each.name for each in named if each.default is each.empty]
    by_name = {each.name: each.name for each in named if each.kind != each.POSITIONAL_ONLY}
    leading = [name for name in ordered if name not in by_name or name == "self"]
    calls = [
        (ordered, {name: name for name in by_name if name not in ordered}),
        (leading, {name: name for name in by_name if name not in leading}),
        (leading, {name: name for name in required if name not in leading}),
    ]
    try:
        bound = [new.bind(*args, **keywords).arguments for args, keywords in calls]
    except TypeError:
        return False
    return all(bound[0].get(name) == name for name in by_name if name in new.parameters)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "lines"), list(released()))
def test_every_released_name(name, lines):
    module = import_module(name)
    problems = [f"{line} {problem}" for line in lines if (problem := problem_of(module, line))]
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize(
    ("new", "accepted"),
    [
        (lambda a, b=0: None, True),
        (lambda a, b=0, c=0: None, True),
        (lambda a, c=0, b=0: None, False),
        (lambda a, c=0: None, False),
        (lambda a, b: None, False),
        (lambda a, *, b=0: None, False),
        (lambda a: None, False),
    ],
)
def test_which_changes_of_a_signature_break_a_caller(new, accepted):
    assert accepts(inspect.signature(new), inspect.signature(lambda a, b=0: None)) == accepted
