"""Hands out each tensor of a GGUF file once, so that none is silently left over."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from qmill._checkpoint import Checkpoint, StoredTensor
from qmill._weight import Weight

Order = npt.NDArray[Any] | slice
"""For each row that the model wants, the file's."""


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

    def weight(self, name: str, shape: Sequence[int], order: Order = slice(None)) -> Weight:
        tensor = self.take(name, shape)
        return Weight.from_gguf(tensor.rows[order], tensor.type, self.device, self.scale(tensor))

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
