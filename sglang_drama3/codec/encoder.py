"""Turns clips into codes."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sglang_drama3.clips.recording import Clip, recording_of, samples_of
from sglang_drama3.codec.checkpoint import CodecWeights
from sglang_drama3.codec.clip_calls import pack_clips
from sglang_drama3.codec.encoder_network import EncoderNetwork
from sglang_drama3.codec.float_encoder import FloatEncoder
from sglang_drama3.takes import Codes

if TYPE_CHECKING:
    from sglang_drama3.codec.encoder_graphs import GraphEncoder

# In float32, the convolutions at the sample rate see a clip in overlapping windows of this many
# frames, which bounds their memory.
WINDOW_FRAMES = 128


class Encoder:
    """Encodes clips from any thread. On a GPU it waits only for a stream of its own.

    On a GPU it runs half-precision Triton kernels as CUDA graphs. On a CPU, or with `exact`, it
    runs float32 torch.
    """

    def __init__(
        self, folder: Path | str, device: torch.device | str, *, exact: bool = False
    ) -> None:
        self._device = torch.device(device)
        weights, on_gpu = CodecWeights.load(folder, self._device), self._device.type == "cuda"
        self.config = weights.config
        self.graphs: GraphEncoder | None = None
        self._stream = torch.cuda.Stream(self._device) if on_gpu and exact else None
        if on_gpu and not exact:
            from sglang_drama3.codec import encoder_graphs  # imports Triton

            self.graphs = encoder_graphs.GraphEncoder(EncoderNetwork(weights, torch.float16))
        else:
            with self._on_stream():
                self._float = FloatEncoder(weights)
            if self._stream is not None:
                self._stream.synchronize()

    def encode(self, samples: NDArray[np.float32]) -> Codes:
        """Turns mono samples in -1..1, at the codec's rate, into [codebooks, frames]."""
        return self.encode_batch([samples])[0]

    def encode_batch(self, clips: Sequence[Clip]) -> list[Codes]:
        """Each clip gets the very codes that it would get alone."""
        for samples in (recording_of(clip, self.config.sample_rate).samples for clip in clips):
            if samples.ndim != 1:
                raise ValueError(f"samples must be mono, but have shape {samples.shape}")
        if self.graphs is not None:
            return self.graphs.encode(clips)
        return [self._encode_in_float(samples_of(clip)) for clip in clips]

    def batch_size(self, clips: Iterable[Clip]) -> int:
        """How many of the first clips to encode together: those of one call, or else one."""
        call = next(pack_clips(self.config, clips), None) if self.graphs is not None else None
        return call[-1].clip + 1 if call else 1

    def latent(self, samples: Tensor) -> Tensor:
        """[frames, latent]: what the codes approximate."""
        if self.graphs is not None:
            return self.graphs.latents([samples.cpu().numpy()])[0].to(self._device)
        return self._float.latent(samples, WINDOW_FRAMES)

    @torch.inference_mode()
    def _encode_in_float(self, samples: NDArray[np.float32]) -> Codes:
        if not samples.size:
            return np.zeros((self.config.codebooks, 0), np.int32)
        with self._on_stream():
            latent = self.latent(torch.tensor(samples, dtype=torch.float32, device=self._device))
            return self._float.quantize(latent).to("cpu", torch.int32).numpy()

    def _on_stream(self) -> AbstractContextManager[object]:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)
