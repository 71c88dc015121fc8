"""The parser and the loader against figures of `fishaudio/drama-3` at revision 78e5ab79."""

import hashlib
import json
import math
import re
from collections import Counter

import pytest
import torch

from sglang_drama3 import preflight
from sglang_drama3.errors import CheckpointError
from sglang_drama3.model import layout
from sglang_drama3.model.checkpoint import Checkpoint
from sglang_drama3.model.config import (
    AttentionConfig,
    DeltaNetConfig,
    ModelConfig,
    MoeConfig,
    TowerConfig,
)
from sglang_drama3.model.loader import assemble
from sglang_drama3.synthetic.sizes import SIZES, model_config

PUBLISHED = ModelConfig(
    width=2048,
    vocab_size=252288,
    eps=1e-6,
    full_attention=(False, False, False, True) * 10,
    attention=AttentionConfig(16, 2, 256, rotary_dim=64, rope_base=1e7, interleaved=False),
    deltanet=DeltaNetConfig(key_heads=16, value_heads=32, key_dim=128, value_dim=128, conv_width=4),
    moe=MoeConfig(experts=256, top_k=8, width=512, shared_width=512),
    tower=TowerConfig(4, 6144, 1e-6, AttentionConfig(16, 2, 256, 64, 1e7, interleaved=True)),
    codebooks=10,
    codebook_size=4096,
    backbone_codebooks=1,
    eos_token=248046,
    semantic_start=248099,
)
# Keys of the published tower that the synthetic config lacks. Several read like features that we
# refuse, or like sizes that we use.
TOWER_EXTRAS = {
    "tie_word_embeddings": True,
    "use_moe": False,
    "num_experts": 1,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 768,
    "audio_embed_dim": None,
    "audio_hidden_dim": 4096,
    "attention_qkv_bias": False,
    "attention_o_bias": False,
    "mtp_use_swa": False,
    "mtp_spec": {"attention_variant": "full_attention"},
    "window_size": None,
    "dtype": None,
}
NAMES, NAMES_SHA256 = 62245, "d179c02723415d2c3ea7fbcfb84311cea8a6c2df36295dbc0a6800c0a8690e5a"
# For each way that a name can end: how many tensors, and their shape.
CENSUS = {
    r"(embed_tokens|lm_head)\.weight": (2, [252288, 2048]),
    r"codebook_embeddings\.weight": (1, [40960, 2048]),
    r"(_embedding|heads\.\d)\.weight": (22, [4096, 2048]),
    r"(model\.norm|layernorm|[eh]norm|attention_norm|ffn_norm)\.weight": (146, [2048]),
    r"\.[qk]_norm\.weight": (46, [256]),
    r"(eh_proj|wo|o_proj|out_proj)\.weight": (66, [2048, 4096]),
    r"wqkv\.weight": (13, [9216, 2048]),
    r"w[13]\.weight": (26, [6144, 2048]),
    r"w2\.weight": (13, [2048, 6144]),
    r"(in_proj_qkv|q_proj)\.weight": (40, [8192, 2048]),
    r"[kv]_proj\.weight": (20, [512, 2048]),
    r"in_proj_z\.weight": (30, [4096, 2048]),
    r"in_proj_[ab]\.weight": (60, [32, 2048]),
    r"conv1d\.weight": (30, [8192, 1, 4]),
    r"(A_log|dt_bias)": (60, [32]),
    r"linear_attn\.norm\.weight": (30, [128]),
    r"mlp\.gate\.weight": (40, [256, 2048]),
    r"shared_expert_gate\.weight": (40, [1, 2048]),
    r"(gate|up)_proj\.weight": (20480 + 80, [512, 2048]),
    r"down_proj\.weight": (10240 + 40, [2048, 512]),
    r"(gate|up)_proj\.weight_scale_inv": (20480, [4, 16]),
    r"down_proj\.weight_scale_inv": (10240, [16, 4]),
}
SHARDS = 15
DTYPES = {"BF16": torch.bfloat16, "F32": torch.float32, "F8_E4M3": torch.float8_e4m3fn}


