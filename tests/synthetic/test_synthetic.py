"""Synthetic checkpoints: the layout, and the behaviour that tests and benchmarks count on."""

import json
import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from sglang_drama3.codec.config import CodecConfig
from sglang_drama3.codec.decoder import StreamDecoder
from sglang_drama3.codec.encoder import Encoder
from sglang_drama3.engine.core import Engine
from sglang_drama3.engine.plan import EngineOptions, Prefill, StepPlan
from sglang_drama3.model import layout
from sglang_drama3.model.config import ModelConfig
from sglang_drama3.synthetic import write_checkpoint
from sglang_drama3.synthetic.sizes import SIZES, model_config
from sglang_drama3.synthetic.tokenizer import build_tokenizer
from sglang_drama3.takes import Sampling

CPU = torch.device("cpu")
FULL = SIZES["full"]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def take_lengths(folder, samplings, cap):
    """Frames before end-of-speech for each sampling, all in one batch."""
    engine = Engine(folder, CPU, EngineOptions(max_running=8, context=256, snapshots=0), 128)
    slots = np.arange(1, len(samplings) + 1, dtype=np.int32)
    rows = np.zeros((8, 11), np.int32)
    rows[:, 0] = np.arange(40, 48)
    pages = 1 + np.arange(len(slots) * 64, dtype=np.int32).reshape(-1, 64)
    prefills = [
        Prefill(int(slot), rows, 0, 8, pages[slot - 1, :8], sampling)
        for slot, sampling in zip(slots, samplings, strict=True)
    ]
    plans = [StepPlan(prefills=tuple(prefills))]
    plans += [StepPlan(slots, np.full_like(slots, at), pages[:, at]) for at in range(8, 7 + cap)]
    ended = np.array(
        [engine.launch(plan).rows()[:, 0] == engine.config.eos_token for plan in plans]
    )
    return np.where(ended.any(0), ended.argmax(0), cap)


def test_the_seed_alone_decides_the_bytes(checkpoint, tmp_path):
    assert contents(write_checkpoint(tmp_path / "same")) == contents(checkpoint)
    other = contents(write_checkpoint(tmp_path / "other", seed=1))
    assert other["codec.pth"] != contents(checkpoint)["codec.pth"]


def test_a_folder_in_use_is_never_overwritten(tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(FileExistsError):
        write_checkpoint(tmp_path)
    assert contents(tmp_path) == {"config.json": b"mine"}


def test_tensors_have_the_real_names_shapes_and_dtypes(checkpoint):
    index = json.loads((checkpoint / "model.safetensors.index.json").read_text())["weight_map"]
    shards = {file: load_file(checkpoint / file) for file in set(index.values())}
    tensors = {name: shards[file][name] for name, file in index.items()}
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    assert shapes == layout.tensor_shapes(ModelConfig.load(checkpoint))
    for name, tensor in tensors.items():
        other = torch.float32 if name.endswith("_scale_inv") else torch.bfloat16
        assert tensor.dtype == (torch.float8_e4m3fn if layout.is_fp8(name) else other), name


def test_tiny_takes_end_by_themselves_at_a_steady_length(checkpoint):
    greedy = Sampling(top_k=1, repetition_aware=False)
    lengths = take_lengths(checkpoint, [greedy, *(Sampling(seed=n) for n in range(5))], cap=32)
    assert ((lengths >= 18) & (lengths <= 30)).all(), lengths


def test_endless_takes_run_to_the_cap(tmp_path):
    folder = write_checkpoint(tmp_path, "tiny-endless")
    assert (
        take_lengths(folder, [Sampling(seed=n, top_p=1.0) for n in range(3)], cap=36) == 36
    ).all()


def test_every_frame_is_far_louder_than_the_silence_threshold(checkpoint):
    sizes = np.array(CodecConfig.load(checkpoint).codebook_sizes)[:, None]
    codes = np.random.default_rng(0).integers(sizes, size=(10, 12)).astype(np.int32)
    decoder = StreamDecoder(checkpoint, CPU, 1)
    frames = decoder.launch([(decoder.open(), codes)]).samples()[0].reshape(12, -1) / 32768
    loudness = 10 * np.log10((frames**2).mean(1))
    assert ((loudness > -38) & (loudness < -12)).all(), loudness
    assert abs(frames.mean()) < 0.02


def test_different_clips_get_different_codes(checkpoint):
    encoder, time = Encoder(checkpoint, CPU), np.arange(8 * 2048, dtype=np.float32) / 44100
    low, high = (encoder.encode(0.2 * np.sin(2 * np.pi * hz * time)) for hz in (220, 330))
    assert (low != high).mean() > 0.3


def test_the_full_size_has_the_real_config_and_bytes(request):
    config = ModelConfig.parse(model_config(FULL))
    shapes = layout.tensor_shapes(config)
    size = sum(
        math.prod(shape) * (1 if layout.is_fp8(name) else 2) for name, shape in shapes.items()
    )
    assert round(size / 1e9, 1) == 39.6
    assert config == ModelConfig.load(request.getfixturevalue("tiny").parent)


def test_the_full_tokenizer_has_the_real_ids_and_one_token_a_word():
    text = "<|im_end|><|voice|><|speaker:0|> w7 w199999<|semantic:0|><|semantic:4095|>"
    ids = build_tokenizer(FULL).encode(text).ids
    assert ids == [248046, 248081, 248083, 7, 199999, 248099, 252194]


@pytest.mark.slow
def test_the_built_in_backend_accepts_the_full_config():
    from sglang_omni.models.fishaudio_drama3.hf_config import FishOmniConfig

    config = FishOmniConfig.from_dict(model_config(FULL))
    assert config.text_config.full_attention_interval == 4
    assert config.text_config.tower_layer_count == 13
