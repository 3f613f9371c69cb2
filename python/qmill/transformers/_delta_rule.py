"""Qwen3.5's linear attention on `qmill.causal_conv` and `qmill.gated_delta_rule`."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet
from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import Qwen3_5MoeGatedDeltaNet

import qmill
from qmill._ops.torch_library import without_gradient

_LAYERS = (Qwen3_5GatedDeltaNet, Qwen3_5MoeGatedDeltaNet)


def use_gated_delta_rule(model: nn.Module) -> nn.Module:
    """Moves the linear attention layers of a Qwen3.5 to qmill's kernels, and returns the model."""
    layers = [module for module in model.modules() if isinstance(module, _LAYERS)]
    if not layers:
        raise ValueError(f"this {type(model).__name__} has no linear attention layer of Qwen3.5")
    if others := {layer.activation for layer in layers} - {"silu", "swish"}:
        raise ValueError(f"hidden_act is {others.pop()!r}, and the kernels implement only SiLU")
    for layer in layers:
        layer.forward = functools.partial(_forward, layer)
    return model


def _mix(layer: Any, cache: Cache | None, qkv: Tensor, z: Tensor, a: Tensor, b: Tensor) -> Tensor:
    batch, tokens, channels = qkv.shape
    index, width = layer.layer_idx, layer.conv_kernel_size
    resumes = cache is not None and bool(cache.has_previous_state(index, state_idx=0))
    floats = functools.partial(qkv.new_empty, dtype=torch.float32)

    if cache is not None:  # It keeps the convolution's past inputs, and puts them first.
        qkv = cache.update_conv_state(qkv.mT, index, conv_kernel_size=width).mT
    weight = layer.conv1d.weight[:, 0].to(qkv.dtype)
    qkv = qmill.causal_conv(qkv, weight, floats(batch, width - 1, channels), silu=True)
    q, k, v = qkv[:, -tokens:].split([layer.key_dim, layer.key_dim, layer.value_dim], -1)

    if cache is not None and resumes:
        state = cache.layers[index].recurrent_states[0]
    else:
        state = floats(batch, layer.num_v_heads, layer.head_k_dim, layer.head_v_dim)
    norm = {"z": z, "norm_weight": layer.norm.weight, "norm_eps": layer.layer_norm_epsilon}
    out = qmill.gated_delta_rule(q, k, v, a, b, layer.A_log, layer.dt_bias, state, resumes, **norm)
    if cache is not None and not resumes:
        cache.update_recurrent_state(state, index)
    return out


def _forward(
    layer: Any, hidden_states: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> Tensor:
    cache = options.get("cache", options.get("cache_params"))  # The name depends on the version.
    keeps_every_state = cache is not None and cache.layers[layer.layer_idx].record_past
    if keeps_every_state or options.get("cu_seq_lens_q") is not None:
        return type(layer).forward(layer, hidden_states, attention_mask=attention_mask, **options)
    x = hidden_states
    if attention_mask is not None:
        x = x * attention_mask[..., None].to(x.dtype)
    inputs = layer.in_proj_qkv(x), layer.in_proj_z(x), layer.in_proj_a(x), layer.in_proj_b(x)
    return layer.out_proj(without_gradient("gated_delta_rule", _mix, layer, cache, *inputs))
