"""How GGUF stores the layers of the gated delta rule."""

import numpy as np

_NAMES = {
    "in_proj_qkv.weight": "attn_qkv.weight",
    "in_proj_z.weight": "attn_gate.weight",
    "in_proj_b.weight": "ssm_beta.weight",
    "in_proj_a.weight": "ssm_alpha.weight",
    "in_proj_ba.weight": "ssm_ba.weight",
    "conv1d.weight": "ssm_conv1d.weight",
    "A_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    "norm.weight": "ssm_norm.weight",
    "out_proj.weight": "ssm_out.weight",
}


def add_delta_settings(writer, config):
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
    recurrent = [kind == "linear_attention" for kind in config.layer_types]
    writer.add_array(f"{writer.arch}.attention.recurrent_layers", recurrent)
    share = config.rope_parameters["partial_rotary_factor"]
    writer.add_rope_dimension_count(int(config.head_dim * share))


def _tiled(values, config, size):
    """Makes the value heads, which are the last rows, take turns among the key heads."""
    first = len(values) - config.linear_num_value_heads * size
    rows = np.arange(first, len(values)).reshape(config.linear_num_key_heads, -1, size)
    return values[[*range(first), *rows.swapaxes(0, 1).ravel()]]


def delta_tensors(config, name, values):
    """The names and values in GGUF of one parameter of a `linear_attn` module."""
    key_dim, value_dim = config.linear_key_head_dim, config.linear_value_head_dim
    if name == "in_proj_qkvz.weight":
        group = config.linear_num_value_heads // config.linear_num_key_heads * value_dim
        by_head = values.reshape(config.linear_num_key_heads, -1, config.hidden_size)
        parts = np.split(by_head, np.cumsum([key_dim, key_dim, group]), axis=1)
        *qkv, z = (part.reshape(-1, config.hidden_size) for part in parts)
        return {"attn_qkv.weight": np.concatenate(qkv), "attn_gate.weight": z}
    if name == "A_log":
        values = -np.exp(values)
    elif name == "conv1d.weight":
        values = values[:, 0]
    if config.model_type != "qwen3_next" and name != "norm.weight":
        if name == "out_proj.weight":
            values = _tiled(values.T, config, value_dim).T
        else:
            values = _tiled(
                values, config, 1 if len(values) == config.linear_num_value_heads else value_dim
            )
    return {_NAMES[name]: np.ascontiguousarray(values)}
