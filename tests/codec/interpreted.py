"""The kernels against their references. `test_kernels` runs this with TRITON_INTERPRET=1."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from drama3_kernels.codec import fast, frames, tiles
from drama3_kernels.codec.frames import Packet
from drama3_kernels.codec.layers import Attention, Conv, Signal
from drama3_kernels.codec.resampling import resample
from sglang_drama3.clips.recording import TAPS, Recording, kept_rates
from sglang_drama3.codec import clip_calls
from sglang_drama3.codec.checkpoint import CodecWeights
from sglang_drama3.codec.clip_sources import PLAN_FIELDS, ClipSources
from sglang_drama3.codec.config import CodecConfig
from sglang_drama3.codec.encoder_network import EncoderNetwork
from sglang_drama3.codec.network import DecoderNetwork
from sglang_drama3.errors import KernelMismatchError
from sglang_drama3.selfcheck.codec import CheckedOps, check_encoder_kernels, check_kernels
from tests.codec.helpers import CPU

# Padding frames hold NaN here, to show that it reaches no live one.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

LIVE, FRAMES, BANKS = 7, 9, frames.bank_count(3)
THIRDS = tiles.Tile(64, 96, 64, 4, 3, tma=True, tma_out=True)
SMALL_TILES = [tiles.FEW_OUTPUTS, tiles.FEW_ROWS, tiles.NORMED, tiles.HEAD, tiles.ANY_SIZE]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def network(odd_codec):
    return DecoderNetwork(CodecWeights.load(odd_codec, CPU), torch.float16)


def make_table(packets, size):
    table = np.empty((size, frames.CODES + len(packets[0].codes)), np.int32)
    frames.fill_table(table, packets)
    return torch.from_numpy(table)


def ragged_table():
    """An old stream's long packet, a new stream's single frame, and padding. Slot 1 is idle."""
    return make_table(
        [Packet(np.zeros((1, 6)), 9, 2, 5, 6), Packet(np.zeros((1, 1)), 0, 0, 0, 1)], FRAMES
    )


def signal(steps, channels):
    x = torch.randn(FRAMES * steps, channels).half()
    x[LIVE * steps :] = torch.nan
    return x


def history(layer):
    return torch.randn(BANKS, layer.reach, layer.channels).half()


def layer(channels, outputs, taps=1, **options):
    weight = torch.randn(outputs, taps * channels) * (taps * channels) ** -0.5
    snake = torch.rand(2, outputs) + 0.5
    return Conv("layer", weight.half(), torch.randn(outputs), taps, snake=snake, **options)


def test_every_layer_of_a_decoder_with_odd_sizes(network):
    assert 0 < check_kernels(network, 4, 3) < 5e-4


def test_every_layer_of_an_encoder_with_odd_sizes(odd_codec):
    network = EncoderNetwork(CodecWeights.load(odd_codec, CPU), torch.float16)
    assert 0 < check_encoder_kernels(network, 4, 3) < 5e-4


@pytest.mark.parametrize("tile", [*tiles.LADDER, *SMALL_TILES, tiles.NARROW, THIRDS], ids=str)
def test_a_convolution_with_each_tile(monkeypatch, tile):
    monkeypatch.setattr(tiles, "pick", lambda *_: tile)
    steps = tile.rows // 2  # so that tiles lie within a packet, across packets and in padding
    wide = layer(tile.depth, tile.columns + 8, taps=3, dilation=9)
    CheckedOps(LIVE, FRAMES).conv(wide, signal(steps, wide.channels), ragged_table(), history(wide))


@pytest.mark.parametrize("tile", [tiles.FEW_ROWS, tiles.SHALLOW, THIRDS], ids=str)
def test_a_scaled_linear_layer_with_a_residual(monkeypatch, tile):
    monkeypatch.setattr(tiles, "pick", lambda *_: tile)
    linear = layer(256, 128, scale=torch.randn(128), activation="gelu")
    CheckedOps(LIVE, FRAMES).conv(linear, signal(8, 256), ragged_table(), residual=signal(8, 128))


@pytest.mark.parametrize(
    "tile", [tiles.FEW_ROWS, tiles.NORMED, THIRDS._replace(tma_out=False)], ids=str
)
def test_a_normed_gated_layer(monkeypatch, tile):
    monkeypatch.setattr(tiles, "pick", lambda *_: tile)
    gated = replace(layer(256, 128, norm_eps=1e-5, activation="swiglu"), snake=None)
    x = signal(8, 256) * torch.logspace(-1, 2, FRAMES * 8).half()[:, None]
    CheckedOps(LIVE, FRAMES).conv(gated, x, ragged_table())


@pytest.mark.parametrize(("channels", "steps"), [(96, 128), (192, 64), (96, 24), (64, 128)])
def test_a_fused_residual_unit(channels, steps):
    wide = layer(channels, channels, taps=7, dilation=9, keep_plain=False)
    x = Signal(signal(steps, channels), signal(steps, channels))
    pointwise = layer(channels, channels)
    CheckedOps(LIVE, FRAMES).residual_unit(wide, pointwise, x, ragged_table(), history(wide))


@pytest.mark.parametrize("start", [0, 100, 128, 100_000])
@pytest.mark.parametrize("length", [1, frames.MAX_PACKET])
def test_attention_with_the_real_window(start, length):
    table = make_table([Packet(np.zeros((1, length)), start, 1, 0, 0)], length + 1)
    qkv, cache = torch.randn(length + 1, 3 * 2 * 64).half(), torch.randn(3, 2, 2, 128, 64).half()
    CheckedOps(length, length + 1).attend(qkv, torch.rand(length + 1, 2, 32), table, cache)


def test_attention_of_more_packets_than_programs():
    packets = [Packet(np.zeros((1, 1 + slot % 2)), slot, slot, 0, 0) for slot in range(18)]
    qkv, cache = torch.randn(29, 3 * 16).half(), torch.randn(18, 2, 1, 16, 16).half()
    CheckedOps(27, 29).attend(qkv, torch.rand(29, 2, 8), make_table(packets, 29), cache)


def product_of_like_rows(a, b, dtype):
    """For the interpreter's `tl.dot`: some CPUs' BLAS rounds a row by its place in the tile."""
    return np.einsum("ik,kj->ij", a, b, dtype=dtype)


@pytest.mark.parametrize("start", [0, 1000])
def test_a_clips_attention_does_not_depend_on_its_place_in_the_call(monkeypatch, start):
    monkeypatch.setattr(np, "matmul", product_of_like_rows)
    attention, steps = Attention("layer", torch.rand(8), window=100), 4
    clip, qkv = Packet(np.zeros((1, 21)), start, 1, 0, 0), torch.randn(21 * steps, 3 * 16).half()
    cache = torch.randn(2, 2, 1, 192, 16).half()
    if not start:
        cache[:] = torch.nan  # what an earlier clip left
    alone = fast.attend_clips(attention, qkv, make_table([clip], 21), cache.clone())
    table = make_table([Packet(np.zeros((1, 7)), 0, 0, 0, 0), clip], 30)
    qkv = torch.cat((qkv[: 7 * steps], qkv, qkv[: 2 * steps] * torch.nan))
    batched = CheckedOps(28, 30).attend_clips(attention, qkv, table, cache.nan_to_num())
    assert torch.equal(batched[7 * steps : 28 * steps], alone)


@pytest.mark.parametrize("rate", kept_rates(44_100))
def test_resampling_equals_soxr_in_every_part_of_a_call(monkeypatch, rate):
    monkeypatch.setattr(clip_calls, "MAX_FRAMES", 2)
    config, rng = CodecConfig(), np.random.default_rng(rate)
    noise = rng.uniform(-1.2, 1.2, 5000 * rate // 44_100).astype(np.float32)
    noise[: TAPS // 2] = 0  # soxr treats the very start apart
    clips = [Recording(noise, rate, 44_100), noise[-70:]]
    sources, calls = ClipSources(config), list(clip_calls.pack_clips(config, clips))
    assert [len(call) for call in calls] == [1, 2]
    for call in calls:
        source = np.full(sources.most_samples(2), np.nan, np.float32)
        plan = np.full((3, PLAN_FIELDS), 7, np.int32)
        sources.fill(source, plan, call)
        arrays = map(torch.from_numpy, (source, sources.filters, plan))
        got = resample(*arrays, config.samples_per_frame, torch.float32).numpy()
        np.testing.assert_allclose(got[:2], clip_calls.call_samples(config, call), 0, 2e-6)
        assert not got[2].any()


def test_embedding_clamps_codes_and_turns_late_frames(network):
    codes = np.tile([-3, 0, 19, 5000], (network.config.codebooks, 1))
    CheckedOps(4, 4).embed(network.books, make_table([Packet(codes, 100_000, 0, 0, 0)], 4))


@pytest.mark.parametrize(("spoiled", "message"), [(0, "its output"), (1, "its state")])
def test_the_start_up_check_names_a_wrong_kernel(network, monkeypatch, spoiled, message):
    def attend(*args, sound=fast.attend):
        out = sound(*args)
        (out, args[-1])[spoiled].mul_(1.01)
        return out

    monkeypatch.setattr(fast, "attend", attend)
    with pytest.raises(KernelMismatchError, match=f"attend: {message}"):
        check_kernels(network, 4, 3)
