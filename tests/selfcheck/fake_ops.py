"""Stand-ins for the fused operations, for testing on a CPU the code that judges them."""

from itertools import repeat
from types import SimpleNamespace

from drama3_kernels import reference
from sglang_drama3.engine.shapes import Shape
from sglang_drama3.verify.logits import rounded_operations

SHAPES = [Shape(1, 1), Shape(4, 4), Shape(32, 4, 2, 4)]


def _deltanet(u, weights, state, batch):
    """Like the fused one, and unlike the reference, it honours deferred updates."""
    for tensor, settled in zip(state, state.settled(), strict=True):
        tensor.copy_(settled)
    return reference.deltanet(u, weights, state, batch)


_OPERATIONS = {name: getattr(reference, name) for name in reference.__all__}
SOUND = SimpleNamespace(**_OPERATIONS | {"deltanet": _deltanet})
_ROUNDING = rounded_operations(repeat(None))


def _rounded_moe(stream, *args):
    """The kernels for one row quantise nothing."""
    return (reference.moe if stream.shape[0] == 1 else _ROUNDING["moe"])(stream, *args)


ROUNDED = SimpleNamespace(**vars(SOUND) | _ROUNDING | {"moe": _rounded_moe})


def spoilt(name, spoil):
    """With `spoil(result, *arguments)` in place of one operation's result."""
    sound = getattr(SOUND, name)
    return SimpleNamespace(**vars(SOUND) | {name: lambda *args: spoil(sound(*args), *args)})
