"""Cuts one rank's share of each layer out of a GGUF file, where vLLM's layers would cut it."""

import itertools
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from qmill._checkpoint import read_decoder
from qmill._ops.torch_library import op_for
from qmill._weight import Weight, _Format
from qmill.torch._modules import Embedding, Experts, Linear
from qmill.torch._parallel import shares
from qmill.transformers._names import Names
from qmill.transformers._tensors import Matrix, Tensors

_OUTSIDE_LAYERS = re.compile(r"(token_embd|output|output_norm|rope_freqs)\.(weight|\w*scale)")


class Rank(NamedTuple):
    number: int
    total: int

    def share(self, count: int, what: str) -> slice:
        return shares(count, self.total, what)[self.number]


class StackedLinear(nn.Module):
    """Projections of one input whose weights cannot be joined, with their outputs side by side."""

    def __init__(self, parts: list[Linear]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self.parts], -1)


class GatedLinear(Linear):
    """`activation(gate(x)) * up(x)` in one kernel. The rows of the two matrices alternate."""

    def __init__(self, weight: Weight, bias: Tensor | None, activation: str) -> None:
        super().__init__(weight, bias)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.operand()
        return op_for("matmul", x)(x, weight, bias=self.bias, activation=self.activation)


class PaddedLinear(Linear):
    """A share of the columns that starts or ends inside a block.

    It holds those blocks whole, and multiplies the other ranks' columns in them by zeros.
    """

    def __init__(self, weight: Weight, bias: Tensor | None, padding: tuple[int, int]) -> None:
        super().__init__(weight, bias)
        self.padding = padding

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(nn.functional.pad(x, self.padding))


class Vocabulary(Linear):
    """A share of the vocabulary's rows, as the output head and, by `lookup`, as the embedding."""

    def __init__(self, weight: Weight, dtype: torch.dtype) -> None:
        super().__init__(weight)
        self.lookup = Embedding(self.weight, dtype)


class SomeExperts(Experts):
    """The experts from `first` on. The op skips an id that lies outside its weights."""

    def __init__(self, gate_up: Weight, down: Weight, first: int) -> None:
        super().__init__(gate_up, down)
        self.first = first

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return super().forward(x, ids - self.first, weights)


class _Projection(NamedTuple):
    matrix: Matrix
    bias: Tensor | None


