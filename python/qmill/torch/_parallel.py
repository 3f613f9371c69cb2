"""Layers that are split over the processes of a torch.distributed group."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qmill._ops.torch_library import op_for
from qmill._weight import _Format
from qmill.torch._autocast import autocast
from qmill.torch._modules import Linear


def shares(count: int, ranks: int, what: str) -> list[slice]:
    """`count` things cut into one run for each rank. The earlier ranks get the longer ones."""
    if count < ranks:
        raise ValueError(f"cannot split {count} {what} over {ranks} processes")
    each, extra = divmod(count, ranks)
    starts = [rank * each + min(rank, extra) for rank in range(ranks + 1)]
    return [slice(starts[rank], starts[rank + 1]) for rank in range(ranks)]


class ColumnParallelLinear(nn.Module):
    """Each rank computes the outputs in its slice `features`, from the whole input.

    `blocks` and `bias` are those of the whole layer. The slices end on multiples of `multiple_of`,
    such as a head's size or the next layer's block. With `gather_output`, all get every output.
    """

    def __init__(
        self,
        blocks: Any,
        format: str,
        bias: Any = None,
        *,
        device: Any = None,
        group: Any = None,
        multiple_of: int = 1,
        gather_output: bool = False,
    ) -> None:
        super().__init__()
        rows = len(blocks)
        if multiple_of < 1 or rows % multiple_of:
            raise ValueError(f"multiple_of is {multiple_of}, and must divide the {rows} outputs")
        if bias is not None and len(bias) != rows:
            raise ValueError(f"bias has {len(bias)} entries, and there are {rows} outputs")
        ranks = dist.get_world_size(group)
        runs = shares(rows // multiple_of, ranks, f"runs of {multiple_of} outputs")
        self._widths = [(run.stop - run.start) * multiple_of for run in runs]
        own = runs[dist.get_rank(group)]
        self.features = slice(own.start * multiple_of, own.stop * multiple_of)
        self.group, self.gather_output = group, gather_output
        own_bias = None if bias is None else bias[self.features]
        self.shard = Linear.from_gguf(blocks[self.features], format, own_bias, device)

    def forward(self, x: Tensor) -> Tensor:
        y = self.shard(x)
        if not self.gather_output:
            return y
        # Collectives take pieces of one size, and the first rank's is the largest.
        padded = nn.functional.pad(y, (0, self._widths[0] - y.shape[-1]))
        pieces = [torch.empty_like(padded) for _ in self._widths]
        dist.all_gather(pieces, padded, self.group)
        return torch.cat([p[..., :n] for p, n in zip(pieces, self._widths, strict=True)], -1)


class RowParallelLinear(nn.Module):
    """Each rank takes the inputs in its slice `features`, and all get the whole output.

    `blocks`, uint8 [out_features, row_bytes], and `bias` are those of the whole layer. The slices
    end on blocks, and on multiples of `multiple_of`. The ranks' parts are summed in float32.
    """

    def __init__(
        self,
        blocks: Any,
        format: str,
        bias: Any = None,
        *,
        device: Any = None,
        group: Any = None,
        multiple_of: int | None = None,
    ) -> None:
        super().__init__()
        kind = _Format.named(format)
        run = kind.block_values if multiple_of is None else multiple_of
        run_bytes = run // kind.block_values * kind.block_bytes
        if not str(blocks.dtype).endswith("uint8") or len(blocks.shape) != 2:
            raise ValueError("blocks must be uint8 [out_features, row_bytes]")
        if run < 1 or run % kind.block_values or blocks.shape[1] % run_bytes:
            raise ValueError(
                f"cannot cut {kind.name} rows of {blocks.shape[1]} bytes into runs of {run} inputs"
            )
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        own = shares(blocks.shape[1] // run_bytes, ranks, f"runs of {run} inputs")[rank]
        self.features = slice(own.start * run, own.stop * run)
        self.group = group
        own_blocks = blocks[:, own.start * run_bytes : own.stop * run_bytes]
        self.shard = Linear.from_gguf(own_blocks, format, None if rank else bias, device)

    def forward(self, x: Tensor) -> Tensor:
        x, weight, bias = autocast(x), self.shard.weight.operand(), self.shard.bias
        y = op_for("matmul", x)(x, weight, bias=bias, out_dtype=torch.float32)
        dist.all_reduce(y, group=self.group)
        return y.to(x.dtype)
