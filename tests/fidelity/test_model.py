"""Our model against transformers' backbone under SGLang-Omni's tower. Neither shares our code."""

import inspect
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from drama3_kernels import reference
from sglang_drama3.probes.dummy_step import random_rows
from sglang_drama3.probes.forcing import forced_logits
from tests.model.checkpoints import load, random_tensors, small_config, write

pytestmark = pytest.mark.slow  # the libraries take long to import

PROMPT_ROWS, FRAMES = 70, 12  # past a DeltaNet segment, and past its deferred updates
FLOAT32 = {"rtol": 0, "atol": 2e-4}
# Experts of 2 by 2 FP8 blocks, and the real number of codebooks.
SIZES = {
    "text_config.hidden_size": 256,
    "text_config.moe_intermediate_size": 256,
    "text_config.num_experts": 5,
    "text_config.max_position_embeddings": 128,
    "audio_decoder_config.dim": 256,
    "audio_decoder_config.text_dim": 256,
    "audio_decoder_config.n_layer": 2,
    "audio_decoder_config.shared_enrichment_layers": 2,
    "audio_decoder_config.num_codebooks": 10,
}


def their_backbone(text_config, tensors, patch):
    from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as qwen

    # With FLA installed these lead to its GPU kernels, and to plain torch only once unwrapped.
    for name in ("torch_chunk_gated_delta_rule", "causal_conv1d_fn"):
        patch.setattr(qwen, name, inspect.unwrap(getattr(qwen, name)))

    def experts(layer, product):
        for expert in range(text_config["num_experts"]):
            name = f"model.language_model.layers.{layer}.mlp.experts.{expert}.{product}_proj.weight"
            yield tensors[name].float() * tensors[f"{name}_scale_inv"].kron(torch.ones(128, 128))

    state = {
        name.removeprefix("model.language_model."): tensor
        for name, tensor in tensors.items()
        if name.startswith("model.") and ".experts." not in name
    }
    for layer in range(text_config["num_hidden_layers"]):
        gate, up, down = (torch.stack([*experts(layer, each)]) for each in ("gate", "up", "down"))
        state[f"layers.{layer}.mlp.experts.gate_up_proj"] = torch.cat([gate, up], 1)
        state[f"layers.{layer}.mlp.experts.down_proj"] = down
    sizes = dict(text_config)
    del sizes["model_type"], sizes["mlp_layer_types"]  # Fish's names for them differ
    backbone = qwen.Qwen3_5MoeTextModel(qwen.Qwen3_5MoeTextConfig(**sizes))
    backbone.load_state_dict(state)
    return backbone.float().eval()


def their_tower(config, tensors):
    from sglang_omni.models.fishaudio_drama3 import audio_decoder, hf_config, weights

    tower = audio_decoder.AudioDecoder(hf_config.FishOmniConfig(**config))
    own = [each for each in tensors.items() if weights.checkpoint_part(each[0]) != "backbone"]
    weights.load_audio_decoder_weights(tower, own)
    for module in tower.modules():  # SGLang would otherwise pick a kernel for the platform
        if hasattr(module, "forward_native"):
            module.forward = module.forward_native
    return tower


def their_code_logits(tower, hidden, rows):
    def attend(_, *qkv):
        size = tower.shared_layers[0].self_attn.head_dim
        q, k, v = (each.unflatten(1, (-1, size)).transpose(0, 1) for each in qkv)
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return out.transpose(0, 1).flatten(1)

    outputs = []
    for layer in tower.residual_layers:
        layer.register_forward_hook(lambda _, __, output: outputs.append(output))
    tower.prefill(hidden, torch.arange(len(hidden)), rows[:-1], rows[1:], attend)
    return torch.stack([head(x) for head, x in zip(tower.codebook_heads, outputs, strict=True)], 1)


@pytest.fixture(scope="module")
def logits(tmp_path_factory):
    """Ours come from a prefill and decode steps, and theirs from one pass."""
    config = small_config(SIZES)
    tensors = random_tensors(config)
    weights = load(write(tmp_path_factory.mktemp("fidelity"), config, tensors))
    rng = np.random.default_rng(0)
    prompt = random_rows(rng, PROMPT_ROWS, weights.embeddings, audio=0.5)
    take = random_rows(rng, FRAMES, weights.embeddings, audio=1.0)
    ours = forced_logits(reference, weights, [prompt], take[None])

    rows = torch.from_numpy(np.concatenate([prompt, take])).long()
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        backbone = their_backbone(config["text_config"], tensors, patch)
        tower = their_tower(config, tensors)
        inputs = tower.embed_backbone(rows[:-1], backbone.embed_tokens(rows[:-1, 0]))
        hidden = backbone(inputs_embeds=inputs[None], use_cache=False).last_hidden_state[0]
        token = F.linear(hidden, tensors["lm_head.weight"].float()[tower.main_token_candidate_ids])
        codes = their_code_logits(tower, hidden, rows)
    return SimpleNamespace(
        token=(ours.token[0], token[-FRAMES:]), codes=(ours.codes[0], codes[-FRAMES:])
    )


@pytest.mark.parametrize("head", ["token", "codes"])
def test_the_logits_are_theirs(logits, head):
    ours, theirs = getattr(logits, head)
    assert theirs.std() > 0.5
    torch.testing.assert_close(ours, theirs, **FLOAT32)
