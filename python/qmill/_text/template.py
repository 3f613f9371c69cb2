"""Chat templates, rendered as transformers renders them."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from qmill._printable import printable
from qmill._text.sandbox import Sandbox

Messages = Sequence[Mapping[str, str]]


class _GenerationTag(Extension):
    """`{% generation %}` marks an assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it so)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def render(template: str, messages: Messages, token_names: Mapping[str, str]) -> str:
    """The conversation, up to where the assistant speaks. `token_names` holds `bos_token` etc."""
    environment = Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    try:
        return environment.run(
            template,
            messages=messages,
            add_generation_prompt=True,
            tools=None,
            documents=None,
            **token_names,
        )
    except Exception as error:  # A template's expressions can raise anything.
        reason = printable(error) or type(error).__name__
        raise ValueError(f"the model's chat template failed: {reason}") from None
