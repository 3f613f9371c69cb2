"""Renders chat templates, each time in a process that runs `rendering.py`."""

from collections.abc import Mapping
from pathlib import Path

from qmill._printable import printable
from qmill._sandbox import LimitError, Sandbox

_sandbox = Sandbox(Path(__file__).with_name("rendering.py"), max_seconds=5, max_bytes=1 << 28)


class TemplateError(ValueError):
    """The template is malformed, or refuses this conversation."""


def render(source: str, variables: Mapping[str, object]) -> str:
    """`variables` are JSON values. Past a limit it raises a plain `ValueError`."""
    try:
        text, error = _sandbox.ask(source, variables)
    except LimitError as limit:
        raise ValueError(f"the model's chat template failed: {limit}") from None
    if text is None:
        raise TemplateError(f"the model's chat template failed: {printable(error)}")
    return str(text)
