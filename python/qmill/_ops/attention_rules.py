"""The options that every attention op takes."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict

from qmill._frameworks import Tensor, export_input
from qmill._options import integer, real


class BlockSparsity(NamedTuple):
    """A query in block I of head h sees the keys of block J if `I - J < local_blocks`, or if
    `(J + h * step + 1) % vertical_stride == 0`.

    `step` is `max(1, vertical_stride // heads)` with `per_head`, and 0 without.
    """

    block_size: int
    local_blocks: int = 1
    vertical_stride: int = 1
    per_head: bool = False


class Rules(TypedDict, total=False):
    """Which keys a query sees and how it scores them. None stands for the default."""

    scale: float | None
    window: int | None
    sink_tokens: int | None
    block_sparsity: BlockSparsity | None
    mask: Tensor | None
    soft_cap: float | None
    alibi_slopes: Tensor | None
    relative_bias: Tensor | None
    bias: Tensor | None
    sink_logits: Tensor | None
    path: str | None


def _window(name: str, value: int) -> int:
    if (window := integer(name, value)) == 0:
        raise ValueError(f"{name} is 0, and must be positive or None")
    return window


def _blocks(name: str, value: BlockSparsity) -> list[int]:
    if not isinstance(value, tuple | list) or not 1 <= len(value) <= 4 or value[0] == 0:
        raise ValueError(f"{name} is {value!r}, and must be a BlockSparsity with a positive size")
    *counts, per_head = BlockSparsity(*value)
    return [*(integer(f"{name}'s count", count) for count in counts), int(bool(per_head))]


_RULES: dict[str, tuple[Any, Callable[[str, Any], Any]]] = {
    "window": (0, _window),
    "sink_tokens": (1, integer),
    "block_sparsity": (slice(2, 6), _blocks),
    "mask": (6, export_input),
    "scale": (7, real),
    "soft_cap": (8, real),
    "alibi_slopes": (9, export_input),
    "relative_bias": (10, export_input),
    "bias": (11, export_input),
    "sink_logits": (12, export_input),
    "path": (13, lambda _, path: str(path)),
}
"""Where the library's `AttentionRules::of` reads each rule, and what checks it."""

_NO_RULES: list[object] = [0, 0, 0, 1, 1, 0, *[None] * 7, "auto"]


def pack_rules(op: str, rules: Rules) -> list[object]:
    if not rules:
        return _NO_RULES
    if unknown := rules.keys() - Rules.__annotations__.keys():
        raise TypeError(f"{op}() got an unexpected keyword argument {min(unknown)!r}")
    packed = _NO_RULES.copy()
    given: dict[str, Any] = dict(rules)
    for name, value in given.items():
        if value is not None:
            place, convert = _RULES[name]
            packed[place] = convert(f"{op}: {name}", value)
    return packed
