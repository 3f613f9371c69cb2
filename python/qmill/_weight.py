"""A quantized matrix in its device's layout."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from qmill._frameworks import Tensor, export, framework_of
from qmill._native import ffi, library, resolve_device

_DENSE_TYPES = {"F32": np.float32, "F16": np.float16}


@dataclass(frozen=True)
class _Format:
    id: int
    name: str
    block_values: int
    block_bytes: int

    @staticmethod
    def named(name: object) -> _Format:
        """`name` is a string, or a member of the `gguf` package's enumeration."""
        return _Format(*library().describe_format(str(getattr(name, "name", name))))

    def empty_blocks(self, rows: int, cols: int) -> npt.NDArray[np.uint8]:
        return np.empty((rows, cols // self.block_values * self.block_bytes), np.uint8)


class Weight:
    """A matrix [N, K] that stays quantized. Make one with `from_gguf` or `quantize`."""

    def __init__(self, packed: Any, format: _Format, rows: int, cols: int, device: str) -> None:
        self._format = format
        self._device = device
        self._shape = (rows, cols)
        self._arguments = (packed, format.id, rows, cols)

    @classmethod
    def from_gguf(cls, blocks: Tensor, format: str, device: str = "auto") -> Weight:
        """Copies `blocks`, uint8 [N, row_bytes] as a GGUF file stores them, to `device`."""
        kind = _Format.named(format)
        data = _host_matrix("blocks", blocks)
        if data.dtype == _DENSE_TYPES.get(kind.name, np.uint8):
            data = data.view(np.uint8)
        if data.dtype != np.uint8:
            raise ValueError(f"blocks is {data.dtype}, and must be uint8")
        rows, row_bytes = data.shape
        if row_bytes % kind.block_bytes:
            raise ValueError(
                f"blocks has rows of {row_bytes} bytes, which is not a whole number of "
                f"{kind.name} blocks of {kind.block_bytes}"
            )
        cols = row_bytes // kind.block_bytes * kind.block_values
        device = resolve_device(device)
        packed = library().pack_weight(
            export("blocks", data), kind.id, rows, cols, ffi().device(device)
        )
        return cls(packed, kind, rows, cols, device)

    @classmethod
    def quantize(cls, matrix: Tensor, format: str, device: str = "auto") -> Weight:
        """Rounds `matrix`, floats [N, K], to the blocks that `gguf.quantize` would give."""
        kind = _Format.named(format)
        values = _host_matrix("matrix", matrix)
        if values.dtype.kind != "f":
            raise ValueError(f"matrix is {values.dtype}, and must hold floats")
        rows, cols = values.shape
        if cols % kind.block_values:
            raise ValueError(
                f"matrix has {cols} columns, and {kind.name} has blocks of {kind.block_values}"
            )
        blocks = kind.empty_blocks(rows, cols)
        library().quantize(export("matrix", values.astype(np.float32, copy=False)), kind.id, blocks)
        return cls.from_gguf(blocks, format, device)

    @property
    def shape(self) -> tuple[int, int]:
        """(N, K): outputs, then inputs."""
        return self._shape

    @property
    def format(self) -> str:
        return self._format.name

    @property
    def device(self) -> str:
        return self._device

    def to_gguf(self) -> npt.NDArray[np.uint8]:
        """The exact inverse of `from_gguf`."""
        blocks = self._format.empty_blocks(*self._shape)
        library().unpack_weight(*self._arguments, blocks)
        return blocks

    def to_numpy(self) -> npt.NDArray[np.float32]:
        """The values, float32 [N, K], decoded exactly."""
        values = np.empty(self._shape, np.float32)
        library().decode_weight(*self._arguments, values)
        return values

    def __repr__(self) -> str:
        return f"Weight({self.format}, shape={self.shape}, device={self.device!r})"


def _host_matrix(name: str, tensor: Tensor) -> npt.NDArray[Any]:
    array = framework_of(name, tensor).to_host(tensor)
    if array.ndim != 2:
        note = " (weights with experts are not implemented)" if array.ndim == 3 else ""
        raise ValueError(f"{name} has shape {list(array.shape)}, and must have two axes{note}")
    return np.require(array, requirements=["C", "A"])
