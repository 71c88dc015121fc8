"""Our codec against the copy of Fish's in SGLang-Omni, built from its config at small widths.

That copy takes a few layers from descript-audio-codec, whose pins conflict with SGLang's.
transformers' port of the same layers stands in for them.
"""

import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from sglang_drama3.codec.decoder import StreamDecoder
from sglang_drama3.codec.encoder import Encoder
from tests.codec.helpers import decode_ragged, random_codes, write_codec

pytestmark = [
    pytest.mark.slow,  # the libraries take long to import
    pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning"),
]

FISH = "sglang_omni.models.fishaudio_s2_pro.fish_speech"
FRAMES = 135  # past the attention windows
# Only widths differ from the real codec. Strides, windows, depths and rope are our defaults on our
# side, and their config's on theirs.
NARROW = {"n_head": 1, "intermediate_size": 192}
SIZES = {
    "encoder_dim": 4,
    "latent_dim": 64,
    "decoder_dim": 64,
    "encoder_transformer": NARROW,
    "quantizer_transformer": NARROW,
}


def descript_modules():
    from transformers.models.dac import modeling_dac as port

    def quantizer(input_dim, **sizes):
        made = port.DacResidualVectorQuantizer(SimpleNamespace(hidden_size=input_dim, **sizes))
        made.codebook_size = sizes["codebook_size"]
        for each in made.quantizers:
            torch.nn.utils.weight_norm(each.in_proj)
            torch.nn.utils.weight_norm(each.out_proj)
        return made

    layers = SimpleNamespace(
        BaseModel=torch.nn.Module,
        CodecMixin=type("CodecMixin", (), {"get_delay": lambda _: 0}),
        Snake1d=port.Snake1d,
        WNConv1d=None,  # a causal codec has neither
        WNConvTranspose1d=None,
        VectorQuantize=port.DacVectorQuantize,
        ResidualVectorQuantize=quantizer,
    )
    names = ("audiotools.ml", "dac.model.base", "dac.nn.layers", "dac.nn.quantize")
    return dict.fromkeys(names, layers)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_codec(tmp_path_factory.mktemp("codec"), SIZES)


@pytest.fixture(scope="module")
def theirs(folder):
    from hydra.utils import instantiate
    from omegaconf import OmegaConf

    config = OmegaConf.load(
        Path(import_module(FISH).__file__).parent / "configs/modded_dac_vq.yaml"
    )
    config.encoder_dim, config.decoder_dim, config.quantizer.input_dim = 4, 64, 64
    for module in (config.quantizer.pre_module, config.quantizer.post_module):
        module.input_dim = 64
        module.config.update(NARROW, dim=64)
    with pytest.MonkeyPatch.context() as patch:
        for name, module in descript_modules().items():
            patch.setitem(sys.modules, name, module)
        codec = instantiate(config)
    codec.load_state_dict(torch.load(folder / "codec.pth"))
    return codec.eval().requires_grad_(False)


def test_streamed_audio_is_their_whole_decode(folder, theirs):
    decoder, rng = StreamDecoder(folder, "cpu", 1), np.random.default_rng(0)
    codes = random_codes(decoder.config, FRAMES, rng)
    expected = theirs.from_indices(torch.from_numpy(codes).long()[None])[0, 0]
    assert expected.std() > 0.05
    (samples,) = decode_ragged(decoder, [codes], rng, 40)
    np.testing.assert_allclose(samples / 32767, expected, 0, 1e-4)


def test_a_clip_gets_their_codes(folder, theirs):
    clip = np.random.default_rng(0).normal(0, 0.2, FRAMES * 2048 - 700).astype(np.float32)
    expected, _ = theirs.encode(torch.from_numpy(clip)[None])
    assert len(expected[0, 0].unique()) > 10
    same = Encoder(folder, "cpu").encode(clip) == expected[0].numpy()
    assert same.all(0).mean() > 0.98  # a near tie may go either way, and the rest of its frame too
