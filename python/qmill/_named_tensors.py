"""Layers of FP8, NVFP4 and compressed-tensors checkpoints, by the names of their tensors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from qmill._frameworks import export
from qmill._native import ffi, library
from qmill._records import records

Arrays = Mapping[str, npt.NDArray[Any]]

_IDS = {"NVFP4": 40, "F8_E4M3": 43, "COMPRESSED_INT": 1003, "I8": 1011}
_SCALES = ("weight_scale_2", "weight_global_scale", "weight_scale_inv", "weight_scale", "scale")
"""The names of a layer's float scales. NVFP4's `weight_scale` comes second to its own."""
_KEPT = (
    "weight_shape",
    "weight_global_scale",  # A packed weight holds its reciprocal.
    "input_scale",
    "input_zero_point",
    "input_global_scale",
    "activation_scale",
)
"""Small tensors that are given back as they came."""


# Pickles of `qmill.torch` modules name this class, its fields and this module.
@dataclass(frozen=True)
class NamedFormat:
    id: int
    name: str
    block_size: tuple[int, int]
    tensors: dict[str, tuple[tuple[int, ...], np.dtype[Any]]]  # The shape and type of each.
    kept: dict[str, npt.NDArray[Any]]


def format_name(arrays: Arrays) -> str:
    """The format that a layer's tensors show."""
    if "weight_scale_2" in arrays or "weight_global_scale" in arrays:
        return "NVFP4"
    codes = _codes(arrays)
    if codes.dtype.kind != "i":
        return "F8_E4M3"
    by_row = "weight_scale" in arrays and arrays["weight_scale"].shape[-1:] in ((), (1,))
    symmetric = arrays.keys().isdisjoint({"weight_zero_point", "weight_g_idx"})
    return "I8" if codes.dtype == np.int8 and by_row and symmetric else "COMPRESSED_INT"


def pack(
    name: str, arrays: Arrays, block_size: tuple[int, int], device: str
) -> tuple[Any, NamedFormat, tuple[int, ...]]:
    """The packed bytes, their format and the weight's shape."""
    experts = _codes(arrays).shape[:-2]
    layer = _Layer(name, arrays, block_size)
    if name == "COMPRESSED_INT":
        result = library().pack_grouped(layer.integers(), ffi().device(device))
    else:
        run = library().pack_scaled_experts if experts else library().pack_scaled
        result = run(layer.floats(layer.scales()), ffi().device(device))
    if unused := min(arrays.keys() - layer.used - set(_KEPT), default=None):
        raise ValueError(f"the tensors have {unused}, which qmill does not implement for {name}")
    packed, key, *shape = result
    layouts = {part: (array.shape, array.dtype) for part, array in arrays.items()}
    kept = {part: array.copy() for part, array in arrays.items() if part in _KEPT}
    return packed, NamedFormat(key, name, block_size, layouts, kept), (*experts, *shape)


def unpack(kind: NamedFormat, weight: object) -> dict[str, npt.NDArray[Any]]:
    """`weight` is the record of what `pack` gave."""
    kept = {part: array.copy() for part, array in kind.kept.items()}
    arrays = {part: np.zeros(*layout) for part, layout in kind.tensors.items()} | kept
    layer = _Layer(kind.name, arrays, kind.block_size)
    if kind.name == "COMPRESSED_INT":
        library().unpack_grouped(weight, layer.integers())
        return arrays
    scales = layer.scales()
    run = library().unpack_scaled_experts if scales.ndim == 3 else library().unpack_scaled
    run(weight, layer.floats(scales))
    if layer.scale_name is not None and layer.scale_name not in kept:
        arrays[layer.scale_name][...] = scales.reshape(arrays[layer.scale_name].shape)
    return arrays


def expert_of(arrays: Arrays, expert: int) -> dict[str, npt.NDArray[Any]]:
    """One expert's share of the tensors that its weight is made of."""
    needed = (part for part in arrays if part not in _KEPT or part in _SCALES)
    return {part: arrays[part][expert, ...] for part in needed}


