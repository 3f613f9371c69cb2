"""RecurrentGemma's scan on `qmill.rg_lru`."""

import functools

import torch
from torch import Tensor, nn
from transformers.models.recurrent_gemma.modeling_recurrent_gemma import RecurrentGemmaRglru

import qmill
from qmill._ops.torch_library import without_gradient


def use_rg_lru(model: nn.Module) -> nn.Module:
    """Moves each RG-LRU layer of a RecurrentGemma onto qmill's kernel, and returns the model."""
    layers = [module for module in model.modules() if isinstance(module, RecurrentGemmaRglru)]
    if not layers:
        raise ValueError(f"this {type(model).__name__} has no RG-LRU layer")
    for layer in layers:
        layer.forward = functools.partial(_forward, layer)
    return model


def _scan(layer: RecurrentGemmaRglru, x: Tensor, position_ids: Tensor) -> Tensor:
    batch, tokens, channels = x.shape
    # Under autocast, x and the gates come in a narrower type than the parameters have.
    x = x.reshape(batch * tokens, channels).to(layer.recurrent_param.dtype)
    heads = x.unflatten(1, (layer.num_attention_heads, -1))

    # A sequence starts anew wherever its position is 0, so those stretches are packed as sequences.
    resets = (position_ids == 0).expand(batch, tokens)
    if tokens == 1:  # Nothing waits for the GPU in a step.
        starts = firsts = lasts = torch.arange(batch, device=x.device)
    else:
        first_token = torch.arange(tokens, device=x.device) == 0
        starts = (resets | first_token).flatten().nonzero()[:, 0]
        bounds = torch.searchsorted(starts, torch.arange(batch + 1, device=x.device) * tokens)
        firsts, lasts = bounds[:-1], bounds[1:] - 1

    states = x.new_zeros((len(starts), channels), dtype=torch.float32)
    if layer.recurrent_states is not None:
        states[firsts] = layer.recurrent_states.to(states)
    out = qmill.rg_lru(
        x,
        layer.recurrent_param,
        torch.einsum("thi,hio->tho", heads, layer.input_gate_weight).flatten(1).to(x.dtype),
        torch.einsum("thi,hio->tho", heads, layer.recurrent_gate_weight).flatten(1).to(x.dtype),
        states,
        gate_x_bias=layer.input_gate_bias.flatten(),
        gate_a_bias=layer.recurrent_gate_bias.flatten(),
        resume=(~resets.flatten()[starts]).int(),
        ends=nn.functional.pad(starts[1:], (0, 1), value=len(x)).int(),
    )
    layer.recurrent_states = states[lasts]
    return out.view(batch, tokens, channels)


def _forward(layer: RecurrentGemmaRglru, activations: Tensor, position_ids: Tensor) -> Tensor:
    return without_gradient("rg_lru", _scan, layer, activations, position_ids).to(activations.dtype)