@pytest.fixture(scope="module")
def tensors():
    """Each name's published dtype and shape."""
    endings = list(CENSUS)
    ending = re.compile("|".join(f"(?P<n{i}>{each})$" for i, each in enumerate(endings)))
    found, counts = {}, Counter()
    for name in layout.tensor_shapes(PUBLISHED):
        key = endings[int(ending.search(name[-32:]).lastgroup[1:])]
        routed = "F32" if name.endswith("scale_inv") else "F8_E4M3"
        found[name] = (routed if ".experts." in name else "BF16", CENSUS[key][1])
        counts[key] += 1
    assert counts == {key: count for key, (count, _) in CENSUS.items()}
    return found


@pytest.fixture(scope="module")
def hollow(tensors, tmp_path_factory):
    """Shards with the published headers. Their 40 GB of data are holes, and take no room."""
    folder = tmp_path_factory.mktemp("hollow")
    shards = {name: f"model-{i % SHARDS}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(shards.values()):
        header, end = {}, 0
        for name in (name for name in tensors if shards[name] == shard):
            dtype, shape = tensors[name]
            start, end = end, end + math.prod(shape) * DTYPES[dtype].itemsize
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        with (folder / shard).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + end)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    yield folder
    for shard in folder.glob("*.safetensors"):  # or a copy of the folder would fill them in
        shard.unlink()


def published_config():
    config = model_config(SIZES["full"]) | {"fish_schema_version": 1}
    config["audio_decoder_config"] |= TOWER_EXTRAS
    return config


def test_the_config():
    assert ModelConfig.parse(published_config()) == PUBLISHED
    assert (PUBLISHED.semantic_end, PUBLISHED.tower_layers) == (252194, 13)


def test_the_int4_config_is_pointed_to_the_built_in_backend():
    int4 = {"quant_method": "drama3-int4", "bits": 4, "group_size": 128}
    with pytest.raises(CheckpointError, match=r"drama3-int4.*built-in backend.*DISABLE=1"):
        ModelConfig.parse(published_config() | {"quantization_config": int4})


def test_the_names():
    names = sorted(layout.tensor_shapes(PUBLISHED))
    assert len(names) == NAMES
    assert hashlib.sha256("\n".join(names).encode()).hexdigest() == NAMES_SHA256


@pytest.mark.slow
def test_the_shapes_and_dtypes_are_accepted(hollow):
    checkpoint = Checkpoint(hollow, PUBLISHED, torch.device("cpu"))
    assert checkpoint.read(layout.FINAL_NORM, torch.float32).shape == (2048,)


@pytest.mark.slow
def test_the_size_that_preflight_assumes(hollow):
    on_disk = preflight.weight_bytes(str(hollow))
    assert preflight.weight_bytes("fishaudio/drama-3") == pytest.approx(on_disk, rel=2e-3)


@pytest.mark.slow
def test_the_loader_packs_every_tensor(tensors):
    unread = set(tensors)

    class Shapes:
        def read(self, name, dtype, rows=slice(None)):
            unread.discard(name)
            return torch.empty(tensors[name][1], dtype=dtype, device="meta")[rows]

        def stack(self, names):
            unread.difference_update(names)
            dtype, shape = tensors[names[0]]
            return torch.empty(len(names), *shape, dtype=DTYPES[dtype], device="meta")

    weights = assemble(Shapes(), PUBLISHED, torch.device("meta"), torch.bfloat16, 16)
    assert not unread
    moe = weights.backbone[39].moe
    assert (moe.up.shape, moe.up.dtype) == ((256, 1024, 2048), torch.float8_e4m3fn)
    assert (moe.up_scale.shape, moe.down_scale.shape) == ((256, 8, 16), (256, 16, 4))
    assert weights.token_head.shape == (4112, 2048)
    assert [layer.head is not None for layer in weights.tower] == [False] * 4 + [True] * 9
