"""A transformers configuration from a GGUF file's settings.

transformers' own reader drops those that it does not know, such as RoPE scaling. Here that is an
error.
"""

import math
from pathlib import Path
from typing import Any

import transformers

from qmill._checkpoint import Checkpoint
from qmill._text.stop_ids import read_stop_ids

_MAX_LAYERS = 4096
_MAX_SIZE = 1 << 24
_MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "gemma2": "gemma2",
    "gemma3": "gemma3_text",
}


class _Settings:
    """The entries under an architecture's name. Reading one removes it."""

    def __init__(self, path: Path, metadata: dict[str, Any], architecture: str) -> None:
        self._source = f"{path}: {architecture}."
        prefix = f"{architecture}."
        self._left = {
            k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)
        }

    def take(self, name: str, default: Any = ...) -> Any:
        value = self._left.pop(name, default)
        if value is ...:
            raise OSError(f"{self._source}{name} is missing")
        return value

    def size(self, name: str, default: Any = ..., least: int = 1, most: int = _MAX_SIZE) -> int:
        value = self.take(name, default)
        if type(value) is not int or not least <= value <= most:
            raise OSError(f"{self._source}{name} is {value!r}, and must be from {least} to {most}")
        return value

    def number(self, name: str, default: Any = ..., least: float = 1e-30) -> float:
        value = self.take(name, default)
        if type(value) not in (int, float) or not least <= value < math.inf:
            raise OSError(f"{self._source}{name} is {value!r}, and must be at least {least:g}")
        return float(value)

    def only(self, name: str, *implemented: object) -> Any:
        """The first of `implemented` is the default."""
        value = self.take(name, implemented[0])
        if value not in implemented:
            raise ValueError(f"{self._source}{name} is {value!r}, which is not implemented")
        return value

    def finish(self) -> None:
        for name in self._left:
            raise ValueError(f"{self._source}{name} is a setting that is not implemented")


def config_of(path: Path, checkpoint: Checkpoint) -> transformers.PretrainedConfig:
    metadata = checkpoint.metadata
    architecture = str(metadata.get("general.architecture"))
    if architecture not in _MODEL_TYPES:
        raise ValueError(
            f"{path}: the architecture {architecture!r} is not implemented for transformers "
            f"(there are {', '.join(_MODEL_TYPES)})"
        )
    shapes = {tensor.name: tensor.shape for tensor in checkpoint.tensors}
    if "token_embd.weight" not in shapes:
        raise OSError(f"{path} has no tensor token_embd.weight")

    settings = _Settings(path, metadata, architecture)
    hidden, heads = settings.size("embedding_length"), settings.size("attention.head_count")
    head_dim = settings.size("attention.key_length", hidden // heads)
    settings.only("attention.value_length", head_dim)
    settings.only("rope.dimension_count", head_dim)
    settings.only("attention.causal", True)
    fields = {
        "vocab_size": settings.only("vocab_size", shapes["token_embd.weight"][0]),
        "hidden_size": hidden,
        "intermediate_size": settings.size("feed_forward_length"),
        "num_hidden_layers": settings.size("block_count", most=_MAX_LAYERS),
        "num_attention_heads": heads,
        "num_key_value_heads": settings.size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": settings.size("context_length"),
        "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(settings),
        "tie_word_embeddings": "output.weight" not in shapes,
        "bos_token_id": metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": sorted(read_stop_ids(path)) or None,
    }

    model_type = _MODEL_TYPES[architecture]
    if architecture == "qwen3moe":
        fields["moe_intermediate_size"] = settings.size("expert_feed_forward_length")
        fields |= _experts(settings, "num_experts") | {"norm_topk_prob": True}
    elif architecture == "llama" and "blk.0.ffn_gate_inp.weight" in shapes:
        model_type = "mixtral"
        fields |= _experts(settings, "num_local_experts")
    elif architecture.startswith("gemma"):
        fields |= _gemma(settings, architecture == "gemma2", fields)
    elif architecture == "llama":
        fields["attention_bias"] = "blk.0.attn_q.bias" in shapes
    settings.only("expert_count", 0)
    settings.only("expert_used_count", 0)
    settings.finish()
    _Settings(path, metadata, "prism.hadamard").finish()  # The weights would be stored rotated.
    return transformers.AutoConfig.for_model(model_type, **fields)


def _experts(settings: _Settings, count_field: str) -> dict[str, Any]:
    count = settings.size("expert_count")
    used = settings.size("expert_used_count", most=count)
    return {count_field: count, "num_experts_per_tok": used}


def _gemma(settings: _Settings, second: bool, common: dict[str, Any]) -> dict[str, Any]:
    """What Gemma 2, or else 3, has beyond the `common` fields."""
    layers = common["num_hidden_layers"]
    window = settings.size("attention.sliding_window", 4096 if second else 0, least=0)
    period = settings.size("attention.sliding_window_pattern", 2 if second else 6)
    # GGUF does not state the scores' scale. It is unusual in the 27B model, of this many layers.
    is_27b = layers == (46 if second else 62)
    fields = {
        "sliding_window": window or common["max_position_embeddings"],
        "layer_types": [
            "sliding_attention" if window and (layer + 1) % period else "full_attention"
            for layer in range(layers)
        ],
        "query_pre_attn_scalar": (
            common["hidden_size"] // common["num_attention_heads"] if is_27b else common["head_dim"]
        ),
        "final_logit_softcapping": _cap(settings, "final_logit_softcapping", 30 if second else 0),
    }
    if second:
        return fields | {"attn_logit_softcapping": _cap(settings, "attn_logit_softcapping", 50)}
    settings.only("attn_logit_softcapping", 0)
    local = {"rope_type": "default", "rope_theta": settings.number("rope.freq_base_swa", 1e4)}
    rope = {"full_attention": common["rope_parameters"], "sliding_attention": local}
    return fields | {"rope_parameters": rope}


def _cap(settings: _Settings, name: str, default: float) -> float | None:
    return settings.number(name, default, least=0) or None


def _rope(settings: _Settings) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": settings.number("rope.freq_base", 1e4)}
    kind = settings.only("rope.scaling.type", "linear", "none", "yarn")
    factor = settings.number("rope.scaling.factor", 0, least=0)
    original = settings.size("rope.scaling.original_context_length", 0, least=0)
    settings.take("rope.scaling.finetuned", None)
    if kind != "none" and factor not in (0, 1):
        rope |= {"rope_type": kind, "factor": factor}
        if kind == "yarn" and original:
            rope["original_max_position_embeddings"] = original
    return rope
