"""Writes transformers' models as GGUF files, with the `gguf` package."""

import json

import gguf
import numpy as np
from safetensors.numpy import load_file

from support.checkpoints import load_reference, norm_offset
from support.delta_gguf import add_delta_settings, delta_tensors
from support.gemma4_gguf import add_gemma4_settings, gemma4_tensors

_ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "ministral3": "mistral3",
    "gpt_oss": "gpt-oss",
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3",
    "granitemoehybrid": "granite",
}


def _head_dim(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def llama_writer(path, config, theta, architecture="llama", **options):
    """A GGUF writer with the settings of a transformers `config`."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    if hasattr(config, "intermediate_size"):
        writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_dim(config))
    writer.add_value_length(_head_dim(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(theta)
    return writer


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_vocabulary(writer, folder, pre):
    saved = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    config = json.loads((folder / "tokenizer_config.json").read_text(encoding="utf-8"))
    ids = saved["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    special = {token["content"] for token in saved["added_tokens"]}
    types = [gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    merges = saved["model"]["merges"]
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_bos_token_id(ids[config["bos_token"]])
    writer.add_eos_token_id(ids[config["eos_token"]])
    writer.add_add_bos_token((saved["post_processor"] or {}).get("type") == "TemplateProcessing")
    writer.add_chat_template(config["chat_template"])


def _gpt_oss_tensors(name, tensor):
    """Its experts are transposed, and the rows of gate and up alternate."""
    name = name.replace("_bias", ".bias") if name.endswith("_bias") else f"{name}.weight"
    tensor = tensor.mT if tensor.ndim == 3 else tensor
    if "gate_up" in name:
        yield name.replace("gate_up", "gate"), tensor[:, ::2].contiguous()
        yield name.replace("gate_up", "up"), tensor[:, 1::2].contiguous()
    else:
        yield name, tensor.contiguous()


def _gguf_tensors(model):
    """The model's tensors under the names of Hugging Face's files, with experts stacked."""
    for name, tensor in model.state_dict().items():
        if model.config.model_type == "gpt_oss" and ("experts" in name or "sinks" in name):
            yield from _gpt_oss_tensors(name, tensor)
        elif name.endswith("gate_up_proj"):
            gate, up = tensor.chunk(2, dim=1)
            yield name.replace("gate_up_proj", "gate_proj.weight"), gate
            yield name.replace("gate_up_proj", "up_proj.weight"), up
        elif "shared_mlp.input_linear" in name:
            for part, half in zip(("gate_proj", "up_proj"), tensor.chunk(2), strict=True):
                yield name.replace("shared_mlp.input_linear", f"mlp.{part}"), half
        elif "shared_mlp.output_linear" in name:
            yield name.replace("shared_mlp.output_linear", "mlp.down_proj"), tensor
        elif name != "lm_head.weight" or not model.config.tie_word_embeddings:
            yield name + ".weight" * name.endswith("down_proj"), tensor


def _family_writer(path, config, **options):
    family = config.model_type
    rope = config.rope_parameters
    theta = rope.get("full_attention", rope)["rope_theta"]
    if "gemma4" in family:
        last = config.per_layer_config[config.num_hidden_layers - 1]
        writer = llama_writer(path, last, theta, "gemma4", **options)
        add_gemma4_settings(writer, config)
        return writer
    writer = llama_writer(path, config, theta, _ARCHITECTURES.get(family, family), **options)
    if rope.get("rope_type") == "yarn":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if hasattr(config, "num_experts"):
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    if hasattr(config, "moe_intermediate_size"):
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    if hasattr(config, "shared_expert_intermediate_size"):
        writer.add_expert_shared_feed_forward_length(config.shared_expert_intermediate_size)
    if hasattr(config, "linear_num_key_heads"):
        add_delta_settings(writer, config)
    if family == "ministral3":
        writer.add_rope_scaling_yarn_log_mul(rope["mscale_all_dim"])
        writer.add_attn_temperature_scale(rope["llama_4_scaling_beta"])
    if family == "gpt_oss":
        writer.add_sliding_window(config.sliding_window)
        writer.add_expert_feed_forward_length(config.intermediate_size)
    if "gemma" in family:
        writer.add_sliding_window(config.sliding_window)
        writer.add_sliding_window_pattern(config.layer_types.index("full_attention") + 1)
    if family == "gemma2":
        writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
        writer.add_final_logit_softcapping(config.final_logit_softcapping)
    if "granite" in family:
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    if family == "granitemoehybrid":
        writer.add_head_count_kv([config.num_key_value_heads] * config.num_hidden_layers)
        writer.add_ssm_state_size(config.mamba_d_state)
    return writer


def _name_map(writer, config):
    known = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    return gguf.get_tensor_name_map(known[writer.arch], config.num_hidden_layers)


def _paired_rows(writer, config, name, values):
    """GGUF makes neighbours of the two rows that RoPE turns together."""
    if writer.arch in {"llama", "mistral3", "granite"} and ("q_proj" in name or "k_proj" in name):
        halves = np.arange(len(values)).reshape(-1, 2, _head_dim(config) // 2)
        return values[halves.transpose(0, 2, 1).ravel()]
    return values


def _stored_tensors(writer, model):
    config = model.config
    names = _name_map(writer, config)
    if writer.arch == "gemma4":
        yield from gemma4_tensors(model, names)
        return
    for name, tensor in _gguf_tensors(model):
        values = tensor.cpu().numpy() + norm_offset(config, name)
        values = _paired_rows(writer, config, name, values)
        if "linear_attn" in name:
            layer, parameter = name.removeprefix("model.layers.").split(".linear_attn.")
            for own, part in delta_tensors(config, parameter, values).items():
                yield f"blk.{layer}.{own}", part
        else:
            stored = values[0] if "shared_expert_gate" in name else values
            yield names.get_name(name, try_suffixes=(".weight", ".bias")), stored


def _add_tensors(writer, model, format="F32", head_format=None):
    for name, values in _stored_tensors(writer, model):
        wanted = head_format if name == "output.weight" and head_format else format
        is_matrix = values.ndim == 2 and "conv1d" not in name
        kind = gguf.GGMLQuantizationType[wanted if is_matrix else "F32"]
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)


def save_gguf(model, path, format="F32", **writer_options):
    """The model alone, with no vocabulary."""
    writer = _family_writer(path, model.config, **writer_options)
    _add_tensors(writer, model, format)
    finish(writer)
    return path


def save_gguf_blocks(model, path, blocks_of):
    """`blocks_of(name, values)` gives a tensor's format and blocks, or None to keep it in F32."""
    writer = _family_writer(path, model.config)
    for name, values in _stored_tensors(writer, model):
        format, stored = blocks_of(name, values) or ("F32", values)
        writer.add_tensor(name, stored, raw_dtype=gguf.GGMLQuantizationType[format])
    finish(writer)
    return path


def save_gguf_adapter(folder, config, path, alpha, settings=None):
    """A PEFT folder, for a model with this `config`."""
    writer = gguf.GGUFWriter(path, _ARCHITECTURES.get(config.model_type, config.model_type))
    writer.add_type("adapter")
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
    for name, value in (settings or {}).items():
        writer.add_array(name, value)
    for name, values in load_file(folder / "adapter_model.safetensors").items():
        module, matrix = name.removeprefix("base_model.model.").split(".lora_")
        stored = _paired_rows(writer, config, name, values) if matrix[0] == "B" else values
        own = _name_map(writer, config).get_name(module)
        writer.add_tensor(f"{own}.weight.lora_{matrix[0].lower()}", stored)
    finish(writer)
    return path


def convert_to_gguf(folder, path, format="F32", head_format=None, pre="gpt-2"):
    """A folder's model, and its vocabulary if it has one."""
    model = load_reference(folder)
    writer = _family_writer(path, model.config)
    if (folder / "tokenizer.json").exists():
        add_vocabulary(writer, folder, pre)
    _add_tensors(writer, model, format, head_format)
    finish(writer)
    return path


def edit_gguf(
    source, path, settings=None, edit=lambda tensors: None, architecture=None, format=None
):
    """Copies a file of F32 tensors, which `edit` may change. A setting of None is left out.

    The settings' names are those under the architecture's. Bytes are blocks of `format`.
    """
    reader = gguf.GGUFReader(source)
    original = reader.fields["general.architecture"].contents()
    prefix = f"{original}."
    stated = {
        name.removeprefix(prefix): field.contents()
        for name, field in reader.fields.items()
        if name.startswith(prefix)
    }
    writer = gguf.GGUFWriter(path, architecture or original)
    for name, value in (stated | (settings or {})).items():
        if value is not None:
            writer.add_key_value(f"{writer.arch}.{name}", value, gguf.GGUFValueType.get_type(value))
    tensors = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
    edit(tensors)
    for name, values in tensors.items():
        kind = gguf.GGMLQuantizationType[format] if values.dtype == np.uint8 else None
        writer.add_tensor(name, np.ascontiguousarray(values), raw_dtype=kind)
    finish(writer)
    return path
