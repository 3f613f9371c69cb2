"""Lets `torch.compile` see an op as one node of its graph."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

_Op = TypeVar("_Op", bound=Callable[..., Any])


def traceable(op: _Op) -> _Op:
    """While Torch traces, the function of this name in `qmill.torch._ops` stands in for `op`."""
    name = op.__name__

    @functools.wraps(op)
    def dispatch(*args: Any, **options: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is None or not torch.compiler.is_compiling():
            return op(*args, **options)
        from qmill.torch import _ops

        return getattr(_ops, name)(*args, **options)

    return cast(_Op, dispatch)
