"""How a function's arguments cross Torch's dispatcher, which takes only tensors and scalars."""

import inspect
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from qmill._frameworks import DType, Tensor, torch_dtype
from qmill._ops.attention_rules import BlockSparsity, Rules
from qmill._weight import Weight


class Kind(NamedTuple):
    """A type of argument as values of the types `fields`. `accepted` is its Python type."""

    accepted: Any
    fields: tuple[str, ...]
    flatten: Callable[[Any], Sequence[Any]] = lambda value: (value,)
    restore: Callable[..., Any] = lambda value: value


def _flat_weight(w: Weight) -> tuple[Any, ...]:
    return w._tensor, w._descriptor


_KINDS: dict[Any, Kind] = {
    Tensor: Kind(torch.Tensor, ("Tensor",)),
    DType: Kind(object, ("ScalarType",), lambda dtype: (torch_dtype(dtype),)),
    bool: Kind(object, ("bool",), lambda flag: (bool(flag),)),
    int: Kind(object, ("int",)),
    float: Kind(object, ("float",), lambda number: (float(number),)),
    str: Kind(str, ("str",)),
    bool | Tensor: Kind(
        object,
        ("Tensor?", "bool"),
        lambda x: (x, False) if isinstance(x, torch.Tensor) else (None, x),
        lambda each, every: every if each is None else each,
    ),
    BlockSparsity: Kind(
        Sequence,
        ("int", "int", "int", "bool"),
        lambda blocks: tuple(BlockSparsity(*blocks)),
        BlockSparsity,
    ),
    Weight: Kind(Weight, ("Tensor", "int[]"), _flat_weight, Weight._over),
    tuple[Weight, Weight]: Kind(
        Sequence,
        ("Tensor", "int[]") * 2,
        lambda pair: [field for w in pair for field in _flat_weight(w)],
        lambda *fields: (Weight._over(*fields[:2]), Weight._over(*fields[2:])),
    ),
}


class Parameter(NamedTuple):
    name: str
    kind: Kind
    nullable: bool
    has_default: bool

    def schema(self, written: bool) -> list[str]:
        """A parameter that has a default is None where it is left out."""
        entries = []
        for index, field in enumerate(self.kind.fields):
            name = f"{self.name}_{index}" if index else self.name
            alias = f"({name}!)" if written and field == "Tensor" else ""
            optional = "?" if (self.nullable or self.has_default) and field[-1] != "?" else ""
            entries.append(f"{field}{alias}{optional} {name}{'=None' * self.has_default}")
        return entries


def parameters_of(function: Callable[..., Any]) -> list[Parameter]:
    """With `**rules` spelled out."""
    found = []
    for name, declared in inspect.signature(function).parameters.items():
        if declared.kind is declared.VAR_KEYWORD:
            found += [_parameter(*rule, True) for rule in Rules.__annotations__.items()]
        elif name == "self":
            owner = function.__globals__[function.__qualname__.partition(".")[0]]
            found.append(_parameter(name, owner, False))
        else:
            found.append(
                _parameter(name, declared.annotation, declared.default is not declared.empty)
            )
    return found


def _parameter(name: str, annotation: Any, has_default: bool) -> Parameter:
    choices = typing.get_args(annotation)
    nullable = types.NoneType in choices
    return Parameter(name, _kind_of(choices[0] if nullable else annotation), nullable, has_default)


def _kind_of(annotation: Any) -> Kind:
    """A class whose methods are ops describes itself, by `_FIELD_TYPES`, `_fields` and `_over`."""
    if annotation in _KINDS:
        return _KINDS[annotation]
    return Kind(
        annotation,
        tuple(annotation._FIELD_TYPES.values()),
        lambda value: value._fields,
        annotation._over,
    )
