"""The transposes of context-parallel (Ulysses) attention. Each copies bit for bit."""

from collections.abc import Iterable

import numpy as np
import numpy.typing as npt

from qmill._frameworks import Tensor, export_input, export_output, export_strided
from qmill._native import kernels, library
from qmill._ops.tracing import traceable
from qmill._options import integer


@traceable(writes=("out", "own"))
def scatter_heads(x: Tensor, out: Tensor, *, own: Tensor | None = None, rank: int = 0) -> Tensor:
    """Gives each rank a slab of heads: [tokens, heads, dim] -> [ranks, tokens, share, dim].

    With fewer heads than ranks, `share` is 1 and neighbouring ranks get the same head. `own`,
    [tokens, share, dim], takes the place of `out[rank]`, which is then not touched.
    """
    kernels().exchange_heads(
        True,
        export_input("scatter_heads: x", x),
        export_output("scatter_heads: out", out),
        None if own is None else export_output("scatter_heads: own", own),
        integer("scatter_heads: rank", rank),
    )
    return out


@traceable(writes=("out",))
def gather_heads(x: Tensor, out: Tensor, *, own: Tensor | None = None, rank: int = 0) -> Tensor:
    """Joins the ranks' slabs: [ranks, tokens, share, dim] -> [tokens, ranks * share, dim].

    `own`, [tokens, share, dim], is read in place of `x[rank]`.
    """
    kernels().exchange_heads(
        False,
        export_input("gather_heads: x", x),
        export_output("gather_heads: out", out),
        export_strided("gather_heads: own", own),
        integer("gather_heads: rank", rank),
    )
    return out


@traceable(writes=("out",))
def join_sequences(x: Tensor, out: Tensor, rows: Tensor) -> Tensor:
    """`out[rows[r, t]] = x[r, t]`: [ranks, tokens, heads, dim] -> [rows, heads, dim].

    `rows` is int32, as from `piece_rows`, and -1 marks padding.
    """
    return _exchange_sequences("join_sequences", True, x, out, rows)


@traceable(writes=("out",))
def cut_sequences(x: Tensor, out: Tensor, rows: Tensor) -> Tensor:
    """The reverse of `join_sequences`. Padding becomes zeros."""
    return _exchange_sequences("cut_sequences", False, x, out, rows)


def piece_rows(lengths: Iterable[int], ranks: int) -> npt.NDArray[np.int32]:
    """The `rows` of sequences that are each padded to a multiple of `ranks` and cut evenly.

    Rank r holds piece r of each sequence in turn.
    """
    if not isinstance(lengths, Iterable):
        raise ValueError(f"piece_rows: lengths is {lengths!r}, and must hold each sequence's")
    counts = [integer("piece_rows: a length", length) for length in lengths]
    rows = library().piece_rows(counts, integer("piece_rows: ranks", ranks))
    return np.array(np.from_dlpack(rows), np.int32)


def _exchange_sequences(op: str, joins: bool, x: Tensor, out: Tensor, rows: Tensor) -> Tensor:
    source, target = export_input(f"{op}: x", x), export_output(f"{op}: out", out)
    kernels().exchange_sequences(joins, source, target, export_input(f"{op}: rows", rows))
    return out
