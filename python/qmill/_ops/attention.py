"""Fused attention over tensors."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

import numpy as np
import numpy.typing as npt

from qmill._frameworks import DType, Tensor, export_input, export_named, framework_of
from qmill._native import kernels, library, without_kernels
from qmill._ops.tracing import traceable
from qmill._options import integer, real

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


def _window(name: str, value: int) -> int:
    if (window := integer(name, value)) == 0:
        raise ValueError(f"{name} is 0, and must be positive or None")
    return window


def _blocks(name: str, value: BlockSparsity) -> list[int]:
    if not isinstance(value, tuple | list) or not 1 <= len(value) <= 4 or value[0] == 0:
        raise ValueError(f"{name} is {value!r}, and must be a BlockSparsity with a positive size")
    *counts, per_head = BlockSparsity(*value)
    return [*(integer(f"{name}'s count", count) for count in counts), int(bool(per_head))]


_RULES: dict[str, tuple[Any, Callable[[str, Any], Any]]] = {
    "window": (0, _window),
    "sink_tokens": (1, integer),
    "block_sparsity": (slice(2, 6), _blocks),
    "mask": (6, export_input),
    "scale": (7, real),
    "soft_cap": (8, real),
    "alibi_slopes": (9, export_input),
    "relative_bias": (10, export_input),
    "bias": (11, export_input),
    "sink_logits": (12, export_input),
    "path": (13, lambda _, path: str(path)),
}
"""Where the library's `AttentionRules::of` reads each rule, and what checks it."""

_NO_RULES: list[object] = [0, 0, 0, 1, 1, 0, *[None] * 7, "auto"]


def pack_rules(op: str, rules: Rules) -> list[object]:
    if not rules:
        return _NO_RULES
    if unknown := rules.keys() - Rules.__annotations__.keys():
        raise TypeError(f"{op}() got an unexpected keyword argument {min(unknown)!r}")
    packed = _NO_RULES.copy()
    given: dict[str, Any] = dict(rules)
    for name, value in given.items():
        if value is not None:
            place, convert = _RULES[name]
            packed[place] = convert(f"{op}: {name}", value)
    return packed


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
    framework = framework_of("attention: q", q)
    inputs = [export_input(f"attention: {name}", x) for name, x in (("q", q), ("k", k), ("v", v))]
    bounds = export_named(
        "attention",
        query_lengths=query_lengths,
        query_starts=query_starts,
        key_lengths=key_lengths,
        key_starts=key_starts,
    )
    rows = tuple(q.shape[:-1])
    out = framework.empty(q, (*rows, *v.shape[-1:]), out_dtype)
    lse = framework.empty(q, rows, "float32") if return_lse else None
    kernels().attention(
        *inputs,
        out,
        lse,
        *bounds,
        bool(causal),
        pack_rules("attention", rules),
        False,
    )
    if lse is None:
        return framework.result(q, out)
    return framework.result(q, out), framework.result(q, lse)


def describe_attention(*args: Any, **options: Any) -> str:
    """The kernel and work split that `attention` would use for these arguments, as a line."""
    with without_kernels() as launches:
        attention(*args, **options)
    return str(library().attention(*launches[0][:-1], True))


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
