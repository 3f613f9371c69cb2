"""Checks the scalars that ops take, and numbers their named choices as the library does."""

import contextlib
import operator
from collections.abc import Mapping
from typing import Any

ACTIVATIONS = {"silu": 1, "gelu_tanh": 2}
PATHS = {"auto": 0, "stream": 1, "wgmma": 2, "int8": 3}
PRECISIONS = {"16-bit": 0, "native": 1, "int8": 2}


def choice(name: str, value: str, choices: Mapping[str, int]) -> int:
    """`name` is the argument, for the error."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}, and must be {' or '.join(map(repr, choices))}")
    return choices[value]


def integer(name: str, value: Any) -> int:
    """An integer of any type but bool, which the library can take as 32 bits."""
    if type(value) is not int:
        with contextlib.suppress(TypeError):
            value = value if isinstance(value, bool) else operator.index(value)
        if type(value) is not int:
            raise ValueError(f"{name} is {value!r}, and must be an integer")
    if not -(2**31) <= value < 2**31:
        raise ValueError(f"{name} is {value}, which does not fit in 32 bits")
    return value


def real(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    if not isinstance(value, bool | str | bytes):
        with contextlib.suppress(TypeError, OverflowError):
            return float(value)
    raise ValueError(f"{name} is {value!r}, and must be a number")
