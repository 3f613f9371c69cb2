"""A quantized matrix in its device's layout."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from qmill import _named_tensors
from qmill._frameworks import Tensor, export, framework_of, torch_view
from qmill._named_tensors import NamedFormat
from qmill._native import ffi, library, resolve_device
from qmill._options import integer
from qmill._records import records

_DENSE_TYPES = {"F32": np.float32, "F16": np.float16}
_GROUPED_IDS = {"GPTQ": 1000, "GPTQ_V2": 1001, "AWQ": 1002}


# Pickles of `qmill.torch` modules name the next two classes, their fields and this module.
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

    def empty_blocks(self, shape: tuple[int, ...]) -> npt.NDArray[np.uint8]:
        return np.empty((*shape[:-1], shape[-1] // self.block_values * self.block_bytes), np.uint8)


@dataclass(frozen=True)
class _Grouped:
    """The format of a GPTQ or AWQ weight."""

    id: int
    name: str
    bits: int
    group_size: int
    tensors: dict[str, tuple[tuple[int, ...], np.dtype[Any]]]  # The shape and type of each.


class Weight:
    """A matrix [N, K], or E experts' matrices [E, N, K], that stays quantized.

    Make one with `from_gguf`, `from_gptq`, `from_awq`, `from_tensors` or `quantize`.
    """

    def __init__(
        self,
        packed: Any,
        format: _Format | _Grouped | NamedFormat,
        shape: tuple[int, ...],
        device: str,
    ) -> None:
        self._format = format
        self._device = device
        self._shape = shape
        self._descriptor: Sequence[int] = (format.id, *shape)
        self._exported = ffi().Array(_weight_record(packed, self._descriptor))
        self._tensor = torch_view(packed)

    @classmethod
    def _over(cls, packed: Any, descriptor: Sequence[int], format: Any = None) -> Weight:
        """A weight over a Torch tensor's bytes. `descriptor` is another's `_descriptor`.

        Ops need no `format`.
        """
        weight = cls.__new__(cls)
        weight._format, weight._device = format, ""
        weight._shape = tuple(descriptor[1:])
        weight._descriptor, weight._exported = tuple(descriptor), None
        weight._tensor = packed
        return weight

    @property
    def _record(self) -> object:
        """The weight as the library takes it."""
        if self._exported is None:
            return _weight_record(self._tensor, self._descriptor)
        return self._exported

    @classmethod
    def from_gguf(
        cls, blocks: Tensor, format: str, device: str = "auto", scale: Tensor | None = None
    ) -> Weight:
        """Copies `blocks`, uint8 [N, row_bytes] or [E, N, row_bytes] as in a GGUF file.

        `scale`, [1] or [E], is the tensor that a file may have beside one of F8_E4M3 or NVFP4.
        """
        kind = _Format.named(format)
        if scale is not None:
            if kind.name not in ("F8_E4M3", "NVFP4"):
                raise ValueError(f"only F8_E4M3 and NVFP4 take a scale, and this is {kind.name}")
            return cls._from_named(
                {"weight": blocks, "scale": scale}, (128, 128), device, kind.name
            )
        data = _host_matrix("blocks", blocks)
        if data.dtype == _DENSE_TYPES.get(kind.name, np.uint8):
            data = data.view(np.uint8)
        if data.dtype != np.uint8:
            raise ValueError(f"blocks is {data.dtype}, and must be uint8")
        row_bytes = data.shape[-1]
        if row_bytes % kind.block_bytes:
            raise ValueError(
                f"blocks has rows of {row_bytes} bytes, which is not a whole number of "
                f"{kind.name} blocks of {kind.block_bytes}"
            )
        shape = (*data.shape[:-1], row_bytes // kind.block_bytes * kind.block_values)
        device = resolve_device(device)
        pack = library().pack_weight if data.ndim == 2 else library().pack_experts
        packed = pack(export("blocks", data), kind.id, *shape, ffi().device(device))
        return cls(packed, kind, shape, device)

    @classmethod
    def from_gptq(
        cls,
        qweight: Tensor,
        qzeros: Tensor,
        scales: Tensor,
        g_idx: Tensor | None = None,
        bits: int = 4,
        group_size: int = 128,
        version: int = 1,
        device: str = "auto",
    ) -> Weight:
        """Copies a layer of a GPTQ checkpoint. `version` is 2 if its format is "gptq_v2"."""
        if integer("version", version) not in (1, 2):
            raise ValueError(f"version is {version!r}, and must be 1 or 2")
        tensors = {"qweight": qweight, "qzeros": qzeros, "scales": scales}
        if g_idx is not None:
            tensors["g_idx"] = _as_int32("g_idx", g_idx)
        name = "GPTQ" if version == 1 else "GPTQ_V2"
        return cls._from_grouped(name, tensors, bits, group_size, device)

    @classmethod
    def from_awq(
        cls,
        qweight: Tensor,
        qzeros: Tensor,
        scales: Tensor,
        group_size: int = 128,
        device: str = "auto",
    ) -> Weight:
        """Copies a layer of a 4-bit AWQ checkpoint whose version is "gemm"."""
        tensors = {"qweight": qweight, "qzeros": qzeros, "scales": scales}
        return cls._from_grouped("AWQ", tensors, 4, group_size, device)

    @classmethod
    def _from_grouped(
        cls, format: str, tensors: dict[str, Tensor], bits: int, group_size: int, device: str
    ) -> Weight:
        bits, group_size = integer("bits", bits), integer("group_size", group_size)
        arrays = {name: _host_array(name, tensor) for name, tensor in tensors.items()}
        device = resolve_device(device)
        record = _grouped_record(format, bits, group_size, arrays)
        packed, key, rows, cols = library().pack_grouped(record, ffi().device(device))
        layouts = {name: (array.shape, array.dtype) for name, array in arrays.items()}
        return cls(packed, _Grouped(key, format, bits, group_size, layouts), (rows, cols), device)

    @classmethod
    def from_tensors(
        cls,
        tensors: Mapping[str, Tensor],
        block_size: Sequence[int] = (128, 128),
        device: str = "auto",
    ) -> Weight:
        """Copies a layer of an FP8, NVFP4 or compressed-tensors checkpoint.

        `tensors` has the layer's own names, such as "weight" and "weight_scale_inv". `block_size`
        is the rows and columns that share a scale, where the shapes do not show that.
        """
        sizes = [integer("block_size", size) for size in block_size]
        if len(sizes) != 2 or min(sizes) < 1:
            raise ValueError(f"block_size is {block_size!r}, and must be two positive numbers")
        return cls._from_named(tensors, (sizes[0], sizes[1]), device)

    @classmethod
    def _from_named(
        cls,
        tensors: Mapping[str, Tensor],
        block_size: tuple[int, int],
        device: str,
        format: str = "",
    ) -> Weight:
        arrays = {name: _host_array(name, tensor) for name, tensor in tensors.items()}
        format = format or _named_tensors.format_name(arrays)
        device = resolve_device(device)
        return cls(*_named_tensors.pack(format, arrays, block_size, device), device)

    @classmethod
    def quantize(cls, matrix: Tensor, format: str, device: str = "auto") -> Weight:
        """Rounds `matrix`, floats [N, K] or [E, N, K], to the blocks that `gguf.quantize` gives."""
        kind = _Format.named(format)
        values = _host_matrix("matrix", matrix)
        if values.dtype.kind != "f":
            raise ValueError(f"matrix is {values.dtype}, and must hold floats")
        cols = values.shape[-1]
        if cols % kind.block_values:
            raise ValueError(
                f"matrix has {cols} columns, and {kind.name} has blocks of {kind.block_values}"
            )
        blocks = kind.empty_blocks(values.shape)
        library().quantize(export("matrix", values.astype(np.float32, copy=False)), kind.id, blocks)
        return cls.from_gguf(blocks, format, device)

    @property
    def shape(self) -> tuple[int, ...]:
        """(N, K) or (E, N, K): experts, outputs, inputs."""
        return self._shape

    @property
    def format(self) -> str:
        return self._format.name

    @property
    def device(self) -> str:
        return self._device or str(self._tensor.device)

    def to_gguf(self) -> npt.NDArray[np.uint8]:
        """The exact inverse of `from_gguf`."""
        if not isinstance(self._format, _Format):
            raise ValueError(f"this {self.format} weight is several tensors: use to_tensors")
        blocks = self._format.empty_blocks(self._shape)
        unpack = library().unpack_weight if blocks.ndim == 2 else library().unpack_experts
        unpack(self._record, blocks)
        return blocks

    def to_tensors(self) -> dict[str, npt.NDArray[Any]]:
        """The exact inverse of `from_gptq`, `from_awq` and `from_tensors`: the tensors, by name."""
        if isinstance(self._format, NamedFormat):
            return _named_tensors.unpack(self._format, self._record)
        if not isinstance(kind := self._format, _Grouped):
            raise ValueError(f"this {self.format} weight is GGUF blocks: use to_gguf")
        arrays = {name: np.zeros(*layout) for name, layout in kind.tensors.items()}
        record = _grouped_record(kind.name, kind.bits, kind.group_size, arrays)
        library().unpack_grouped(self._record, record)
        return arrays

    def to_numpy(self) -> npt.NDArray[np.float32]:
        """The values, float32 of this weight's shape, decoded exactly."""
        if len(self._shape) == 3:
            return np.stack([expert.to_numpy() for expert in self._experts()])
        values = np.empty(self._shape, np.float32)
        library().decode_weight(self._record, values)
        return values

    def _experts(self) -> Iterator[Weight]:
        if not isinstance(kind := self._format, NamedFormat):
            return (Weight.from_gguf(b, self.format, self.device) for b in self.to_gguf())
        arrays = self.to_tensors()
        shares = (_named_tensors.expert_of(arrays, expert) for expert in range(self._shape[0]))
        return (Weight._from_named(own, kind.block_size, self.device, kind.name) for own in shares)

    def __repr__(self) -> str:
        return f"Weight({self.format}, shape={self.shape}, device={self.device!r})"


