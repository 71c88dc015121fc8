"""A round trip through the codec, with each half compared with its float32 reference."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from drama3_kernels.codec.layers import PCM_SCALE
from sglang_drama3.codec.config import CodecConfig
from sglang_drama3.codec.decoder import StreamDecoder
from sglang_drama3.codec.encoder import Encoder
from sglang_drama3.takes import Codes

MIN_SNR_DB = 35.0
MIN_EQUAL_CODES = 0.9  # a GPU rounds to half precision, which flips near-ties

_FRAMES = 150  # passes the attention window
_CPU_FRAMES = 20
# Frames a packet, for streams that share calls. Their sums reach calls of every size.
_PACKET_SIZES = (1, 3, 7, 12, 24, 45, 64)
_SPECTRUM_WINDOW = 1024


@dataclass(frozen=True, slots=True)
class Finding:
    name: str
    value: float
    minimum: float | None  # None: reported, not judged

    @property
    def passed(self) -> bool:
        return self.minimum is None or self.value >= self.minimum


def verify_codec(
    folder: Path | str, device: torch.device | str, clip: NDArray[np.float32] | None = None
) -> list[Finding]:
    """Encodes `clip` (mono, at the codec's rate; by default a sung vowel) and decodes it again.

    On a GPU, a kernel that fails its start-up check raises `KernelMismatchError`.
    """
    if clip is None:
        clip = _vowel(CodecConfig.load(folder))
    codes = Encoder(folder, device).encode(clip)
    cpu_encoder = Encoder(folder, "cpu")
    on_cpu = cpu_encoder.encode(clip[: _CPU_FRAMES * cpu_encoder.config.samples_per_frame])
    equal = float(np.mean(on_cpu[0] == codes[0, :_CPU_FRAMES]))

    (exact,) = _decode(StreamDecoder(folder, device, 1, exact=True), codes, codes.shape[1:])
    decoder = StreamDecoder(folder, device, len(_PACKET_SIZES))
    (whole,) = _decode(decoder, codes, codes.shape[1:])
    streamed = min(snr_db(samples, whole) for samples in _decode(decoder, codes, _PACKET_SIZES))
    likeness = np.corrcoef(_spectra(clip), _spectra(whole[: len(clip)] / PCM_SCALE))[0, 1]
    return [
        Finding("encoder: share of first codes equal to the CPU's", equal, MIN_EQUAL_CODES),
        Finding("decoder against float32, dB", snr_db(whole, exact), MIN_SNR_DB),
        Finding("streamed beside others against whole and alone, dB", streamed, MIN_SNR_DB),
        # Depends on the weights: random ones give no likeness.
        Finding("round trip: correlation of spectrograms", float(likeness), None),
    ]


def snr_db(got: NDArray[np.number], expected: NDArray[np.number]) -> float:
    signal = expected.astype(np.float64)
    noise = np.square(got - signal).sum()
    return float(10 * np.log10(np.square(signal).sum() / noise)) if noise else float("inf")


def _decode(
    decoder: StreamDecoder, codes: Codes, sizes: tuple[int, ...]
) -> list[NDArray[np.int16]]:
    """Decodes `codes` once for each packet size, side by side."""
    streams = [decoder.open() for _ in sizes]
    calls = []
    for turn in range(math.ceil(codes.shape[1] / min(sizes))):
        packets = [codes[:, turn * size : (turn + 1) * size] for size in sizes]
        calls.append(decoder.launch(list(zip(streams, packets, strict=True))).samples())
    for stream in streams:
        decoder.close(stream)
    return [np.concatenate(pieces) for pieces in zip(*calls, strict=True)]


def _vowel(config: CodecConfig) -> NDArray[np.float32]:
    """Harmonics of a wavering pitch under two formants, swelling three times a second."""
    time = np.arange(_FRAMES * config.samples_per_frame) / config.sample_rate
    pitch = 150 + 30 * np.sin(2 * np.pi * 0.7 * time)
    phase = 2 * np.pi * np.cumsum(pitch) / config.sample_rate
    voice = np.zeros_like(time)
    for harmonic in range(1, 25):
        gain = sum(1 / (1 + ((harmonic * pitch - peak) / 150) ** 2) for peak in (700, 1200))
        voice += gain * np.sin(harmonic * phase)
    voice *= 1.1 + np.sin(2 * np.pi * 3 * time)
    return (0.4 * voice / np.abs(voice).max()).astype(np.float32)


def _spectra(samples: NDArray[np.floating]) -> NDArray[np.floating]:
    """Magnitudes, since the codec does not keep the phase."""
    windows = np.pad(samples, (0, -len(samples) % _SPECTRUM_WINDOW)).reshape(-1, _SPECTRUM_WINDOW)
    return np.abs(np.fft.rfft(windows * np.hanning(_SPECTRUM_WINDOW))).ravel()
