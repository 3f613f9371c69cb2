"""Lets `torch.compile` see an op as one node of its graph."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from qmill._ops.registry import TRACEABLE, Traceable

_Function = TypeVar("_Function", bound=Callable[..., Any])


def is_tracing() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.compiler.is_compiling())


def traceable(name: str = "", writes: tuple[str, ...] = ()) -> Callable[[_Function], _Function]:
    """Makes a function or method `torch.ops.qmill.<name>` while Torch traces.

    The op's schema comes from the function's annotations, and `writes` names the parameters that it
    changes. If one of them is `out`, that is what it returns. The function launches through
    `kernels()`, and so also serves to find the shapes of the outputs.
    """

    def decorate(function: _Function) -> _Function:
        op = name or function.__name__
        TRACEABLE[op] = Traceable(function, writes)

        @functools.wraps(function)
        def dispatch(*args: Any, **options: Any) -> Any:
            if not is_tracing():
                return function(*args, **options)
            from qmill._ops import torch_library  # It imports Torch, which is optional.

            return torch_library.OPS[op](*args, **options)

        return cast(_Function, dispatch)

    return decorate
