"""Attention over a sequence whose tokens are spread over the ranks of a group."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from qmill.torch._attention import attention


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
    ranks, rank = dist.get_world_size(group), dist.get_rank(group)
    if any(x.ndim != 4 or x.shape[:2] != q.shape[:2] for x in (q, k, v)):
        raise ValueError("q, k and v must be [batch, tokens, heads, dim], with the same tokens")
    if q.shape[2] % ranks or k.shape[2] % ranks:
        raise ValueError(f"cannot split {q.shape[2]} and {k.shape[2]} heads over {ranks} processes")
    own = [q.shape[1]] * ranks
    every = own if lengths is None else list(lengths)
    if len(every) != ranks or every[rank] != q.shape[1]:
        raise ValueError(f"lengths is {every}, and rank {rank} of {ranks} has {q.shape[1]} tokens")

    def exchange(x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Along the first axis, which is that of the tokens."""
        out = x.new_empty((sum(received), *x.shape[1:]))
        dist.all_to_all_single(out, x.contiguous(), received, sent, group)
        return out

    def whole_sequence(x: Tensor) -> Tensor:
        by_rank = torch.einsum("btrhd->rtbhd", x.unflatten(2, (ranks, -1)))
        return exchange(by_rank.flatten(0, 1), own, every).transpose(0, 1)

    out = attention(whole_sequence(q), whole_sequence(k), whole_sequence(v), causal, scale=scale)
    by_rank = exchange(out.transpose(0, 1), every, own).unflatten(0, (ranks, q.shape[1]))
    return torch.einsum("rtbhd->btrhd", by_rank).flatten(2, 3)
