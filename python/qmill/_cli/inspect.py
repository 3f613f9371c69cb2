"""`qmill inspect`: a model's settings and tensors, without loading it."""

import argparse
import re
from collections.abc import Iterable, Sequence

from rich.table import Table

from qmill._checkpoint import StoredTensor, read_checkpoint
from qmill._cli.terminal import console, find_model, size
from qmill._printable import printable

_LONGEST_VALUE = 60
_LONGEST_LIST = 8


def _brief(value: object) -> str:
    if isinstance(value, list) and len(value) > _LONGEST_LIST:
        return f"[{len(value)} values]"
    text = f"{value:.7g}" if isinstance(value, float) else str(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]], numbers: int = 0) -> Table:
    """The last `numbers` columns are aligned to the right."""
    table = Table(box=None, pad_edge=False)
    for index, heading in enumerate(headings):
        number = index >= len(headings) - numbers
        table.add_column(heading, justify="right" if number else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    return table


def _tensor_table(tensors: list[StoredTensor]) -> Table:
    """Tensors that differ only in their layer share a row."""
    groups: dict[tuple[str, str, tuple[int, ...]], list[int]] = {}
    for tensor in tensors:
        key = (re.sub(r"\.\d+\.", ".*.", tensor.name), tensor.type, tensor.shape)
        groups.setdefault(key, []).append(tensor.bytes)
    rows = [
        (name, kind, " x ".join(map(str, shape)), len(sizes), size(sum(sizes)))
        for (name, kind, shape), sizes in sorted(groups.items())
    ]
    return _table(["Tensor", "Type", "Shape", "Count", "Size"], rows, numbers=2)


def main(args: argparse.Namespace) -> None:
    checkpoint = read_checkpoint(find_model(args))
    parameters = sum(tensor.elements for tensor in checkpoint.tensors)
    stored = sum(tensor.bytes for tensor in checkpoint.tensors)

    output = console()
    if not output.is_terminal:
        output.width = 200
    settings = [(key, _brief(value)) for key, value in checkpoint.metadata.items()]
    output.print(_table(["Setting", "Value"], settings), "", _tensor_table(checkpoint.tensors), "")
    output.print(
        f"{len(checkpoint.tensors)} tensors, {parameters:,} parameters, {size(stored)}, "
        f"{8 * stored / max(parameters, 1):.2f} bits a parameter"
    )
