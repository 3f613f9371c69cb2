"""What a model's files say, without loading its weights."""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qmill._native import library


@dataclass(frozen=True)
class StoredTensor:
    name: str
    type: str
    shape: tuple[int, ...]
    bytes: int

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
    return Checkpoint(
        json.loads(metadata),
        [
            StoredTensor(bytes(name).decode(errors="replace"), str(kind), tuple(shape), size)
            for name, kind, shape, size in tensors
        ],
    )
