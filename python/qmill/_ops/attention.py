"""Fused attention over tensors."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from qmill._frameworks import DType, Tensor, export_named, export_required, framework_of
from qmill._native import kernels, library, without_kernels
from qmill._ops.attention_rules import Rules, rules_record
from qmill._ops.tracing import traceable
from qmill._options import integer
from qmill._records import records

if TYPE_CHECKING:
    from typing_extensions import Unpack


@traceable()
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    *,
    query_lengths: Tensor | None = None,
    key_lengths: Tensor | None = None,
    query_starts: Tensor | None = None,
    key_starts: Tensor | None = None,
    return_lse: bool = False,
    out_dtype: DType | None = None,
    **rules: "Unpack[Rules]",
) -> Tensor:
    """`softmax(scale * q k^T) v` for each head, without storing the scores.

    `q` is [batch, queries, heads, head_dim], `k` is [batch, keys, kv_heads, head_dim] and `v` is
    [batch, keys, kv_heads, value_dim], all of one float type and with any strides. The output is
    [batch, queries, heads, value_dim]; `return_lse` adds the float32 log-sum-exp of each row.

    The last query lies at the position of the last key, and a query that sees no key gets zeros.
    Sequences of different lengths are either padded, with int32 `*_lengths` [batch], or lie end to
    end without a batch axis, with int32 `*_starts` [batch + 1].

    The other options all compose:

    scale           1 / sqrt(head_dim) by default
    window          only keys fewer than this many positions away
    sink_tokens     the first keys, which the window never leaves behind
    block_sparsity  a `BlockSparsity`, for causal attention
    mask            bool, broadcast to [batch, heads, queries, keys]; False hides
    soft_cap        a score z becomes soft_cap * tanh(z / soft_cap), before any bias
    alibi_slopes    float32 [heads], times the key's position less the query's
    relative_bias   [heads, 2 r + 1], for that distance clamped to [-r, r]; see `t5_buckets`
    bias            broadcast to [batch, heads, queries, keys]
    sink_logits     float32 [heads]: the score of one more key, whose value is zero
    path            "mma" or "wgmma" forces that GPU kernel
    """
    inputs = export_required("attention", q=q, k=k, v=v) | export_named(
        "attention",
        query_lengths=query_lengths,
        query_starts=query_starts,
        key_lengths=key_lengths,
        key_starts=key_starts,
    )
    return attend(q, inputs, v.shape[-1:], out_dtype, causal, return_lse, rules)


def attend(
    q: Tensor,
    inputs: dict[str, object],
    value_shape: Sequence[int],
    out_dtype: DType | None,
    causal: bool,
    return_lse: bool,
    rules: Rules,
) -> Tensor:
    """Makes the outputs for the exported `inputs`, whose keys lie in tensors or in a cache."""
    framework, rows = framework_of("attention: q", q), tuple(q.shape[:-1])
    out = framework.empty(q, (*rows, *value_shape), out_dtype)
    lse = framework.empty(q, rows, "float32") if return_lse else None
    options = {"causal": bool(causal), "rules": rules_record("attention", rules)}
    kernels().attention(records.AttentionArgs(**inputs, **options, out=out, log_sum_exp=lse))
    if lse is None:
        return framework.result(q, out)
    return framework.result(q, out), framework.result(q, lse)


def describe_attention(*args: Any, **options: Any) -> str:
    """The kernel and work split that `attention` would use for these arguments, as a line."""
    with without_kernels() as launches:
        attention(*args, **options)
    return str(library().describe_attention(*launches[0]))


def t5_buckets(
    buckets: int, max_distance: int, bidirectional: bool = True
) -> npt.NDArray[np.int32]:
    """T5's bucket for each distance from `-max_distance` to `max_distance`.

    For a [heads, buckets] table, `table[:, t5_buckets(...)]` is `attention`'s `relative_bias`.
    """
    buckets = integer("t5_buckets: buckets", buckets)
    max_distance = integer("t5_buckets: max_distance", max_distance)
    found = np.empty(max(2 * max_distance + 1, 1), np.int32)
    library().t5_buckets(buckets, max_distance, bool(bidirectional), found)
    return found
