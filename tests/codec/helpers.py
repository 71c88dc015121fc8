import json
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch

from drama3_kernels.codec import tiles
from sglang_drama3.codec.config import CodecConfig
from sglang_drama3.codec.layout import tensor_shapes
from sglang_drama3.synthetic.codec_weights import random_codec
from sglang_drama3.synthetic.noise import Noise
from tests.kernels.compiling import compiled_for

CPU = torch.device("cpu")
# Nothing here is a real size, few are powers of two, and the window is shorter than a packet.
ODD_SIZES = {
    "samples_per_frame": 144,
    "encoder_dim": 3,
    "encoder_rates": [4, 6],
    "latent_dim": 40,
    "decoder_dim": 48,
    "decoder_rates": [8, 3],
    "downsample_factors": [3, 2],
    "semantic_codebook_size": 50,
    "residual_codebooks": 3,
    "residual_codebook_size": 20,
    "encoder_transformer": {"n_layer": 1, "n_head": 1, "head_dim": 8, "intermediate_size": 16},
    "quantizer_transformer": {
        "n_layer": 2,
        "n_head": 2,
        "head_dim": 12,
        "intermediate_size": 24,
        "window": 20,
    },
}


def random_tensors(config, device=CPU):
    """Random weights, with biases large enough that a misplaced one shows."""
    tensors = random_codec(tensor_shapes(config), Noise(0, device))
    return {name: value * 20 if name.endswith("bias") else value for name, value in tensors.items()}


def write_codec(folder, sizes, device=CPU):
    (folder / "codec.json").write_text(json.dumps(sizes))
    torch.save(random_tensors(CodecConfig.from_dict(sizes), device), folder / "codec.pth")
    return folder


@contextmanager
def tiles_for(capability):
    """`compiled_for`, with the tiles that such a card is served by."""
    shipped = tiles.shipped_table_path(divmod(capability, 10))
    with compiled_for(capability) as kernels, mock.patch.dict(tiles.table, clear=True):
        if shipped.exists():
            tiles.read(shipped)
        yield kernels


def random_codes(config, frames, rng):
    limits = np.array(config.codebook_sizes)[:, None]
    return rng.integers(limits, size=(config.codebooks, frames), dtype=np.int32)


def decode_whole(decoder, codes):
    stream = decoder.open()
    pending = decoder.launch([(stream, codes)])
    decoder.close(stream)
    return pending.samples()[0]


def decode_ragged(decoder, takes, rng, largest):
    """Decodes the takes side by side in random packets, collecting nothing until the end."""
    left = {decoder.open(): codes for codes in takes}
    pieces = {stream: [] for stream in left}
    launches = []
    while left:
        packets = []
        for stream in rng.permutation(list(left))[: rng.integers(len(left)) + 1].tolist():
            size = rng.integers(largest + 1)
            packets.append((stream, left[stream][:, :size]))
            left[stream] = left[stream][:, size:]
        launches.append((packets, decoder.launch(packets)))
        for stream in [stream for stream, codes in left.items() if not codes.size]:
            decoder.close(stream)
            del left[stream]
    for packets, pending in launches:
        for (stream, _), samples in zip(packets, pending.samples(), strict=True):
            pieces[stream].append(samples)
    return [np.concatenate(parts) for parts in pieces.values()]


def assert_same_samples(got, expected):
    """Float32 sums in another order can move a sample across a rounding boundary."""
    assert got.dtype == np.int16
    assert got.shape == expected.shape
    assert np.abs(got.astype(np.int32) - expected).max() <= 1
