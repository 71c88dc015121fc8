"""Times the codec on a GPU: decoder calls by size, their parts, and the encoder.

    python -m benchmarks.codec [--model-path FOLDER]

With no folder it makes full-size random weights, which cost what real ones cost.
"""

import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.opening import argument_parser, open_gpu
from sglang_drama3.codec.config import WEIGHTS_FILE, CodecConfig
from sglang_drama3.codec.decoder import PendingAudio, StreamDecoder
from sglang_drama3.codec.encoder import Encoder
from sglang_drama3.codec.layout import tensor_shapes
from sglang_drama3.selfcheck.codec import latent_error
from sglang_drama3.synthetic.codec_weights import random_codec
from sglang_drama3.synthetic.noise import Noise

# (streams, frames of each)
CALLS = ((1, 1), (1, 4), (1, 6), (1, 8), (2, 8), (4, 8), (3, 16), (8, 8), (6, 16), (8, 16), (8, 32))
PROFILED_CALLS = ((1, 6), (8, 8), (8, 32))
CLIPS = ((1, 4.8), (2, 4.8), (16, 4.8), (1, 60))  # (clips at once, seconds of each)
MAX_STREAMS = 8
REPEATS = 20


def write_weights(folder: Path) -> Path:
    noise = Noise(0, torch.device("cuda"))
    torch.save(random_codec(tensor_shapes(CodecConfig()), noise), folder / WEIGHTS_FILE)
    return folder


@contextmanager
def launcher(
    decoder: StreamDecoder, streams: int, frames: int
) -> Iterator[Callable[[], PendingAudio]]:
    """Yields a function that launches one call, on streams whose attention windows are full."""
    config, rng = decoder.config, np.random.default_rng(0)

    def codes(count: int) -> np.ndarray:
        shape = (config.codebooks, count)
        return rng.integers(config.residual_codebook_size, size=shape, dtype=np.int32)

    opened = [decoder.open() for _ in range(streams)]
    for stream in opened:
        decoder.prime(stream, codes(config.quantizer_transformer.window))
    launch = partial(decoder.launch, [(stream, codes(frames)) for stream in opened])
    launch().samples()
    yield launch
    for stream in opened:
        decoder.close(stream)


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def time_call(launch: Callable[[], PendingAudio]) -> tuple[float, float, float]:
    """Microseconds from launch to samples, for a call among others, and on the host to launch."""

    def back_to_back() -> None:
        previous = launch()
        for _ in range(REPEATS - 1):
            following = launch()
            previous.samples()
            previous = following
        previous.samples()

    latency = median_seconds(lambda: launch().samples(), REPEATS)
    queued = median_seconds(back_to_back, 3) / REPEATS
    host = median_seconds(launch, 5)
    launch().samples()
    return latency * 1e6, queued * 1e6, host * 1e6


def report_calls(decoder: StreamDecoder) -> None:
    print("streams x frames | latency us | queued us | us a frame | host us")
    for streams, frames in CALLS:
        with launcher(decoder, streams, frames) as launch:
            latency, queued, host = time_call(launch)
        print(
            f"{streams:>7} x {frames:<6} | {latency:10.0f} | {queued:9.0f} | "
            f"{queued / (streams * frames):10.1f} | {host:7.0f}"
        )


def kernel_times(launch: Callable[[], PendingAudio]) -> list[tuple[str, float]]:
    """Each kernel of a call in order. Kernels overlap, so each counts from the last one's end."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        launch().samples()
    kernels = [event for event in trace.events() if event.name.startswith("codec_")]
    kernels.sort(key=lambda event: event.time_range.end)
    ends = [kernels[0].time_range.start, *(event.time_range.end for event in kernels)]
    return list(zip((event.name for event in kernels), np.diff(ends), strict=True))


def part_names(config: CodecConfig, kernels: list[str]) -> list[str]:
    """The part of the decoder that each kernel of a call belongs to."""
    names = ["embedding"]
    layer = ["projections", "attention", "projections", "feed-forward", "feed-forward"]
    names += layer * config.quantizer_transformer.n_layer
    names += ["upsamplers"] * 4 * len(config.downsample_factors) + ["stem"]
    for block in range(1, len(config.decoder_rates) + 1):
        names.append(f"block {block} upsampling")
        fused = kernels[len(names)] == "codec_residual_unit"
        names += [f"block {block} units"] * (3 if fused else 6)
    return [*names, "head"]


def report_parts(decoder: StreamDecoder) -> None:
    parts: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(PROFILED_CALLS))
    for column, call in enumerate(PROFILED_CALLS):
        with launcher(decoder, *call) as launch:
            kernels = kernel_times(launch)
        names = part_names(decoder.config, [kernel for kernel, _ in kernels])
        for name, (_, micros) in zip(names, kernels, strict=True):
            parts[name][column] += micros
    print(f"{'us by part':20}", *(f"{f'{n} x {frames}':>8}" for n, frames in PROFILED_CALLS))
    for name, times in parts.items():
        print(f"{name:20}", *(f"{micros:8.0f}" for micros in times))


def random_clips(config: CodecConfig, count: int, seconds: float) -> list[np.ndarray]:
    """Tones in noise."""
    rng = np.random.default_rng(0)
    time = np.arange(round(seconds * config.sample_rate)) / config.sample_rate
    tones = np.sin(2 * np.pi * rng.uniform(90, 300, (count, 1)) * time)
    return list(rng.normal(0.3 * tones, 0.05).astype(np.float32))


def report_encoder(encoder: Encoder, exact: Encoder) -> None:
    print("clips x seconds | ms a clip | in float32")
    for count, seconds in CLIPS:
        clips = random_clips(encoder.config, count, seconds)
        fast, slow = (
            median_seconds(partial(each.encode_batch, clips), repeats) * 1e3 / count
            for each, repeats in ((encoder, REPEATS), (exact, 3))
        )
        print(f"{count:>5} x {seconds:<7} | {fast:9.2f} | {slow:10.1f}")


def report_agreement(encoder: Encoder, exact: Encoder) -> None:
    """One near-tie that falls the other way changes the later codes of its frame."""
    clips = random_clips(encoder.config, 16, 4.8)
    codes = encoder.encode_batch(clips)
    alone = all(map(np.array_equal, codes, map(encoder.encode, clips)))
    equal = np.hstack(codes) == np.hstack(exact.encode_batch(clips))
    samples = [torch.from_numpy(clip).cuda() for clip in clips]
    error = max(latent_error(encoder.latent(each), exact.latent(each)) for each in samples)
    print(f"codes equal to float32's in {equal.shape[1]} frames, % by codebook:", end="")
    print("".join(f" {share:.1f}" for share in 100 * equal.mean(1)))
    print(f"latents' relative error in the worst frame: {error:.1e}")
    print(f"codes in a batch equal those alone: {'yes' if alone else 'NO'}")


def main() -> None:
    parser = argument_parser("codec", __doc__)
    parser.add_argument("--model-path", type=Path, help="a checkpoint folder (default: random)")
    arguments = parser.parse_args()
    open_gpu(parser)
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.model_path or write_weights(Path(scratch))
        decoder, encoder = StreamDecoder(folder, "cuda", MAX_STREAMS), Encoder(folder, "cuda")
        exact = Encoder(folder, "cuda", exact=True)
    report_calls(decoder)
    report_parts(decoder)
    report_encoder(encoder, exact)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        report_agreement(encoder, exact)


if __name__ == "__main__":
    main()
