"""The options that every attention op takes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypedDict

from qmill._frameworks import Tensor, export_input
from qmill._options import integer, real
from qmill._records import records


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


def _blocks(name: str, value: BlockSparsity) -> object:
    if not isinstance(value, tuple | list) or not 1 <= len(value) <= 4 or value[0] == 0:
        raise ValueError(f"{name} is {value!r}, and must be a BlockSparsity with a positive size")
    counts = BlockSparsity(*value)._asdict()
    per_head = bool(counts.pop("per_head"))
    checked = {field: integer(f"{name}'s {field}", count) for field, count in counts.items()}
    return records.BlockSparsity(**checked, per_head=per_head)


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "scale": real,
    "window": _window,
    "sink_tokens": integer,
    "block_sparsity": _blocks,
    "mask": export_input,
    "soft_cap": real,
    "alibi_slopes": export_input,
    "relative_bias": export_input,
    "bias": export_input,
    "sink_logits": export_input,
    "path": lambda _, path: str(path),
}


def rules_record(op: str, rules: Mapping[str, Any]) -> object:
    """`Rules` as the library takes them."""
    given = {}
    for name, value in rules.items():
        if name not in _CHECKS:
            raise TypeError(f"{op}() got an unexpected keyword argument {name!r}")
        if value is not None:
            given[name] = _CHECKS[name](f"{op}: {name}", value)
    return records.AttentionRules(**given) if given else None
