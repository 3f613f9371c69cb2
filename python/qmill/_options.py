"""The named choices that several ops take, as the library numbers them."""

from collections.abc import Mapping

ACTIVATIONS = {"silu": 1, "gelu_tanh": 2}
PATHS = {"auto": 0, "stream": 1, "wgmma": 2, "int8": 3}


def choice(name: str, value: str, choices: Mapping[str, int]) -> int:
    """`name` is the argument, for the error."""
    if value not in choices:
        raise ValueError(f"{name} is {value!r}, and must be {' or '.join(map(repr, choices))}")
    return choices[value]
