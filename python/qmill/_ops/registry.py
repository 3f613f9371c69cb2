"""The ops that `torch.compile` can trace."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Traceable(NamedTuple):
    function: Callable[..., Any]
    writes: tuple[str, ...]


TRACEABLE: dict[str, Traceable] = {}
"""What `torch_library` registers, by name."""
