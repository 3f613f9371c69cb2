"""`qmill.attention` with the conventions of Torch's own."""

from typing import Any

import torch
from torch import Tensor

from qmill._ops.torch_library import op_for
from qmill.torch._autocast import autocast


def heads_first_attention(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None, causal: bool, **options: Any
) -> Tensor:
    """By Torch's conventions, from [batch, heads, tokens, dim], to [batch, tokens, heads, dim].

    `attn_mask` holds booleans or is added to the scores, and the first query has position 0.
    """
    q, k, v = (autocast(x).transpose(1, 2) for x in (q, k, v))
    attn_mask = autocast(attn_mask)
    queries, keys = q.shape[1], k.shape[1]
    mask, bias = None, options.pop("bias", None)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        mask = attn_mask
    elif attn_mask is not None:
        bias = attn_mask if bias is None else bias + attn_mask

    if causal and keys > queries:  # No query sees the later keys.
        k, v = k[:, :queries], v[:, :queries]
        mask, bias = (None if x is None else x[..., :queries] for x in (mask, bias))
    elif causal and keys < queries:
        triangle = q.new_ones((queries, keys), dtype=torch.bool).tril()
        mask, causal = triangle if mask is None else mask & triangle, False
    attention = op_for("attention", q, k, v, mask, bias, *options.values())
    return attention(q, k, v, causal, mask=mask, bias=bias, **options)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Torch's function of this name on `qmill.attention`, for [batch, heads, tokens, dim]."""
    if dropout_p:
        raise ValueError("qmill's attention has no dropout")
    if (query.ndim, key.ndim, value.ndim) != (4, 4, 4):
        raise ValueError("query, key and value must be [batch, heads, tokens, dim]")
    if not enable_gqa and key.shape[1] not in (1, query.shape[1]):
        raise ValueError(f"{query.shape[1]} and {key.shape[1]} heads need enable_gqa")
    out = heads_first_attention(query, key, value, attn_mask, is_causal, scale=scale)
    return out.transpose(1, 2)
