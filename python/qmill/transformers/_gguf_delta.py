"""Loads a layer of the gated delta rule, whose rows and columns GGUF arranges in its own way."""

from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, nn

from qmill._checkpoint import DecoderConfig
from qmill._weight import Weight
from qmill.torch._modules import Linear
from qmill.transformers._tensors import Tensors


class TiledInputLinear(Linear):
    """Takes the value heads in transformers' order, and has its columns in GGUF's.

    A block of a quantized row can span two heads, so the input is reordered and not the weight.
    """

    def __init__(self, weight: Weight, key_heads: int, head_dim: int) -> None:
        super().__init__(weight)
        self.heads = (key_heads, -1, head_dim)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.unflatten(-1, self.heads).transpose(-3, -2).flatten(-3))


class JoinedLinear(nn.Module):
    """One projection whose rows lie in weights of different formats. `order` picks the outputs."""

    def __init__(self, weights: list[Weight], order: Tensor) -> None:
        super().__init__()
        self.parts = nn.ModuleList(map(Linear, weights))
        self.register_buffer("order", order, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self.parts], -1)[..., self.order]


def load_delta_layer(
    layer: Any, tensors: Tensors, at: str, decoder: DecoderConfig, dtype: torch.dtype
) -> None:
    """Fills in transformers' `layer` from the tensors whose names start with `at`."""
    heads, key_heads, size = layer.num_v_heads, layer.num_k_heads, layer.head_v_dim
    head_order = np.arange(heads)
    if decoder.delta_tiled:
        head_order = head_order.reshape(-1, key_heads).T.ravel()
    value_order = (size * head_order[:, None] + np.arange(size)).ravel()
    keys = 2 * layer.key_dim
    channel_order = np.concatenate([np.arange(keys), keys + value_order])

    if hasattr(layer, "in_proj_qkvz"):
        layer.in_proj_qkvz = _fused_projection(layer, tensors, at)
        layer.in_proj_ba = Linear(tensors.weight(f"{at}ssm_ba.weight", (2 * heads, decoder.hidden)))
    else:
        _load_projections(layer, tensors, at, channel_order, value_order, head_order)
    out = tensors.weight(f"{at}ssm_out.weight", layer.out_proj.weight.shape)
    layer.out_proj = TiledInputLinear(out, key_heads, size) if decoder.delta_tiled else Linear(out)

    taps = tensors.floats(f"{at}ssm_conv1d.weight", (layer.conv_dim, layer.conv_kernel_size))
    layer.conv1d.weight = nn.Parameter(taps[channel_order, None])
    layer.norm.weight = nn.Parameter(tensors.floats(f"{at}ssm_norm.weight", (size,)))
    decay = tensors.floats(f"{at}ssm_a", (heads,))
    if (decay > 0).any():
        raise OSError(f"{tensors.path}: {at}ssm_a stands for -exp(A_log), and cannot be positive")
    layer.A_log = nn.Parameter(decay[head_order].neg().log())
    layer.dt_bias = nn.Parameter(tensors.floats(f"{at}ssm_dt.bias", (heads,))[head_order])
    for child in layer.children():  # The decay's two parameters stay in float32.
        child.to(dtype)


def _load_projections(layer: Any, tensors: Tensors, at: str, *orders: npt.NDArray[Any]) -> None:
    """Qwen3.5's four. `orders` are those of the channels, the values and the heads."""
    channels, values, heads = orders
    for whole, modules in {
        "attn_qkv_gate": {"qkv": ("attn_qkv", channels), "z": ("attn_gate", values)},
        "ssm_beta_alpha": {"b": ("ssm_beta", heads), "a": ("ssm_alpha", heads)},
    }.items():
        rows = {f"{at}{stem}.weight": len(order) for stem, order in modules.values()}
        tensors.split(f"{at}{whole}.weight", rows, layer.hidden_size)
        for module, (stem, order) in modules.items():
            weight = tensors.weight(f"{at}{stem}.weight", (len(order), layer.hidden_size), order)
            setattr(layer, f"in_proj_{module}", Linear(weight))


def _fused_projection(layer: Any, tensors: Tensors, at: str) -> nn.Module:
    """Qwen3-Next's q, k, v and z, whose rows only early files keep grouped by key head."""
    if f"{at}ssm_in.weight" in tensors.unused:
        return Linear(tensors.weight(f"{at}ssm_in.weight", layer.in_proj_qkvz.weight.shape))
    qkv = tensors.take(f"{at}attn_qkv.weight", (layer.conv_dim, layer.hidden_size))
    z = tensors.take(f"{at}attn_gate.weight", (layer.value_dim, layer.hidden_size))
    ends = np.cumsum([layer.key_dim, layer.key_dim, layer.value_dim, layer.value_dim])
    runs = np.split(np.arange(ends[-1]), ends[:-1])
    order = np.hstack([run.reshape(layer.num_k_heads, -1) for run in runs]).ravel()
    parts = [(part, tensors.scale(part)) for part in (qkv, z)]
    if qkv.type == z.type and all(scale is None for _, scale in parts):
        return Linear(
            Weight.from_gguf(np.vstack([qkv.rows, z.rows])[order], z.type, tensors.device)
        )
    weights = [Weight.from_gguf(t.rows, t.type, tensors.device, scale) for t, scale in parts]
    return JoinedLinear(weights, torch.from_numpy(order).to(tensors.device))
