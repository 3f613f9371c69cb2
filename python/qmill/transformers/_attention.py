"""What `attn_implementation="qmill"` calls."""

from typing import Any

import transformers
from torch import Tensor, nn
from transformers.masking_utils import sdpa_mask

from qmill.torch._attention import heads_first_attention


def register() -> None:
    transformers.AttentionInterface.register("qmill", _attention)
    # That mask holds padding, windows and causality, or is None where the last is all there is.
    transformers.AttentionMaskInterface.register("qmill", sdpa_mask)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if dropout:
        raise ValueError("qmill's attention has no dropout: call model.eval()")
    if others.get("output_attentions"):
        raise ValueError('qmill never forms the attention weights: use attn_implementation="eager"')
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    out = heads_first_attention(
        query,
        key,
        value,
        attention_mask,
        bool(causal and attention_mask is None and query.shape[2] > 1),
        scale=scaling,
        soft_cap=softcap,
        bias=position_bias,
        sink_logits=None if s_aux is None else s_aux.float(),
    )
    return out, None
