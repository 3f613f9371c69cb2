"""Translates the engine's reading of a GGUF file into a transformers configuration."""

from pathlib import Path
from typing import Any

import transformers

from qmill._checkpoint import Checkpoint, DecoderConfig
from qmill._text.stop_ids import read_stop_ids


def config_of(
    path: Path, decoder: DecoderConfig, checkpoint: Checkpoint
) -> transformers.PretrainedConfig:
    model_type, own_fields = _family(path, checkpoint.metadata["general.architecture"], decoder)
    rope = decoder.rope
    if "partial_rotary_factor" in rope and not decoder.delta_key_heads:
        raise ValueError(f"{path} rotates only part of each head, which transformers does not do")
    if "attention_factor" in rope and rope["rope_type"] != "yarn":
        raise ValueError(f"{path} has an attn_factor, which transformers applies only with YaRN")
    fields = {
        "vocab_size": decoder.vocab,
        "hidden_size": decoder.hidden,
        "intermediate_size": decoder.feed_forward,
        "num_hidden_layers": len(decoder.windows),
        "num_attention_heads": decoder.heads,
        "num_key_value_heads": decoder.kv_heads,
        "head_dim": decoder.head_dim,
        "attention_bias": decoder.attention_bias,
        "max_position_embeddings": decoder.context,
        "rms_norm_eps": decoder.norm_eps,
        "rope_parameters": rope,
        "tie_word_embeddings": all(t.name != "output.weight" for t in checkpoint.tensors),
        "bos_token_id": checkpoint.metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": sorted(read_stop_ids(path)) or None,
    }
    return transformers.AutoConfig.for_model(model_type, **fields | own_fields)


def _family(path: Path, architecture: str, decoder: DecoderConfig) -> tuple[str, dict[str, Any]]:
    """transformers' `model_type`, and the fields that are particular to it."""
    experts = {"num_local_experts": decoder.experts, "num_experts_per_tok": decoder.experts_used}
    if not decoder.renormalize and architecture not in ("qwen3moe", "qwen3next"):
        raise ValueError(f"{path} does not renormalize its experts, as transformers does")
    match architecture:
        case "llama" if decoder.experts:
            return "mixtral", experts
        case "llama" if any(decoder.windows):
            return "mistral", {"sliding_window": max(decoder.windows)}
        case "llama":
            return "llama", {"mlp_bias": decoder.feed_forward_bias}
        case "mistral3" if decoder.query_beta:
            scale = {
                "llama_4_scaling_beta": decoder.query_beta,
                "original_max_position_embeddings": decoder.query_interval,
            }
            return "ministral3", {"rope_parameters": decoder.rope | scale}
        case "mistral3":
            return "mistral", {"sliding_window": None}
        case "qwen2" | "qwen3":
            return architecture, {}
        case "qwen3moe":
            return "qwen3_moe", experts | {
                "moe_intermediate_size": decoder.expert_width,
                "norm_topk_prob": decoder.renormalize,
            }
        case "qwen3next":
            return "qwen3_next", _hybrid(decoder) | {"norm_topk_prob": decoder.renormalize}
        case "qwen35":
            return "qwen3_5_text", _hybrid(decoder)
        case "qwen35moe":
            return "qwen3_5_moe_text", _hybrid(decoder)
        case "gpt-oss" | "gptoss":
            width = {"intermediate_size": decoder.expert_width}
            return "gpt_oss", experts | width | _windows(decoder) | decoder.swiglu
        case "gemma2":
            return "gemma2", _gemma(decoder)
        case "gemma3":
            return "gemma3_text", _gemma(decoder) | _two_ropes(decoder)
        case "gemma4":
            return "gemma4_text", _gemma4(path, decoder)
    raise ValueError(f"{path}: from_gguf does not implement the architecture {architecture}")


def _hybrid(decoder: DecoderConfig) -> dict[str, Any]:
    experts = {
        "num_experts": decoder.experts,
        "num_experts_per_tok": decoder.experts_used,
        "moe_intermediate_size": decoder.expert_width,
        "shared_expert_intermediate_size": decoder.shared_expert_width,
    }
    return (experts if decoder.experts else {}) | {
        "layer_types": ["linear_attention" if r else "full_attention" for r in decoder.recurrent],
        "rope_parameters": {"partial_rotary_factor": 1.0} | decoder.rope,
        "linear_num_key_heads": decoder.delta_key_heads,
        "linear_num_value_heads": decoder.delta_value_heads,
        "linear_key_head_dim": decoder.delta_key_dim,
        "linear_value_head_dim": decoder.delta_value_dim,
        "linear_conv_kernel_dim": decoder.conv_width,
    }


def _windows(decoder: DecoderConfig) -> dict[str, Any]:
    return {
        "sliding_window": max(decoder.windows) or decoder.context,
        "layer_types": ["sliding_attention" if w else "full_attention" for w in decoder.windows],
    }


def _two_ropes(decoder: DecoderConfig) -> dict[str, Any]:
    ropes = {"full_attention": decoder.rope, "sliding_attention": decoder.window_rope}
    return {"rope_parameters": ropes}


def _gemma4(path: Path, decoder: DecoderConfig) -> dict[str, Any]:
    if decoder.windows[-1] or "partial_rotary_factor" in decoder.window_rope:
        raise ValueError(f"{path} has windows that transformers' Gemma 4 cannot have")
    first, last = decoder.sizes[0], decoder.sizes[-1]
    projections = [layer["kv_projections"] for layer in decoder.sizes]
    fields = {
        "head_dim": first["head_dim"],
        "num_key_value_heads": first["kv_heads"],
        "per_layer_config": {
            i: {"head_dim": layer["head_dim"], "num_key_value_heads": layer["kv_heads"]}
            for i, layer in enumerate(decoder.sizes)
        },
        "attention_k_eq_v": 1 in projections,
        "num_kv_shared_layers": projections.count(0),
        "intermediate_size": first["feed_forward"],
        "use_double_wide_mlp": last["feed_forward"] != first["feed_forward"],
        "hidden_size_per_layer_input": decoder.layer_input,
        "vocab_size_per_layer_input": decoder.vocab,
        "final_logit_softcapping": decoder.logit_cap or None,
        "enable_moe_block": decoder.experts > 0,
        "num_experts": decoder.experts or None,
        "top_k_experts": decoder.experts_used or None,
        "moe_intermediate_size": decoder.expert_width or None,
    }
    return fields | _windows(decoder) | _two_ropes(decoder)


def _gemma(decoder: DecoderConfig) -> dict[str, Any]:
    scale = decoder.attention_scale
    return _windows(decoder) | {
        "query_pre_attn_scalar": round(scale**-2) if scale else decoder.head_dim,
        "attn_logit_softcapping": decoder.attention_cap or None,
        "final_logit_softcapping": decoder.logit_cap or None,
    }
