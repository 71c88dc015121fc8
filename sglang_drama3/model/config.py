"""The checkpoint's `config.json`, checked and reduced to the sizes that we use. No torch."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sglang_drama3.errors import CheckpointError
from sglang_drama3.preflight import INT4_METHOD, USE_BUILT_IN

FP8_BLOCK = 128
_MAX_CODEBOOKS = 31  # a slot's header holds a row of 32
_REQUIRED = object()


@dataclass(frozen=True, slots=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int
    rope_base: float
    interleaved: bool  # rope pairs adjacent channels, not the two halves


@dataclass(frozen=True, slots=True)
class DeltaNetConfig:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def conv_channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True, slots=True)
class MoeConfig:
    experts: int
    top_k: int
    width: int
    shared_width: int


@dataclass(frozen=True, slots=True)
class TowerConfig:
    shared_layers: int
    ffn_width: int
    eps: float
    attention: AttentionConfig


@dataclass(frozen=True, slots=True)
class ModelConfig:
    width: int
    vocab_size: int
    eps: float
    full_attention: tuple[bool, ...]  # one a backbone layer; False is Gated DeltaNet
    attention: AttentionConfig
    deltanet: DeltaNetConfig
    moe: MoeConfig
    tower: TowerConfig
    codebooks: int
    codebook_size: int  # rows of every table and head; the codec may take fewer
    backbone_codebooks: int  # codes after c0 that the backbone reads
    eos_token: int
    semantic_start: int

    @property
    def semantic_end(self) -> int:
        """The last token of the band."""
        return self.semantic_start + self.codebook_size - 1

    @property
    def tower_layers(self) -> int:
        return self.tower.shared_layers + self.codebooks - 1

    @classmethod
    def load(cls, folder: Path) -> "ModelConfig":
        path = folder / "config.json"
        try:
            raw = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise CheckpointError(f"cannot read {path}: {error}") from error
        return cls.parse(raw)

    @classmethod
    def parse(cls, raw: dict[str, Any]) -> "ModelConfig":
        root = _Section(raw, "")
        text, tower = root.section("text_config"), root.section("audio_decoder_config")
        _refuse_unsupported(root, text, tower)
        rope = text.section("rope_parameters")
        config = cls(
            width=text.size("hidden_size"),
            vocab_size=text.size("vocab_size"),
            eps=text.number("rms_norm_eps"),
            full_attention=_layer_types(text),
            attention=AttentionConfig(
                heads=text.size("num_attention_heads"),
                kv_heads=text.size("num_key_value_heads"),
                head_dim=text.size("head_dim"),
                rotary_dim=int(text.size("head_dim") * rope.number("partial_rotary_factor")),
                rope_base=rope.number("rope_theta"),
                interleaved=bool(text.get("rotary_interleaved", False)),
            ),
            deltanet=DeltaNetConfig(
                key_heads=text.size("linear_num_key_heads"),
                value_heads=text.size("linear_num_value_heads"),
                key_dim=text.size("linear_key_head_dim"),
                value_dim=text.size("linear_value_head_dim"),
                conv_width=text.size("linear_conv_kernel_dim"),
            ),
            moe=MoeConfig(
                experts=text.size("num_experts"),
                top_k=text.size("num_experts_per_tok"),
                width=text.size("moe_intermediate_size"),
                shared_width=text.size("shared_expert_intermediate_size"),
            ),
            tower=TowerConfig(
                shared_layers=tower.size("shared_enrichment_layers"),
                ffn_width=tower.size("intermediate_size"),
                eps=tower.number("norm_eps"),
                attention=AttentionConfig(
                    heads=tower.size("n_head"),
                    kv_heads=tower.size("n_local_heads"),
                    head_dim=tower.size("head_dim"),
                    rotary_dim=int(tower.size("head_dim") * tower.number("rotary_percent")),
                    rope_base=tower.number("rope_base"),
                    interleaved=bool(tower.get("rotary_interleaved", True)),
                ),
            ),
            codebooks=tower.size("num_codebooks"),
            codebook_size=tower.size("vocab_size"),
            backbone_codebooks=tower.size("vq_backbone_codebooks"),
            eos_token=root.size("eos_token_id"),
            semantic_start=root.size("semantic_start_token_id"),
        )
        root.expect("semantic_end_token_id", config.semantic_end, _REQUIRED)
        tower.expect("dim", config.width, _REQUIRED)
        tower.expect("text_dim", config.width)
        text.expect("num_hidden_layers", len(config.full_attention))
        _refuse_contradictions(config)
        return config


class _Section:
    """One JSON object of the config, whose errors name the dotted key."""

    def __init__(self, values: Any, prefix: str) -> None:
        if not isinstance(values, dict):
            raise CheckpointError(f"config.json: {prefix.rstrip('.') or 'it'} must be an object")
        self._values, self._prefix = values, prefix

    def error(self, key: str, problem: str) -> CheckpointError:
        return CheckpointError(f"config.json: {self._prefix}{key} {problem}")

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        value = self._values.get(key, default)
        if value is _REQUIRED:
            raise self.error(key, "is missing")
        return value

    def section(self, key: str) -> "_Section":
        return _Section(self.get(key), f"{self._prefix}{key}.")

    def size(self, key: str) -> int:
        value = self.get(key)
        if type(value) is not int or value < 1:
            raise self.error(key, f"must be a positive integer, not {value!r}")
        return value

    def number(self, key: str) -> float:
        value = self.get(key)
        if type(value) not in (int, float) or not value > 0:
            raise self.error(key, f"must be a positive number, not {value!r}")
        return float(value)

    def expect(self, key: str, supported: Any, *default: Any) -> None:
        """Refuses any other value. An absent key passes unless `default` says otherwise."""
        value = self.get(key, *(default or (supported,)))
        if value != supported:
            raise self.error(key, f"is {value!r}, but only {supported!r} is supported")


def _layer_types(text: _Section) -> tuple[bool, ...]:
    kinds = text.get("layer_types")
    known = ("full_attention", "linear_attention")
    if not isinstance(kinds, list) or not kinds or any(kind not in known for kind in kinds):
        raise text.error("layer_types", f"must be a list of {known[0]!r} and {known[1]!r}")
    return tuple(kind == "full_attention" for kind in kinds)


def _refuse_contradictions(config: ModelConfig) -> None:
    def require(holds: bool, key: str, demand: str) -> None:
        if not holds:
            raise CheckpointError(f"config.json: {key} must {demand}")

    text, tower, net, eos = "text_config", "audio_decoder_config", config.deltanet, config.eos_token
    require(config.semantic_end < config.vocab_size, f"{text}.vocab_size", "cover every token")
    in_band = config.semantic_start <= eos <= config.semantic_end
    require(eos < config.vocab_size and not in_band, "eos_token_id", "be a text token")
    enough = config.moe.top_k <= config.moe.experts
    require(enough, f"{text}.num_experts_per_tok", "not exceed num_experts")
    grouped = net.value_heads % net.key_heads == 0
    require(grouped, f"{text}.linear_num_value_heads", "be a multiple of the key heads")
    for kind, section, kv_heads, rotary in (
        (config.attention, text, "num_key_value_heads", "rope_parameters.partial_rotary_factor"),
        (config.tower.attention, tower, "n_local_heads", "rotary_percent"),
    ):
        require(kind.heads % kind.kv_heads == 0, f"{section}.{kv_heads}", "divide the heads")
        paired = kind.rotary_dim in range(2, kind.head_dim + 1, 2)
        require(paired, f"{section}.{rotary}", "turn an even number of a head's channels")
    books = config.codebooks
    require(books <= _MAX_CODEBOOKS, f"{tower}.num_codebooks", f"be at most {_MAX_CODEBOOKS}")
    require(
        config.backbone_codebooks < books, f"{tower}.vq_backbone_codebooks", f"be below {books}"
    )


def _refuse_unsupported(root: _Section, text: _Section, tower: _Section) -> None:
    root.expect("model_type", "fish_omni", _REQUIRED)
    root.expect("speech_template_version", "reference-bracket-v1", _REQUIRED)
    root.expect("audio_encoder_config", None)
    quantization = root.section("quantization_config")
    if quantization.get("quant_method") == INT4_METHOD:
        problem = f"is {INT4_METHOD!r}, and sglang-drama3 serves only FP8. {USE_BUILT_IN}"
        raise quantization.error("quant_method", problem)
    quantization.expect("quant_method", "bsgemm-moe", _REQUIRED)
    quantization.expect("weight_block_size", [FP8_BLOCK, FP8_BLOCK])
    text.section("rope_parameters").expect("rope_type", "default")
    text.expect("rope_scaling", None)
    text.expect("hidden_act", "silu")
    text.expect("attention_bias", False)
    text.expect("tie_word_embeddings", False)
    for key in ("attn_output_gate", "use_qk_norm", "shared_expert_gate", "norm_topk_prob"):
        text.expect(key, True)
    for section in (text, tower):
        section.expect("layernorm_zero_centered_gamma", True)
    tower.expect("decoder_type", "codebook_mtp_shared")
    tower.expect("vq_feature_placement", "backbone_partial")
    tower.expect("vq_feature_scope", "all_vq")
    tower.expect("attention_output_gate", True)
    for key in ("attention_qkv_bias", "attention_o_bias", "mtp_use_swa", "use_moe"):
        tower.expect(key, False)
