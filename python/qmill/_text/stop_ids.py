"""The tokens that end an answer, as the engine reads them from a model's files."""

import os
from pathlib import Path

from qmill._native import library


def read_stop_ids(path: Path) -> frozenset[int]:
    """Of a GGUF file or a folder, which need not have a vocabulary."""
    return frozenset(library().stop_ids(os.fsencode(path)))
