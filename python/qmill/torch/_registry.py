"""Registers ops with `torch.library`, as `torch.ops.qmill.*`."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

_LIBRARY = torch.library.Library("qmill", "DEF")


def register(schema: str, fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Turns the decorated kernel into the op. `fake` gives its outputs without their values."""
    name = schema.partition("(")[0]

    def no_gradient(*_: object) -> NoReturn:
        raise RuntimeError(f"qmill's {name} has no gradient: use torch.no_grad() or detach()")

    def define(kernel: Callable[..., Any]) -> Any:
        _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        op = getattr(torch.ops.qmill, name).default
        for backend in ("CPU", "CUDA"):
            _LIBRARY.impl(name, kernel, backend)
        torch.library.register_fake(op, fake, lib=_LIBRARY)

        # Torch takes a backward function only from an op that writes no argument. The kernels of
        # the others refuse a tensor that requires a gradient.
        if not op._schema.is_mutable:
            torch.library.register_autograd(op, no_gradient, lib=_LIBRARY)
        return op

    return define


def needs_dispatch(x: torch.Tensor) -> bool:
    """Whether a call must go through `torch.ops`, which costs microseconds."""
    return bool(
        torch.compiler.is_compiling()
        or type(x) is not torch.Tensor
        or x.is_meta
        or (x.requires_grad and torch.is_grad_enabled())
    )