def _weight_record(packed: Any, descriptor: Sequence[int]) -> object:
    """`descriptor` is the format's key and then the shape."""
    if len(descriptor) == 3:
        format, rows, cols = descriptor
        return records.Weight(packed=packed, format=format, rows=rows, cols=cols)
    format, count, rows, cols = descriptor
    return records.ExpertWeights(packed=packed, format=format, count=count, rows=rows, cols=cols)


def _host_array(name: str, tensor: Tensor) -> npt.NDArray[Any]:
    return np.require(framework_of(name, tensor).to_host(tensor), requirements=["C", "A"])


def _host_matrix(name: str, tensor: Tensor) -> npt.NDArray[Any]:
    array = _host_array(name, tensor)
    if array.ndim not in (2, 3):
        raise ValueError(f"{name} has shape {list(array.shape)}, and must have two axes or three")
    return array


def _as_int32(name: str, tensor: Tensor) -> npt.NDArray[Any]:
    """Narrows integers of any width. Other types are left for the library to refuse."""
    array = _host_array(name, tensor)
    if array.dtype.kind not in "iu":
        return array
    narrow = array.astype(np.int32)
    if not np.array_equal(narrow, array):
        raise ValueError(f"{name} holds a number that does not fit 32 bits")
    return narrow


def _grouped_record(
    format: str, bits: int, group_size: int, arrays: dict[str, npt.NDArray[Any]]
) -> object:
    tensors = {name: export(name, array) for name, array in arrays.items()}
    return records.GroupedTensors(
        format=_GROUPED_IDS[format], bits=bits, group_size=group_size, **tensors
    )
