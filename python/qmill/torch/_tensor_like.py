"""Lets code that was written for a dense `layer.weight` read a quantized one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from qmill._ops.torch_library import op_for
from qmill._weight import Weight
from qmill.torch._autocast import autocast

_READ_ONLY = (
    "a quantized weight cannot be changed: keep an adapter unmerged, or make a new layer from "
    "weight.dequantize()"
)
_OUT_PROJ_BIAS = 12
"""That argument's place in `multi_head_attention_forward`."""


class TensorLike(nn.Module):
    """A module that describes itself as the dense matrix would, and that Torch's functions take.

    It is no subclass of `Tensor`, because offloading moves a tensor by assigning to its `data`,
    which would leave a subclass's bytes behind.
    """

    shape: torch.Size
    dtype = torch.float32
    """The type that the dense matrix would have. The layer that holds the weight keeps it."""
    requires_grad = False

    @property
    def device(self) -> torch.device:
        raise NotImplementedError

    def operand(self) -> Weight:
        """The weight as the ops take it."""
        raise NotImplementedError

    def dequantize(self) -> Tensor:
        """A dense copy, of this weight's type and on its device."""
        raise NotImplementedError

    @property
    def data(self) -> TensorLike:
        return self

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_cuda(self) -> bool:
        return bool(self.device.type == "cuda")

    @property
    def is_meta(self) -> bool:
        return bool(self.device.type == "meta")

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return int(self.shape.numel())

    def is_floating_point(self) -> bool:
        return True

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """`linear` runs on our kernel, and any other function gets a dense copy.

        Having this method also keeps `nn.TransformerEncoderLayer` off its fused path.
        """
        kwargs = kwargs or {}
        if function is nn.functional.linear:
            return _linear(*args, **kwargs)
        in_place = function.__name__.endswith("_") and not function.__name__.endswith("__")
        written = (args[0] if args else kwargs.get("tensor")) if in_place else kwargs.get("out")
        if isinstance(written, TensorLike):
            raise TypeError(_READ_ONLY)
        args = [_dense(value) for value in args]
        if function is nn.functional.multi_head_attention_forward:
            weight, bias = args[_OUT_PROJ_BIAS - 1], args[_OUT_PROJ_BIAS]
            args[_OUT_PROJ_BIAS] = None if bias is None else bias.to(weight.dtype)
        return function(*args, **{name: _dense(value) for name, value in kwargs.items()})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            return super().__getattr__(name)
        remedy = _READ_ONLY if name.endswith("_") else "weight.dequantize() gives a dense copy"
        raise AttributeError(f"a quantized weight has no attribute {name!r}: {remedy}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "data":
            super().__setattr__(name, value)
        elif value is not self:
            raise TypeError(_READ_ONLY)

    def __getitem__(self, index: Any) -> NoReturn:
        raise TypeError("a quantized weight has no slices: weight.dequantize() gives a dense copy")

    def _refuse_change(self, *_: Any) -> NoReturn:
        raise TypeError(_READ_ONLY)

    __setitem__ = __iadd__ = __isub__ = __imul__ = __itruediv__ = _refuse_change


def _dense(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_dense, value))
    return value.dequantize() if isinstance(value, TensorLike) else value


def _linear(input: Any, weight: Any, bias: Tensor | None = None) -> Tensor:
    x = autocast(_dense(input))
    if not isinstance(weight, TensorLike):
        return nn.functional.linear(x, weight, bias)
    bias = None if bias is None else bias.float()
    return op_for("matmul", x, bias)(x, weight.operand(), bias=bias)