def _codes(arrays: Arrays) -> npt.NDArray[Any]:
    name = "weight_packed" if "weight_packed" in arrays else "weight"
    if name not in arrays:
        raise ValueError(f"the tensors are {list(arrays)}, with neither weight nor weight_packed")
    if arrays[name].ndim not in (2, 3):
        raise ValueError(f"{name} has shape {list(arrays[name].shape)}, and must have 2 or 3 axes")
    return arrays[name]


class _Layer:
    """Makes the library's records, over the arrays themselves, and notes which those take."""

    def __init__(self, name: str, arrays: Arrays, block_size: tuple[int, int]) -> None:
        self._name, self._arrays, self._block_size = name, arrays, block_size
        self._codes = _codes(arrays)
        self.used = {"weight_packed" if "weight_packed" in arrays else "weight"}
        self.scale_name = next((part for part in _SCALES if part in arrays), None)

    def scales(self) -> npt.NDArray[np.float32]:
        """A copy of the float scales, with two axes after any of the experts."""
        experts = self._codes.shape[:-2]
        if self.scale_name is None:
            return np.ones((*experts, 1, 1), np.float32)
        stored = self._take(self.scale_name)
        if stored.dtype.kind != "f" or stored.size == 0 or stored.shape[: len(experts)] != experts:
            raise ValueError(
                f"{self.scale_name} is {stored.dtype} {list(stored.shape)}, and must hold floats"
                + (" for each expert" if experts else "")
            )
        down = stored.shape[len(experts) :][:1] or (1,)
        scales = stored.astype(np.float32).reshape(*experts, *down, -1)
        with np.errstate(divide="ignore"):  # The library refuses the infinity.
            return np.reciprocal(scales) if self.scale_name == "weight_global_scale" else scales

    def floats(self, scales: npt.NDArray[np.float32]) -> object:
        """A record of `ScaledTensors`, or a list with each expert's."""
        codes = self._codes.view(np.uint8) if self._name == "I8" else self._codes
        tensors = {"codes": codes, "scales": scales}
        if self._name == "NVFP4" and self.scale_name != "scale":  # Only GGUF's blocks hold them.
            tensors["group_scales"] = self._take("weight_scale")
        rows, cols = self._block_size

        def record(index: Any) -> object:
            views = {part: export(part, array[index]) for part, array in tensors.items()}
            return records.ScaledTensors(
                _IDS[self._name], block_rows=rows, block_cols=cols, **views
            )

        if self._codes.ndim == 2:
            return record(...)
        if any(array.shape[:1] != self._codes.shape[:1] for array in tensors.values()):
            raise ValueError("weight_scale must have the experts on its first axis")
        return [record(expert) for expert in range(len(self._codes))]

    def integers(self) -> object:
        """A record of `GroupedTensors`."""
        if self._codes.ndim == 3 or 0 in self._codes.shape:
            raise ValueError(f"integer codes must be a matrix, not {list(self._codes.shape)}")
        rows, cols = self._codes.shape
        if self._codes.dtype != np.int8:
            cols = int(self._take("weight_shape").flat[-1])
        tensors = {"qweight": self._codes, "scales": self._take("weight_scale")}
        for field, part in {"qzeros": "weight_zero_point", "g_idx": "weight_g_idx"}.items():
            if part in self._arrays:
                tensors[field] = self._take(part)
        groups = tensors["scales"].size // rows
        whole = groups > 0 and cols % groups == 0 and -(-cols // self._block_size[1]) != groups
        views = {
            field: export(field, array.view(np.uint8) if array.dtype == np.int8 else array)
            for field, array in tensors.items()
        }
        return records.GroupedTensors(
            format=_IDS[self._name],
            bits=8 * self._codes[0].nbytes // max(cols, 1),
            group_size=cols // groups if whole else self._block_size[1],
            **views,
        )

    def _take(self, name: str) -> npt.NDArray[Any]:
        if name not in self._arrays:
            raise ValueError(f"the tensors lack {name}, which {self._name} needs")
        self.used.add(name)
        return self._arrays[name]
