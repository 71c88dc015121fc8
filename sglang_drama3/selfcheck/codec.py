"""Runs the codec's kernels beside their references, and stops at the first that disagrees."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from drama3_kernels.codec import fast, reference
from drama3_kernels.codec.frames import ZERO_BANK, Packet, next_bank
from drama3_kernels.codec.layers import Ops, Quantizer, Signal
from sglang_drama3.clips.recording import TAPS, Clip, Recording, kept_rates
from sglang_drama3.codec.clip_calls import MAX_FRAMES, call_samples, pack_clips
from sglang_drama3.codec.decoder import StreamDecoder
from sglang_drama3.codec.encoder import Encoder
from sglang_drama3.codec.encoder_network import EncoderNetwork
from sglang_drama3.codec.graphs import BUCKETS
from sglang_drama3.codec.network import DecoderNetwork
from sglang_drama3.codec.packing import NetworkState
from sglang_drama3.codec.runner import make_table
from sglang_drama3.errors import KernelMismatchError

# Of a result's norm. The worst on an H200 is 3.1e-4, from rounding to half precision.
TOLERANCE = 1e-3
_CHECKED_FRAMES = 40  # enough that the largest tiles also lie within one packet
# Of the encoder's latents, after all its layers, for the worst frame. An H200 gives 2.3e-3.
LATENT_TOLERANCE = 1e-2
_TIED_SHARE = 0.05  # of frames, in which a near-tie may fall the other way


def check_codec(decoder: StreamDecoder, encoder: Encoder) -> None:
    """For a decoder and an encoder on a GPU. Raises `KernelMismatchError`."""
    assert encoder.graphs is not None
    check_decoder(decoder.network)
    check_encoder(encoder.graphs.network)
    check_latents(encoder)


def check_encoder(network: EncoderNetwork) -> None:
    with torch.cuda.device(network.device):
        check_encoder_kernels(network, _CHECKED_FRAMES + 1, _CHECKED_FRAMES)


def check_decoder(network: DecoderNetwork) -> None:
    """Covers the kernels of every graph."""
    with torch.cuda.device(network.device):
        for frames in BUCKETS:
            check_kernels(network, frames, min(frames - 1, _CHECKED_FRAMES))


class CheckedOps:
    """`Ops` that give each kernel and its reference the same inputs, and compare all they write."""

    def __init__(self, live_frames: int, rows: int) -> None:
        self._live_frames, self._frames = live_frames, rows
        self.worst = 0.0

    def embed(self, *args: Any) -> Any:
        return self._run("embed", args)

    def attend(self, *args: Any) -> Any:
        return self._run("attend", args, state=3)

    def attend_clips(self, *args: Any) -> Any:
        return self._run("attend_clips", args, state=3)

    def norm(self, *args: Any) -> Any:
        return self._run("norm", args)

    def quantize(self, layer: Quantizer, latent: Tensor, table: Tensor) -> Tensor:
        got = fast.quantize(layer, latent, table)
        differing = (got != reference.quantize(layer, latent, table))[: self._live_frames].any(1)
        if (count := int(differing.sum())) > _TIED_SHARE * self._live_frames:
            raise KernelMismatchError(
                f"codec kernel quantize differs from the reference in {count} of "
                f"{self._live_frames} frames"
            )
        return got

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
        name = op if op in ("embed", "attend") else f"{op} ({args[0].name})"
        for result, wanted in zip(_parts(got), _parts(expected), strict=True):
            if live := len(wanted) // self._frames * self._live_frames:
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
                f"(limit {TOLERANCE:g}) in a call of {self._frames} frames"
            )
        self.worst = max(self.worst, error)


@torch.inference_mode()
def check_kernels(network: DecoderNetwork, rows: int, live_frames: int) -> float:
    """Checks the decoder's kernels in a call of `rows` frames. Returns the largest error."""
    state = network.new_state(4)
    table = _ragged_call(network, state, rows, live_frames)
    checked = CheckedOps(live_frames, rows)
    ops = cast(Ops, checked)
    network.synthesize(ops, state, table, network.transform(ops, state, table))
    return checked.worst


@torch.inference_mode()
def check_encoder_kernels(network: EncoderNetwork, frames: int, live_frames: int) -> float:
    """The same for the encoder, whose calls of all sizes share their kernels."""
    state = network.new_state(4, MAX_FRAMES)
    table = _ragged_call(network, state, frames, live_frames)
    noise = np.random.default_rng(0).normal(0, 0.1, (frames, network.config.samples_per_frame))
    checked = CheckedOps(live_frames, frames)
    samples = torch.from_numpy(noise).to(network.device, network.dtype)
    latent = network.latent(cast(Ops, checked), state, table, samples)
    checked.quantize(network.quantizer, latent, table)
    return checked.worst


@torch.inference_mode()
def check_latents(encoder: Encoder) -> float:
    """Compares the latents of a served call with those of float32 signals, frame by frame."""
    assert encoder.graphs is not None
    network = encoder.graphs.network
    config, rng = network.config, np.random.default_rng(0)
    length, rate = 12 * config.samples_per_frame - 5, config.sample_rate
    # Loud enough to show an overflow, and quiet enough to show an underflow.
    loud, quiet = (rng.uniform(-peak, peak, length).astype(np.float32) for peak in (1, 0.01))
    other = np.pad(loud * np.float32(0.25), (TAPS, 0))  # soxr treats the very start apart
    clips: list[Clip] = [loud, quiet, Recording(other, kept_rates(rate)[-1], rate)]
    (call,) = pack_clips(network.config, clips)
    table = make_table(network, [part.packet for part in call])
    state = network.new_state(len(call), len(table), torch.float32)
    signal = torch.from_numpy(call_samples(config, call)).to(network.device)
    expected = network.latent(reference, state, table, signal).cpu()
    error = latent_error(torch.cat(encoder.graphs.latents(clips)), expected)
    if not error <= LATENT_TOLERANCE:
        raise KernelMismatchError(
            f"the codec encoder's latents differ from float32 by {error:.2g} "
            f"(limit {LATENT_TOLERANCE:g})"
        )
    return error


def latent_error(got: Tensor, expected: Tensor) -> float:
    """Relative, for the worst frame."""
    return float(((got - expected).norm(dim=1) / expected.norm(dim=1)).max())


def _ragged_call(
    network: DecoderNetwork | EncoderNetwork, state: NetworkState, frames: int, live_frames: int
) -> Tensor:
    """Fills `state` with noise, and returns the table of a call.

    The call holds a new stream, an old one whose cache has wrapped and a young one, beside an
    idle slot. Frames past `live_frames` are padding.
    """
    generator = torch.Generator(network.device).manual_seed(frames)
    for tensor in (*state.caches, *(banks[ZERO_BANK + 1 :] for banks in state.histories.values())):
        tensor.normal_(generator=generator)
    config = network.config
    limits = np.array(config.codebook_sizes)[:, None]
    rng = np.random.default_rng(frames)
    codes = rng.integers(limits, size=(len(limits), live_frames), dtype=np.int32)
    streams = ((3 * config.quantizer_transformer.window - 1, 3), (0, 0), (2, 2))
    packets = []
    for part, (start, slot) in zip(np.array_split(codes, 3, 1), streams, strict=True):
        source = next_bank(slot, ZERO_BANK) if start else ZERO_BANK
        packets.append(Packet(part, start, slot, source, next_bank(slot, source)))
    return make_table(network, packets, frames)


def _parts(result: Tensor | Signal | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)
