"""The types that declare a command line, and readers for the flags' values."""

import enum
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Reader = Callable[[str], Any]
"""Turns typed text into a value, or None for the default. Raises ValueError with the reason."""

_MOST_RANGE_VALUES = 4096


class UsageError(Exception):
    """A malformed command line, or one that asks for what qmill does not do."""


class Repeat(enum.Enum):
    """What happens when a flag is given twice with different values."""

    OVERRIDE = enum.auto()
    """The last one holds, with a warning."""
    REFUSE = enum.auto()
    EXTEND = enum.auto()
    """The reader returns a list, and the lists are joined."""


@dataclass(frozen=True)
class Flag:
    names: str
    """Its spellings, separated by spaces."""
    dest: str
    """The attribute that it sets. `load.NAME` and `sampling.NAME` are fields of `LoadOptions` and
    `Sampling`, which give the default and check the value."""
    help: str
    value: str = ""
    """The value's name in the help. A flag without one is a switch, which sets `const`."""
    read: Reader = str
    default: Any = None
    const: Any = True
    repeat: Repeat = Repeat.OVERRIDE


@dataclass(frozen=True)
class Command:
    """The module `qmill._cli.NAME` runs it, with `main(args)`."""

    purpose: str
    sections: Mapping[str, Sequence[Flag]]
    """Its flags, under the headings of the help."""
    positionals: Sequence[str] = ("model",)
    """The `dest` of each flag whose value may also be given bare, in order."""
    required: Sequence[str] = ("model",)

    @property
    def flags(self) -> list[Flag]:
        return [flag for section in self.sections.values() for flag in section]


def integer(least: int, default_below: int | None = None) -> Reader:
    """Reads a whole number. One under `default_below` stands for the default, as in `-c 0`."""

    def read(text: str) -> int | None:
        if not re.fullmatch(r"[-+]?[0-9]{1,20}", text) or int(text) < least:
            raise ValueError(f"must be one whole number, {least} or more")
        return None if default_below is not None and int(text) < default_below else int(text)

    return read


def number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError("must be a number") from None


def one_of(*choices: str) -> Reader:
    def read(text: str) -> str:
        if text not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}")
        return text

    return read


def integers(least: int) -> Reader:
    """Reads a list in llama-bench's notation: `1,2`, `1-8`, `0-512+128` or `1-64*2`."""

    def read(text: str) -> list[int]:
        values: list[int] = []
        for part in text.split(","):
            match = re.fullmatch(r"([0-9]+)(?:-([0-9]+)(?:([+*])([0-9]+))?)?", part)
            if not match or not least <= int(match[1]) <= int(match[2] or match[1]):
                raise ValueError(f"must list numbers from {least} up, or ranges such as 1-64*2")
            value, last, step = int(match[1]), int(match[2] or match[1]), int(match[4] or 1)
            while value <= last:
                if len(values) == _MOST_RANGE_VALUES:
                    raise ValueError(f"has more than {_MOST_RANGE_VALUES} values")
                values.append(value)
                value = value * step if match[3] == "*" else value + step
        return values

    return read
