"""A transformers configuration from a GGUF file's settings.

transformers' own reader drops those that it does not know, such as RoPE scaling. Here that is an
error.
"""

from pathlib import Path
from typing import Any, NoReturn

import transformers

from qmill._checkpoint import Checkpoint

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

    def only(self, name: str, *implemented: object) -> Any:
        """The first of `implemented` is the default."""
        value = self.take(name, implemented[0])
        if value not in implemented:
            self.refuse(name, value)
        return value

    def refuse(self, name: str, value: object) -> NoReturn:
        raise ValueError(f"{self._source}{name} is {value!r}, which is not implemented")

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
    hidden, heads = settings.take("embedding_length"), settings.take("attention.head_count")
    head_dim = settings.take("attention.key_length", hidden // heads)
    settings.only("attention.value_length", head_dim)
    settings.only("rope.dimension_count", head_dim)
    fields = {
        "vocab_size": settings.only("vocab_size", shapes["token_embd.weight"][0]),
        "hidden_size": hidden,
        "intermediate_size": settings.take("feed_forward_length"),
        "num_hidden_layers": settings.take("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": settings.take("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": settings.take("context_length"),
        "rms_norm_eps": settings.take("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(settings),
        "tie_word_embeddings": "output.weight" not in shapes,
        "bos_token_id": metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": _stop_ids(metadata),
    }

    model_type = _MODEL_TYPES[architecture]
    experts, used = settings.take("expert_count", 0), settings.take("expert_used_count", 0)
    if architecture == "qwen3moe":
        fields["moe_intermediate_size"] = settings.take("expert_feed_forward_length")
        fields |= {"num_experts": experts, "num_experts_per_tok": used, "norm_topk_prob": True}
    elif architecture.startswith("gemma"):
        fields |= _gemma(settings, architecture == "gemma2", fields)
    elif experts:
        model_type = "mixtral"
        fields |= {"num_local_experts": experts, "num_experts_per_tok": used}
    elif architecture == "llama":
        fields["attention_bias"] = "blk.0.attn_q.bias" in shapes
    settings.finish()
    return transformers.AutoConfig.for_model(model_type, **fields)


def _gemma(settings: _Settings, second: bool, common: dict[str, Any]) -> dict[str, Any]:
    """What Gemma 2, or else 3, has beyond the `common` fields."""
    layers = common["num_hidden_layers"]
    window = settings.take("attention.sliding_window", 4096 if second else 0)
    period = settings.take("attention.sliding_window_pattern", 2 if second else 6)
    if not isinstance(period, int) or period < 1:
        settings.refuse("attention.sliding_window_pattern", period)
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
        "final_logit_softcapping": settings.take("final_logit_softcapping", 30.0 * second) or None,
    }
    if second:
        return fields | {
            "attn_logit_softcapping": settings.take("attn_logit_softcapping", 50.0) or None
        }
    settings.only("attn_logit_softcapping", 0)
    local = {"rope_type": "default", "rope_theta": float(settings.take("rope.freq_base_swa", 1e4))}
    rope = {"full_attention": common["rope_parameters"], "sliding_attention": local}
    return fields | {"rope_parameters": rope}


def _rope(settings: _Settings) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": float(settings.take("rope.freq_base", 10000))}
    kind = settings.only("rope.scaling.type", "linear", "none", "yarn")
    factor = settings.take("rope.scaling.factor", 0)
    original = settings.take("rope.scaling.original_context_length", None)
    settings.take("rope.scaling.finetuned", None)
    if kind != "none" and factor not in (0, 1):
        rope |= {"rope_type": kind, "factor": float(factor)}
        if kind == "yarn" and original:
            rope["original_max_position_embeddings"] = original
    return rope


def _stop_ids(metadata: dict[str, Any]) -> list[int] | None:
    ids = {metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")}
    return sorted(token for token in ids if token is not None) or None
