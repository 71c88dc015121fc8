"""Every size comes from the checkpoint's config."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from drama3_kernels import reference
from sglang_drama3.probes.dummy_step import random_rows
from sglang_drama3.probes.forcing import forced_logits
from tests.model.checkpoints import load, random_tensors, small_config, write
from tests.model.plain import plain_logits

FLOAT32 = {"rtol": 0, "atol": 2e-4}
TEXT, TOWER = "text_config.", "audio_decoder_config."
VARIANTS = {
    "odd backbone": {
        f"{TEXT}hidden_size": 384,
        f"{TOWER}dim": 384,
        f"{TOWER}text_dim": 384,
        f"{TEXT}num_attention_heads": 3,
        f"{TEXT}num_key_value_heads": 1,
        f"{TEXT}head_dim": 24,
        f"{TEXT}rope_parameters.partial_rotary_factor": 0.5,
        f"{TEXT}rope_parameters.rope_theta": 100,
        f"{TEXT}rotary_interleaved": True,
        f"{TEXT}rms_norm_eps": 0.01,
        f"{TEXT}num_experts": 5,
        f"{TEXT}num_experts_per_tok": 3,
        f"{TEXT}moe_intermediate_size": 256,
        f"{TEXT}shared_expert_intermediate_size": 40,
    },
    "odd DeltaNet, and no attention": {
        f"{TEXT}layer_types": ["linear_attention"] * 2,
        f"{TEXT}linear_num_key_heads": 2,
        f"{TEXT}linear_num_value_heads": 6,
        f"{TEXT}linear_key_head_dim": 12,
        f"{TEXT}linear_value_head_dim": 20,
        f"{TEXT}linear_conv_kernel_dim": 3,
    },
    "odd tower, and no DeltaNet": {
        f"{TEXT}layer_types": ["full_attention"] * 2,
        f"{TOWER}num_codebooks": 6,
        f"{TOWER}vq_backbone_codebooks": 3,
        f"{TOWER}shared_enrichment_layers": 3,
        f"{TOWER}n_head": 3,
        f"{TOWER}n_local_heads": 3,
        f"{TOWER}head_dim": 16,
        f"{TOWER}rotary_percent": 1,
        f"{TOWER}rope_base": 500,
        f"{TOWER}rotary_interleaved": False,
        f"{TOWER}norm_eps": 0.02,
        f"{TOWER}intermediate_size": 72,
    },
    "a backbone that hears every code": {f"{TOWER}vq_backbone_codebooks": 2},
}


def test_the_oracle_matches_the_golden_data(tiny, golden):
    data = load_file(golden / "model.safetensors")
    rows = torch.cat([data["one_reference.prompt_rows"], data["one_reference.forced_frames"]])
    token, codes = plain_logits(tiny, rows)
    torch.testing.assert_close(token[-12:], data["one_reference.main_logits"][:12], **FLOAT32)
    torch.testing.assert_close(codes[-12:], data["one_reference.code_logits"], **FLOAT32)


@pytest.mark.parametrize("name", VARIANTS)
def test_other_sizes_match_the_oracle(tmp_path, name):
    config = small_config(VARIANTS[name])
    weights, rng = load(write(tmp_path, config, random_tensors(config))), np.random.default_rng(0)
    prompt = random_rows(rng, 70, weights.embeddings, 0.5)
    prompt[7] = 0
    prompt[7, 0] = config["semantic_end_token_id"] + 1  # text, although above the band
    frames = random_rows(rng, 5, weights.embeddings, 1)
    got = forced_logits(reference, weights, [prompt], frames[None])
    token, codes = plain_logits(tmp_path, np.concatenate([prompt, frames]))
    torch.testing.assert_close(got.token[0], token[-5:], **FLOAT32)
    torch.testing.assert_close(got.codes[0], codes[-5:], **FLOAT32)
