"""How far a result lies from the one that was expected."""

from typing import Any

import torch
from torch import Tensor

from drama3_kernels.reference.dense import total

_FLOAT32_DOUBT = 4 * torch.finfo(torch.float32).eps


def relative_errors(got: Tensor, expected: Tensor, doubt: Tensor | float = 0.0) -> Tensor:
    """Of vectors on the last axis. One that is not finite has an infinite error.

    A distance of `doubt` counts as none.
    """
    excess = ((got - expected).norm(dim=-1) - doubt).clamp(min=0)
    errors: Tensor = excess / expected.norm(dim=-1).clamp(min=1e-20)
    return errors.nan_to_num(torch.inf, torch.inf)


def added_to(operation: str, first_argument: Any) -> Tensor | float:
    """The stream that an operation adds to. Comparisons leave it out, or it would hide a fault."""
    if operation == "moe":
        return total(first_argument)
    return first_argument if operation == "accumulate" and first_argument is not None else 0.0


def addition_errors(
    got: Tensor, expected: Tensor, start: Tensor | float, doubt: Tensor | float = 0.0
) -> Tensor:
    """Of what two streams added to `start`.

    Trained streams hold values so large that their last bits can outweigh a small addition.
    """
    doubt = doubt + _FLOAT32_DOUBT * expected.norm(dim=-1)
    return relative_errors(got - start, expected - start, doubt)
