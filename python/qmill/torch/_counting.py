"""`num_parameters` for a model of transformers or diffusers that has quantized layers."""

import functools

from torch import nn

from qmill.torch._modules import Linear
from qmill.torch._packed import QuantizedModule


def count_quantized_parameters(model: nn.Module) -> None:
    """Makes `model.num_parameters()` give the count of the dense model."""
    # Holding the model itself would be a cycle, and `del model` would then free no memory.
    model.num_parameters = functools.partial(_num_parameters, model._modules, model._parameters)


def _num_parameters(
    children: dict[str, nn.Module],
    own: dict[str, nn.Parameter],
    only_trainable: bool = False,
    exclude_embeddings: bool = False,
) -> int:
    model = nn.Module()
    model._modules, model._parameters = children, own
    counted = set(model.parameters())  # A tied weight counts once.
    for module in model.modules():
        if isinstance(module, QuantizedModule):
            counted.update(module._quantized_weights().values())
        if isinstance(module, Linear) and module.bias is not None:
            counted.add(module.bias)
    embeddings = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
    return sum(
        tensor.numel()
        for tensor in counted
        if (tensor.requires_grad or not only_trainable)
        and not (exclude_embeddings and id(tensor) in embeddings)
    )