class Shards:
    """Makes each layer's module for a rank. `at` is a layer's prefix in the file: "blk.3."."""

    def __init__(self, path: Path, device: str) -> None:
        self.decoder, checkpoint = read_decoder(path)
        self.tensors, self.names = (
            Tensors(path, checkpoint, device),
            Names(checkpoint, self.decoder),
        )
        self._device = device

    def qkv(self, at: str, rank: Rank) -> nn.Module:
        """With fewer KV heads than ranks, neighbouring ranks hold the same one."""
        decoder, parts = self.decoder, []
        for letter, heads in zip("qkv", (decoder.heads, *[decoder.kv_heads] * 2), strict=True):
            first, count = rank.number * heads // rank.total, max(1, heads // rank.total)
            own = slice(first * decoder.head_dim, (first + count) * decoder.head_dim)
            parts.append(self._rows(f"{at}attn_{letter}", heads * decoder.head_dim, own))
        return self._stacked(parts)

    def gate_up(self, at: str, rank: Rank, activation: str) -> nn.Module:
        """A `GatedLinear` if the two matrices can be joined, and otherwise both their outputs."""
        width = self.decoder.feed_forward
        own = rank.share(width, "rows")
        gate, up = (self._rows(f"{at}ffn_{name}", width, own) for name in ("gate", "up"))
        if _kind(gate) != _kind(up):
            return self._stacked([gate, up])
        bias = None if gate.bias is None else torch.stack([gate.bias, up.bias], -1).flatten()
        return GatedLinear(
            gate.matrix.interleaved(up.matrix).packed(self._device), bias, activation
        )

    def columns(self, stem: str, cols: int, rank: Rank) -> Linear:
        """A projection back to the residual, whose outputs are summed over the ranks."""
        whole = self._projection(stem, self.decoder.hidden, cols)
        own = rank.share(cols, "columns")
        block = _Format.named(whole.matrix.format).block_values
        before, after = own.start % block, -own.stop % block
        weight = _columns(whole.matrix, own.start - before, own.stop + after).packed(self._device)
        bias = None if rank.number else whole.bias
        return (
            PaddedLinear(weight, bias, (before, after)) if before or after else Linear(weight, bias)
        )

    def vocabulary(self, stem: str, own: slice, padded_rows: int, dtype: torch.dtype) -> Vocabulary:
        shape = (self.decoder.vocab, self.decoder.hidden)
        matrix = self.tensors.matrix(f"{stem}.weight", shape).rows(own)
        # A block of zero bytes holds zeros in every format.
        blocks = np.pad(matrix.blocks, ((0, padded_rows - len(matrix.blocks)), (0, 0)))
        return Vocabulary(matrix._replace(blocks=blocks).packed(self._device), dtype)

    def experts(self, at: str, rank: Rank, whole: bool) -> Experts:
        """A share of each expert's width, or some of the experts. Either sums over the ranks.

        A rank gets whole experts if `whole` says so, or if a share would end inside a block.
        """
        decoder, device = self.decoder, self._device
        count, width = decoder.experts, decoder.expert_width
        gate, up, down = self.tensors.experts(at + "ffn_{}_exps", count, width, decoder.hidden)
        if whole or width % (rank.total * _Format.named(down.format).block_values):
            own = rank.share(count, "experts")
            gate, up, down = (_experts(matrix, own) for matrix in (gate, up, down))
            return SomeExperts(gate.interleaved(up).packed(device), down.packed(device), own.start)
        own = rank.share(width, "rows")
        gate_up = gate.rows(own).interleaved(up.rows(own))
        return Experts(gate_up.packed(device), _columns(down, own.start, own.stop).packed(device))

    def check_all_used(self, layers: set[str]) -> None:
        """Refuses a tensor that neither these layers nor another stage of a pipeline can use."""
        others = {f"blk.{layer}." for layer in range(len(self.decoder.windows))} - layers
        self.tensors.refuse(
            name
            for name in self.tensors.unused
            if not name.startswith(tuple(others)) and not _OUTSIDE_LAYERS.fullmatch(name)
        )

    def _projection(self, stem: str, rows: int, cols: int) -> _Projection:
        bias = self.tensors.floats(f"{stem}.bias", (rows,)) if self.names.has_bias(stem) else None
        return _Projection(self.tensors.matrix(f"{stem}.weight", (rows, cols)), bias)

    def _rows(self, stem: str, rows: int, own: slice) -> _Projection:
        matrix, bias = self._projection(stem, rows, self.decoder.hidden)
        order = np.arange(rows)[self.names.order(stem, rows)][own]
        return _Projection(matrix.rows(order), None if bias is None else bias[order])

    def _stacked(self, parts: list[_Projection]) -> nn.Module:
        """Neighbours that are stored alike become one weight."""
        joined = []
        for _, run in itertools.groupby(parts, _kind):
            matrices, biases = zip(*run, strict=True)
            matrix = matrices[0]._replace(blocks=np.vstack([m.blocks for m in matrices]))
            bias = None if biases[0] is None else torch.cat(biases)
            joined.append(Linear(matrix.packed(self._device), bias))
        return joined[0] if len(joined) == 1 else StackedLinear(joined)


def _kind(part: _Projection) -> object:
    """Equal for projections that can share a weight. One with a scale of its own cannot."""
    return (part.matrix.format, part.bias is None) if part.matrix.scale is None else object()


def _columns(matrix: Matrix, start: int, stop: int) -> Matrix:
    kind = _Format.named(matrix.format)
    first, last = (column // kind.block_values * kind.block_bytes for column in (start, stop))
    return matrix._replace(blocks=matrix.blocks[..., first:last])


def _experts(matrix: Matrix, own: slice) -> Matrix:
    scale = None if matrix.scale is None else matrix.scale[own]
    return Matrix(matrix.blocks[own], matrix.format, scale)
