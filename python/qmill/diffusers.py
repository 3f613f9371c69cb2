"""qmill in diffusers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from qmill.torch import Linear, scaled_dot_product_attention
from qmill.torch._counting import count_quantized_parameters

__all__ = ["convert"]


def convert(model: nn.Module, *, attention: bool = True) -> nn.Module:
    """Moves a model's GGUF linear layers, and its attention, onto qmill. Returns the model.

    Layers that are not quantized stay as they are.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"a {type(model).__name__} is not a model: pass, say, pipe.transformer")
    if any(map(_is_offloaded, model.modules())):
        raise ValueError("convert the model before offloading it")

    # By name, so that each old layer is freed as its successor is made.
    quantized = [name for name, module in model.named_modules() if _holds_gguf(module)]
    attending = [module for module in model.modules() if attention and hasattr(module, "processor")]
    if not quantized and not attending:
        raise ValueError(f"this {type(model).__name__} has no layer to convert")
    for name in quantized:
        old = model.get_submodule(name)
        blocks = old.weight.as_tensor().view(torch.uint8)
        new = Linear.from_gguf(blocks, old.weight.quant_type, old.bias)
        model.set_submodule(name, new.to(old.compute_dtype))
    if quantized and hasattr(model, "num_parameters"):
        count_quantized_parameters(model)
    for module in attending:
        module.forward = functools.update_wrapper(
            functools.partial(_with_our_attention, module.forward), module.forward
        )
    return model


def _is_offloaded(module: nn.Module) -> bool:
    hooks = getattr(module, "_diffusers_hook", None)
    return hasattr(module, "_hf_hook") or bool(hooks and hooks.get_hook("group_offloading"))


def _holds_gguf(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and hasattr(module.weight, "quant_type")


class _OurAttention(torch.overrides.TorchFunctionMode):
    """diffusers takes no new attention back end, and all its default processors call Torch's."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is nn.functional.scaled_dot_product_attention:
            function = scaled_dot_product_attention
        elif function is torch.Tensor.unflatten:  # `torch.compile` cannot trace it from here.
            function = torch.unflatten
        return function(*args, **(kwargs or {}))


def _with_our_attention(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _OurAttention():
        return forward(*args, **kwargs)
