"""Gemma 4's settings and tensors, as GGUF files have them."""

import numpy as np

# Tensors that are no module's weight.
_NAMES = {
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
}


def add_gemma4_settings(writer, config):
    """The writer has those of a layer without a window."""
    layers = [config.per_layer_config[i] for i in range(config.num_hidden_layers)]
    shared, width = config.num_kv_shared_layers, config.intermediate_size
    if config.use_double_wide_mlp:
        writer.add_feed_forward_length([width] * (len(layers) - shared) + [2 * width] * shared)
    writer.add_head_count_kv([layer.num_key_value_heads for layer in layers])
    writer.add_sliding_window(config.sliding_window)
    writer.add_sliding_window_pattern([kind == "sliding_attention" for kind in config.layer_types])
    writer.add_key_length_swa(layers[0].head_dim)
    writer.add_value_length_swa(layers[0].head_dim)
    writer.add_rope_dimension_count(layers[-1].head_dim)
    writer.add_rope_dimension_count_swa(layers[0].head_dim)
    writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
    writer.add_shared_kv_layers(shared)
    writer.add_embedding_length_per_layer_input(getattr(config, "hidden_size_per_layer_input", 0))
    writer.add_final_logit_softcapping(config.final_logit_softcapping)
    if getattr(config, "enable_moe_block", False):
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.top_k_experts)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)


def gemma4_tensors(model, names):
    """`names` is the `gguf` package's map."""
    config = model.config
    pairs = config.per_layer_config[config.num_hidden_layers - 1].head_dim // 2
    turned = pairs * config.rope_parameters["full_attention"]["partial_rotary_factor"]
    yield "rope_freqs.weight", np.where(np.arange(pairs) < turned, 1, 1e30).astype(np.float32)
    for name, tensor in model.state_dict().items():
        layer, _, rest = name.removeprefix("model.layers.").partition(".")
        if rest in _NAMES:
            yield f"blk.{layer}.{_NAMES[rest]}", tensor.cpu().numpy()
        elif name != "lm_head.weight" or not config.tie_word_embeddings:
            yield names.get_name(name, try_suffixes=(".weight", ".bias")), tensor.cpu().numpy()
