"""Fused attention over tensors."""

import operator
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

import numpy as np
import numpy.typing as npt

from qmill._frameworks import Tensor, export_named, export_strided, framework_of
from qmill._native import library
from qmill._tracing import traceable

if TYPE_CHECKING:
    from typing_extensions import Unpack


class BlockSparsity(NamedTuple):
    """A query in block I of head h sees the keys of block J if `I - J < local_blocks`, or if
    `(J + h * step + 1) % vertical_stride == 0`.

    `step` is `max(1, vertical_stride // heads)` with `per_head`, and 0 without.
    """

    block_size: int
    local_blocks: int = 1
    vertical_stride: int = 1
    per_head: bool = False


class Rules(TypedDict, total=False):
    """Which keys a query sees and how it scores them. None stands for the default."""

    scale: float | None
    window: int | None
    sink_tokens: int | None
    block_sparsity: BlockSparsity | None
    mask: Tensor | None
    soft_cap: float | None
    alibi_slopes: Tensor | None
    relative_bias: Tensor | None
    bias: Tensor | None
    sink_logits: Tensor | None
    path: str | None


def pack_rules(op: str, rules: Rules) -> list[object]:
    """`rules` in the order in which the library's `AttentionRules::of` reads them."""
    if unknown := rules.keys() - Rules.__annotations__.keys():
        raise TypeError(f"{op}() got an unexpected keyword argument {min(unknown)!r}")
    if rules.get("window") == 0:
        raise ValueError(f"{op}: window is 0, and must be positive or None")
    given: dict[str, Any] = dict(rules)
    blocks = BlockSparsity(*(given.get("block_sparsity") or [0]))
    integers = (given.get("window") or 0, given.get("sink_tokens") or 0, *blocks)
    tensors = [
        export_strided(f"{op}: {name}", given.get(name))
        for name in ("mask", "alibi_slopes", "relative_bias", "bias", "sink_logits")
    ]
    reals = [None if (x := given.get(name)) is None else float(x) for name in ("scale", "soft_cap")]
    path = given.get("path") or "auto"
    return [*(int(operator.index(x)) for x in integers), tensors[0], *reals, *tensors[1:], path]


@traceable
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
    out_dtype: Any = None,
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
    framework = framework_of("attention: q", q)
    inputs = export_named("attention", q=q, k=k, v=v)
    bounds = export_named(
        "attention",
        query_lengths=query_lengths,
        query_starts=query_starts,
        key_lengths=key_lengths,
        key_starts=key_starts,
    )
    framework_of("attention: k", k)
    framework_of("attention: v", v)
    rows = tuple(q.shape[:-1])
    out = framework.empty(q, (*rows, *v.shape[-1:]), out_dtype)
    lse = framework.empty(q, rows, "float32") if return_lse else None
    library().attention(
        *inputs,
        out,
        lse,
        *bounds,
        bool(causal),
        pack_rules("attention", rules),
    )
    if lse is None:
        return framework.result(q, out)
    return framework.result(q, out), framework.result(q, lse)


def t5_buckets(
    buckets: int, max_distance: int, bidirectional: bool = True
) -> npt.NDArray[np.int32]:
    """T5's bucket for each distance from `-max_distance` to `max_distance`.

    For a [heads, buckets] table, `table[:, t5_buckets(...)]` is `attention`'s `relative_bias`.
    """
    found = np.empty(max(2 * max_distance + 1, 1), np.int32)
    library().t5_buckets(buckets, max_distance, bool(bidirectional), found)
    return found
