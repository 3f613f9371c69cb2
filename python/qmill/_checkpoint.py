"""What a model's files say, without loading its weights."""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from qmill._native import library


@dataclass(frozen=True)
class StoredTensor:
    name: str
    type: str
    shape: tuple[int, ...]
    data: npt.NDArray[np.uint8]
    """The stored bytes, in the mapped file."""

    @property
    def bytes(self) -> int:
        return self.data.size

    @property
    def rows(self) -> npt.NDArray[np.uint8]:
        """`data` as [..., row_bytes]."""
        return self.data.reshape(*self.shape[:-1], -1)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Checkpoint:
    metadata: dict[str, Any]
    """A GGUF file's key-values, or a config.json with nested keys joined by dots."""
    tensors: list[StoredTensor]


def read_checkpoint(path: Path) -> Checkpoint:
    metadata, tensors = library().read_checkpoint(os.fsencode(path))
    return Checkpoint(json.loads(metadata), [_stored_tensor(*tensor) for tensor in tensors])


def _stored_tensor(name: Any, kind: Any, shape: Any, mapped: Any) -> StoredTensor:
    data = np.from_dlpack(mapped).view(np.uint8)
    data.flags.writeable = False
    return StoredTensor(bytes(name).decode(errors="replace"), str(kind), tuple(shape), data)
