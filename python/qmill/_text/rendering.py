"""The program that renders chat templates, which nobody vouches for, as transformers does.

Jinja's sandbox keeps a template from Python and from files. One of its operations can still take
any time or memory, so this is a process of its own, which the kernel holds to limits.
"""

import functools
import json
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MAX_TEXT_LENGTH = 1 << 25
_MAX_ERROR_LENGTH = 1000


class _GenerationTag(Extension):
    """`{% generation %}` marks an assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it so)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Environment(ImmutableSandboxedEnvironment):
    """Remembers which attributes are safe. Deciding that anew takes up to half the time."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._safe: set[tuple[type, str]] = set()

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        key = type(obj), attr  # Jinja's verdict depends on these alone.
        if key not in self._safe and super().is_safe_attribute(obj, attr, value):
            self._safe.add(key)
        return key in self._safe


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@functools.lru_cache(maxsize=16)
def _compile(source: str) -> Template:
    environment = _Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return environment.from_string(source)


def answer(source: str, variables: dict[str, Any]) -> tuple[str | None, str | None]:
    """The text, or else the error."""
    try:
        text = _compile(source).render(variables)
    except MemoryError:
        raise
    except Exception as error:  # A template's expressions can raise anything.
        return None, str(error)[:_MAX_ERROR_LENGTH] or type(error).__name__
    if len(text) > _MAX_TEXT_LENGTH:
        return None, f"it makes a text of over {_MAX_TEXT_LENGTH} characters"
    return text, None
