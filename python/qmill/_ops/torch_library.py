"""Registers each function that is `traceable` with `torch.library`, as `torch.ops.qmill.*`."""

import inspect
import typing
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from qmill._native import without_kernels
from qmill._ops.registry import TRACEABLE
from qmill._ops.torch_schema import Parameter, parameters_of

if [int(part) for part in torch.__version__.split(".")[:2]] < [2, 10]:
    raise ImportError(f"qmill needs Torch 2.10 or later, and this is {torch.__version__}")

_LIBRARY = torch.library.Library("qmill", "DEF")


def needs_dispatch(x: torch.Tensor) -> bool:
    """Whether a call must go through `torch.ops`, which costs microseconds."""
    return bool(
        torch.compiler.is_compiling()
        or type(x) is not torch.Tensor
        or x.is_meta
        or (x.requires_grad and torch.is_grad_enabled())
    )


def op_for(name: str, *arguments: object) -> Callable[..., Any]:
    """The op, or the function behind it if no tensor among `arguments` needs the dispatcher."""
    for x in arguments:
        if isinstance(x, torch.Tensor) and needs_dispatch(x):
            return OPS[name]
    return TRACEABLE[name].function


def without_gradient(name: str, function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, which may run with gradients enabled. Its backward pass is an error."""
    return _WithoutGradient.apply(name, function, *args)


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, function: Callable[..., Any], *args: Any) -> Any:
        ctx.op = name
        return function(*args)

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> NoReturn:
        _refuse_gradient(ctx.op)


def _refuse_gradient(name: str) -> NoReturn:
    raise RuntimeError(f"qmill's {name} has no gradient: use torch.no_grad() or detach()")


class Op:
    """Has the signature of `function`, and runs it through the dispatcher.

    Torch takes a backward function only from an op that writes no argument. So a function whose
    `out` is optional becomes two nodes, of which `<name>_into` has that parameter.
    """

    def __init__(self, name: str, function: Callable[..., Any], writes: tuple[str, ...]) -> None:
        signature = inspect.signature(function)
        parameters = parameters_of(function)
        self._name, self._names = name, [parameter.name for parameter in parameters]
        self._positional = function.__code__.co_argcount

        result = signature.return_annotation
        several = typing.get_origin(result) is tuple or "return_lse" in self._names
        returns = "()" if result is None else "Tensor[]" if several else "Tensor"
        self._returns_out = "out" in writes
        if not self._returns_out:
            self._node = _Node(name, function, parameters, writes, returns)
        elif signature.parameters["out"].default is None:
            others = [parameter for parameter in parameters if parameter.name != "out"]
            self._node = _Node(name, function, others, (), returns)
            self._into = _Node(f"{name}_into", function, parameters, writes, "()")
        else:
            self._node = self._into = _Node(name, function, parameters, writes, "()")

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        if len(args) > self._positional:
            raise TypeError(f"{self._name}() takes at most {self._positional} positional arguments")
        for name in options:
            if name not in self._names[len(args) :]:
                raise TypeError(f"{self._name}() got an unexpected keyword argument {name!r}")
        given = {**dict(zip(self._names, args, strict=False)), **options}
        if self._returns_out and given.get("out") is not None:
            self._into(given)
            return given["out"]
        result = self._node(given)
        if isinstance(result, list):
            return result[0] if len(result) == 1 else tuple(result)
        return result


class _Node:
    """One entry of `torch.ops.qmill`."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        parameters: list[Parameter],
        writes: tuple[str, ...],
        returns: str,
    ) -> None:
        self._name, self._function = name, function
        self._parameters, self._returns = parameters, returns
        entries = [entry for p in parameters for entry in p.schema(p.name in writes)]
        schema = f"{name}({', '.join(entries)}) -> {returns}"
        _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        self._op = getattr(torch.ops.qmill, name).default
        for backend in ("CPU", "CUDA"):
            _LIBRARY.impl(name, self._run, backend)
        torch.library.register_fake(self._op, self._run_on_shapes, lib=_LIBRARY)
        if not writes:  # The others refuse a tensor that requires a gradient.
            torch.library.register_autograd(
                self._op, lambda *_: _refuse_gradient(name), lib=_LIBRARY
            )

    def __call__(self, given: dict[str, Any]) -> Any:
        values: list[Any] = []
        for name, kind, nullable, has_default in self._parameters:
            value = given.get(name)
            if value is None and (nullable or has_default):
                values += [None] * len(kind.fields)
            elif value is not None and isinstance(value, kind.accepted):
                values += kind.flatten(value)
            else:
                raise ValueError(f"{self._name}: {name} cannot be a {type(value).__name__}")
        return self._op(*values)

    def _run(self, *values: Any) -> Any:
        arguments, start = {}, 0
        for name, kind, _, has_default in self._parameters:
            if start >= len(values):  # The dispatcher drops trailing defaults.
                break
            end = start + len(kind.fields)
            if values[start] is not None or (end <= len(values) and values[end - 1] is not None):
                arguments[name] = kind.restore(*values[start:end])
            elif not has_default:
                arguments[name] = None
            start = end
        result = self._function(**arguments)
        if self._returns == "Tensor[]":
            return list(result) if isinstance(result, tuple) else [result]
        return result if self._returns == "Tensor" else None

    def _run_on_shapes(self, *values: Any) -> Any:
        # One tensor on the meta device leads here, and real ones beside it would get no result.
        devices = {str(x.device) for x in values if isinstance(x, torch.Tensor)}
        if len(devices) > 1:
            raise ValueError(f"{self._name}: the tensors are on {' and '.join(sorted(devices))}")
        with without_kernels():
            return self._run(*values)


OPS = {name: Op(name, *entry) for name, entry in TRACEABLE.items()}
