"""The methods of a transformers model that would take its quantized weights for parameters."""

import functools
from typing import Any, NoReturn

from torch import nn

from qmill.torch._counting import count_quantized_parameters
from qmill.torch._modules import Experts


def adapt_methods(model: Any) -> None:
    """None of the new methods holds the model itself, so `del model` still frees its memory."""
    count_quantized_parameters(model)
    model.tie_weights = functools.partial(_tie_weights, model._modules, model.config)
    model.save_pretrained = model.push_to_hub = _refuse_to_save
    if any(isinstance(module, Experts) for module in model.modules()):
        model.register_forward_pre_hook(_refuse_adapted_experts)


def _tie_weights(children: dict[str, nn.Module], config: Any, *_: Any, **__: Any) -> None:
    head, embedding = children["lm_head"], children["model"].embed_tokens
    if config.tie_word_embeddings and head.weight is not embedding.weight:
        head.weight = embedding.weight


def _refuse_adapted_experts(model: Any, _: Any) -> None:
    """`load_adapter` leaves out the tensors that it finds no parameter for, and only logs that."""
    for name, config in getattr(model, "peft_config", {}).items():
        targets = getattr(config, "target_parameters", None) or ()
        if any(target.endswith(("gate_up_proj", "down_proj")) for target in targets):
            raise ValueError(f"quantized experts cannot take an adapter: delete_adapter({name!r})")


def _refuse_to_save(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(
        "transformers could not load this model's quantized weights from a folder: load the GGUF "
        "file again with from_gguf, or use torch.save"
    )
