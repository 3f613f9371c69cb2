"""Lets `torch.compile` see an op as one node of its graph."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Traceable(NamedTuple):
    function: Callable[..., Any]
    writes: tuple[str, ...]


TRACEABLE: dict[str, Traceable] = {}
"""What `qmill.torch._ops` registers, by name."""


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
            torch = sys.modules.get("torch")
            if torch is None or not torch.compiler.is_compiling():
                return function(*args, **options)
            from qmill.torch import _ops

            return _ops.OPS[op](*args, **options)

        return cast(_Function, dispatch)

    return decorate
