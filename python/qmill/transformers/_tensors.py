"""Hands out each tensor of a GGUF file once, so that none is silently left over."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from qmill._checkpoint import Checkpoint, StoredTensor
from qmill._weight import Weight

Order = npt.NDArray[Any] | slice
"""For each row that the model wants, the file's."""


class Matrix(NamedTuple):
    """A matrix, or a stack of experts' matrices, before it is packed for a device."""

    blocks: npt.NDArray[np.uint8]
    """[rows, row_bytes] or [experts, rows, row_bytes]."""
    format: str
    scale: Tensor | None

    def rows(self, order: Order) -> Matrix:
        return self._replace(blocks=self.blocks[..., order, :])

    def interleaved(self, up: Matrix) -> Matrix:
        """This gate's rows in turn with those of `up`, as a gated product takes them."""
        *stack, width, row_bytes = self.blocks.shape
        blocks = np.stack([self.blocks, up.blocks], axis=-2).reshape(*stack, 2 * width, row_bytes)
        scales, scale = (self.scale, up.scale), None
        if any(own is not None for own in scales):
            pair = [torch.ones(stack) if own is None else own for own in scales]
            scale = torch.stack(pair, dim=1).repeat(1, width)
        return Matrix(blocks, self.format, scale)

    def packed(self, device: str) -> Weight:
        return Weight.from_gguf(self.blocks, self.format, device, self.scale)


class Tensors:
    def __init__(self, path: Path, checkpoint: Checkpoint, device: str) -> None:
        self.path, self.device = path, device
        self.unused = {tensor.name: tensor for tensor in checkpoint.tensors}

    def take(self, name: str, shape: Sequence[int]) -> StoredTensor:
        if name not in self.unused:
            raise OSError(f"{self.path} has no tensor {name}")
        tensor, wanted = self.unused.pop(name), tuple(shape)
        if wanted not in (tensor.shape, (1, *tensor.shape)):  # A vector may stand for one row.
            raise OSError(f"{self.path}: {name} is {list(tensor.shape)}, not {list(shape)}")
        return StoredTensor(name, tensor.type, wanted, tensor.data)

    def refuse(self, leftovers: Iterable[str]) -> None:
        for name in leftovers:
            raise ValueError(f"{self.path} has the tensor {name}, which the model does not use")

    def matrix(self, name: str, shape: Sequence[int]) -> Matrix:
        return self._matrix(self.take(name, shape))

    def weight(self, name: str, shape: Sequence[int], order: Order = slice(None)) -> Weight:
        return self.matrix(name, shape).rows(order).packed(self.device)

    def experts(self, stem: str, count: int, width: int, hidden: int) -> list[Matrix]:
        """The gate, up and down matrices. `stem` has a field for those words."""
        gate_stem, up_stem, down_stem = map(stem.format, ("gate", "up", "down"))
        halves = {f"{gate_stem}.weight": width, f"{up_stem}.weight": width}
        self.split(stem.format("gate_up") + ".weight", halves, hidden, count)
        gate, up = (self._stack(half, (count, width, hidden)) for half in (gate_stem, up_stem))
        if gate.type != up.type:
            raise ValueError(f"{self.path}: {gate.name} and {up.name} must have one type")
        down = self._stack(down_stem, (count, hidden, width))
        return [self._matrix(tensor) for tensor in (gate, up, down)]

    def scale(self, tensor: StoredTensor) -> Tensor | None:
        """What an FP8 or NVFP4 tensor is multiplied by, if anything, on the CPU."""
        if tensor.type not in ("F8_E4M3", "NVFP4"):
            return None
        stem = tensor.name.removesuffix(".weight")
        self.unused.pop(f"{stem}.input_scale", None)
        if f"{stem}.scale" not in self.unused:
            return None
        return self.floats(f"{stem}.scale", tensor.shape[:-2] or (1,)).cpu()

    def floats(self, name: str, shape: Sequence[int]) -> Tensor:
        tensor = self.take(name, shape)
        values = Weight.from_gguf(np.atleast_2d(tensor.rows), tensor.type, "cpu").to_numpy()
        return torch.from_numpy(values).reshape(shape).to(self.device)

    def split(self, whole: str, parts: dict[str, int], cols: int, *stack: int) -> None:
        """If the file has `whole`, offers runs of its rows as tensors with the names in `parts`.

        `stack` is the number of such matrices, if the tensor holds several.
        """
        if whole not in self.unused:
            return
        tensor = self.take(whole, (*stack, sum(parts.values()), cols))
        scale = self.scale(tensor)
        runs = np.split(tensor.rows, np.cumsum([*parts.values()])[:-1], axis=-2)
        for (name, rows), run in zip(parts.items(), runs, strict=True):
            if name in self.unused:
                raise OSError(f"{self.path} has both {whole} and {name}")
            self.unused[name] = StoredTensor(name, tensor.type, (*stack, rows, cols), run.ravel())
            if scale is not None:
                own = name.removesuffix("weight") + "scale"
                self.unused[own] = StoredTensor(own, "F32", scale.shape, scale.numpy().view("u1"))

    def _matrix(self, tensor: StoredTensor) -> Matrix:
        return Matrix(tensor.rows, tensor.type, self.scale(tensor))

    def _stack(self, stem: str, shape: tuple[int, ...]) -> StoredTensor:
        """A module's experts. Early files have a tensor for each."""
        names = [f"{stem.removesuffix('_exps')}.{expert}.weight" for expert in range(shape[0])]
        if names[0] not in self.unused:
            return self.take(f"{stem}.weight", shape)
        parts = [self.take(name, shape[1:]) for name in names]
        if len({part.type for part in parts}) > 1:
            raise ValueError(f"{self.path}: {names[0]} and its fellow experts must have one type")
        return StoredTensor(names[0], parts[0].type, shape, np.concatenate([p.data for p in parts]))
