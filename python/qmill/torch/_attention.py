"""`qmill.attention` as a Torch op, and with the signature of Torch's own."""

from typing import Any

import torch
from torch import Tensor

import qmill
from qmill.torch._registry import needs_dispatch, register

_OPTIONS = {
    "query_lengths": "Tensor?",
    "key_lengths": "Tensor?",
    "query_starts": "Tensor?",
    "key_starts": "Tensor?",
    "scale": "float?",
    "window": "int?",
    "sink_tokens": "int?",
    "block_sparsity": "int[]?",
    "mask": "Tensor?",
    "soft_cap": "float?",
    "alibi_slopes": "Tensor?",
    "relative_bias": "Tensor?",
    "bias": "Tensor?",
    "sink_logits": "Tensor?",
    "path": "str?",
}


def _outputs(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, return_lse: bool, out_dtype: Any, *_: object
) -> tuple[Tensor, Tensor]:
    rows = q.shape[:-1]
    out = q.new_empty((*rows, v.shape[-1]), dtype=out_dtype)
    return out, q.new_empty(rows if return_lse else 0, dtype=torch.float32)


@register(
    "attention(Tensor q, Tensor k, Tensor v, bool causal, bool return_lse, ScalarType? out_dtype, "
    + ", ".join(f"{kind} {name}" for name, kind in _OPTIONS.items())
    + ") -> (Tensor, Tensor)",
    _outputs,
)
def _attention(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, return_lse: bool, out_dtype: Any, *values: Any
) -> Any:
    options = dict(zip(_OPTIONS, values, strict=True))
    result = qmill.attention(q, k, v, causal, return_lse=return_lse, out_dtype=out_dtype, **options)
    return result if return_lse else (result, q.new_empty(0, dtype=torch.float32))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    *,
    return_lse: bool = False,
    out_dtype: Any = None,
    **options: Any,
) -> Any:
    """`qmill.attention`, which here runs with gradients enabled and refuses the backward pass."""
    if not any(needs_dispatch(x) for x in (q, k, v, *options.values()) if isinstance(x, Tensor)):
        return qmill.attention(
            q, k, v, causal, return_lse=return_lse, out_dtype=out_dtype, **options
        )
    for name in options:
        if name not in _OPTIONS:
            raise TypeError(f"attention() got an unexpected keyword argument {name!r}")
    if options.get("block_sparsity") is not None:
        options["block_sparsity"] = [int(field) for field in options["block_sparsity"]]
    values = [options.get(name) for name in _OPTIONS]
    out, lse = _attention(q, k, v, causal, return_lse, out_dtype, *values)
    return (out, lse) if return_lse else out


def heads_first_attention(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None, causal: bool, **options: Any
) -> Tensor:
    """By Torch's conventions, from [batch, heads, tokens, dim], to [batch, tokens, heads, dim].

    `attn_mask` holds booleans or is added to the scores, and the first query has position 0.
    """
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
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
