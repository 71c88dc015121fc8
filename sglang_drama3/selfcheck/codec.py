"""Runs the decoder's kernels beside their references, and stops at the first that disagrees."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from drama3_kernels.codec import fast, reference
from drama3_kernels.codec.frames import ZERO_BANK, Packet, next_bank
from drama3_kernels.codec.layers import Conv, Depthwise, Ops, Signal
from sglang_drama3.codec.graphs import BUCKETS
from sglang_drama3.codec.network import DecoderNetwork
from sglang_drama3.codec.runner import count_frames, make_table
from sglang_drama3.errors import KernelMismatchError

# Of a result's norm. Rounding to half precision gives about 3e-4.
TOLERANCE = 3e-3
_CHECKED_FRAMES = 40  # enough that the largest tiles also lie within one packet


def check_decoder(network: DecoderNetwork) -> None:
    """Covers the kernels of every graph."""
    with torch.cuda.device(network.device):
        for frames in BUCKETS:
            check_kernels(network, frames, min(frames - 1, _CHECKED_FRAMES))


class CheckedOps:
    """`Ops` that give each kernel and its reference the same inputs, and compare all they write."""

    def __init__(self, live_frames: int, rows: int) -> None:
        self._live_frames, self._rows = live_frames, rows
        self.worst = 0.0

    def embed(self, *args: Any) -> Any:
        return self._run("embed", args)

    def attend(self, *args: Any) -> Any:
        return self._run("attend", args, state=3)

    def depthwise(self, *args: Any) -> Any:
        return self._run("depthwise", args, state=3)

    def conv(self, *args: Any, **options: Any) -> Any:
        return self._run("conv", args, state=3 if len(args) > 3 else None, **options)

    def residual_unit(self, *args: Any) -> Any:
        return self._run("residual_unit", args, state=4)

    def _run(self, op: str, args: tuple[Any, ...], state: int | None = None, **options: Any) -> Any:
        """`state` is the place of the argument that the operation updates."""
        copies = [arg.clone() if place == state else arg for place, arg in enumerate(args)]
        expected = getattr(reference, op)(*copies, **options)
        got = getattr(fast, op)(*args, **options)
        name = f"{op} ({args[0].name})" if isinstance(args[0], Conv | Depthwise) else op
        for result, wanted in zip(_parts(got), _parts(expected), strict=True):
            if live := len(wanted) // self._rows * self._live_frames:
                self._compare(f"{name}: its output", result[:live], wanted[:live])
        if state is not None:
            self._compare(f"{name}: its state", args[state], copies[state])
        return got

    def _compare(self, what: str, got: Tensor, expected: Tensor) -> None:
        difference = (got.float() - expected.float()).abs()
        if not got.is_floating_point():  # either may have rounded the other way
            difference = (difference - 1).clamp(min=0)
        error = float(difference.norm() / expected.float().norm().clamp(min=1e-6))
        if not error <= TOLERANCE:
            raise KernelMismatchError(
                f"codec kernel {what} differs from the reference by {error:.2g} "
                f"(limit {TOLERANCE:g}) in a call of {self._rows} frames"
            )
        self.worst = max(self.worst, error)


@torch.inference_mode()
def check_kernels(network: DecoderNetwork, rows: int, live_frames: int) -> float:
    """Checks the kernels of a call of `rows` frames, and returns the largest relative error.

    The call holds a new stream, an old one whose cache has wrapped and a young one, beside an
    idle slot. Frames past `live_frames` are padding.
    """
    config = network.config
    generator = torch.Generator(network.device).manual_seed(rows)
    state = network.new_state(4)
    for tensor in (*state.caches, *(banks[ZERO_BANK + 1 :] for banks in state.histories.values())):
        tensor.normal_(generator=generator)
    limits = np.array(config.codebook_sizes)[:, None]
    rng = np.random.default_rng(rows)
    codes = rng.integers(limits, size=(len(limits), live_frames), dtype=np.int32)
    streams = ((3 * config.quantizer_transformer.window - 1, 3), (0, 0), (2, 2))
    packets = []
    for part, (start, slot) in zip(np.array_split(codes, 3, 1), streams, strict=True):
        source = next_bank(slot, ZERO_BANK) if start else ZERO_BANK
        packets.append(Packet(part, start, slot, source, next_bank(slot, source)))
    table = make_table(network, packets, rows)
    checked = CheckedOps(count_frames(packets), rows)
    ops = cast(Ops, checked)
    network.synthesize(ops, state, table, network.transform(ops, state, table))
    return checked.worst


def _parts(result: Tensor | Signal | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)
