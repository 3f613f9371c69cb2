"""Attention over a sequence whose tokens are spread over the ranks of a group."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import qmill
from qmill._ops.torch_library import without_gradient
from qmill._options import integer
from qmill.torch._autocast import autocast


def ulysses_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    *,
    scale: float | None = None,
    lengths: Sequence[int] | None = None,
    group: Any = None,
) -> Tensor:
    """Self-attention on this rank's tokens, [batch, tokens, heads, dim], over those of all ranks.

    One all-to-all gives each rank every token of some heads, and another undoes that. The ranks
    hold consecutive stretches. `lengths` is each one's token count, if they are not all equal.
    """
    q, k, v = autocast(q), autocast(k), autocast(v)
    ranks, rank = dist.get_world_size(group), dist.get_rank(group)
    if any(x.ndim != 4 or x.shape[:2] != q.shape[:2] or x.dtype != q.dtype for x in (q, k, v)):
        raise ValueError("q, k and v must be [batch, tokens, heads, dim], of one type and length")
    heads, kv_heads = q.shape[2], k.shape[2]
    if v.shape[2] != kv_heads or not kv_heads or heads % kv_heads:
        raise ValueError(f"q, k and v have {heads}, {kv_heads} and {v.shape[2]} heads")
    if heads % ranks or (kv_heads % ranks and ranks % kv_heads):
        raise ValueError(f"cannot split {heads} and {kv_heads} heads over {ranks} processes")
    given = [q.shape[1]] * ranks if lengths is None else lengths
    every = [integer("each of lengths", length) for length in given]
    if len(every) != ranks or every[rank] != q.shape[1] or min(every) < 0:
        raise ValueError(f"lengths is {every}, and rank {rank} of {ranks} has {q.shape[1]} tokens")
    return without_gradient("ulysses_attention", _attend, q, k, v, causal, scale, every, group)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    scale: float | None,
    lengths: list[int],
    group: Any,
) -> Tensor:
    ranks, (batch, tokens) = len(lengths), q.shape[:2]
    own, total = batch * tokens, batch * sum(lengths)
    numbers = torch.arange(total, dtype=torch.int32, device=q.device).view(batch, sum(lengths))
    pieces = [piece.flatten() for piece in numbers.split(lengths, 1)]
    rows = nn.utils.rnn.pad_sequence(pieces, batch_first=True, padding_value=-1)

    # One row holds a token's share of q, k and v, so that one all-to-all carries all three.
    shapes = [(max(1, x.shape[2] // ranks), x.shape[3]) for x in (q, k, v)]
    widths = [share * dim for share, dim in shapes]

    def parts(fused: Tensor) -> list[Tensor]:
        return [x.unflatten(2, s) for x, s in zip(fused.split(widths, 2), shapes, strict=True)]

    def exchanged(sent: Tensor) -> Tensor:
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        return received

    sent = q.new_empty((*rows.shape, sum(widths)))
    for x, part in zip((q, k, v), parts(sent[:, :own]), strict=True):
        qmill.scatter_heads(x.flatten(0, 1), part)
    whole = q.new_empty((total, 1, sum(widths)))
    qmill.join_sequences(exchanged(sent)[:, :, None], whole, rows)
    queries, keys, values = parts(whole.view(*numbers.shape, sum(widths)))
    attended = qmill.attention(queries, keys, values, causal, scale=scale)

    sent = q.new_empty((*rows.shape, *attended.shape[2:]))
    qmill.cut_sequences(attended.flatten(0, 1), sent, rows)
    out = q.new_empty((batch, tokens, q.shape[2], v.shape[3]))
    qmill.gather_heads(exchanged(sent)[:, :own], out.flatten(0, 1))
    return out
