"""Learns about a chat template by rendering a few made-up conversations."""

import itertools
import re
import sys
from collections.abc import Mapping
from typing import Any

from qmill._text.messages import Dialect
from qmill._text.template import TemplateError, render

_SYSTEM = {"role": "system", "content": "probe0"}
_USER = {"role": "user", "content": "probe1"}
_ASSISTANT = {"role": "assistant", "content": "probe2"}
_CALL_ID = "probe0003"  # Mistral's templates insist on nine characters.
_RESULT = {"role": "tool", "content": "probe4", "name": "probe5", "tool_call_id": _CALL_ID}
_ARGUMENTS = ({"probe7": "probe9"}, '{"probe7": "probe9"}')
_NO_CONTENT: tuple[Mapping[str, str | None], ...] = ({}, {"content": ""}, {"content": None})
_TOOL = {
    "type": "function",
    "function": {
        "name": "probe5",
        "description": "probe6",
        "parameters": {
            "type": "object",
            "properties": {"probe7": {"type": "string", "description": "probe8"}},
            "required": ["probe7"],
        },
    },
}


class Probe:
    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        """`variables` are the template's defaults."""
        self._source = source
        self._variables = {**variables, "add_generation_prompt": False}
        self._needs_tools = False
        self._needs_tools = not self._render([_USER])  # As a template named `tool_use` does.

    def names_role(self, role: str) -> bool:
        return f"'{role}'" in self._source or f'"{role}"' in self._source

    def turns(self) -> str:
        """What the template writes around the messages of each role."""
        return (
            self._render([_SYSTEM, _USER])
            + self._render([_USER, _ASSISTANT, _USER], add_generation_prompt=True)
            + self._render([_USER, _ASSISTANT, _RESULT])
        )

    def dialect(self) -> Dialect:
        # The first form that renders well wins, and the very first is transformers'.
        arguments, no_content = min(
            itertools.product(_ARGUMENTS, _NO_CONTENT), key=lambda form: self._flaws(*form)
        )
        return Dialect(
            system="probe0" in self._render([_SYSTEM, _USER]),
            later_system=bool(
                re.search("(?s)probe2.*probe0", self._render([_USER, _ASSISTANT, _SYSTEM, _USER]))
            ),
            developer=self.names_role("developer"),
            no_content=no_content,
            object_arguments=not isinstance(arguments, str),
        )

    def _flaws(self, arguments: object, no_content: Mapping[str, str | None]) -> tuple[bool, int]:
        """Whether a tool call in this form is lost, and how often the text says "None"."""
        function = {"name": "probe5", "arguments": arguments}
        calls = [{"id": _CALL_ID, "type": "function", "function": function}]
        message = {"role": "assistant", **no_content, "tool_calls": calls}
        text = self._render([_USER, message, _RESULT], tools=[_TOOL])
        return "probe9" not in text, text.count("None") if text else sys.maxsize

    def _render(self, messages: list[Any], **more: object) -> str:
        """Nothing if the template refuses."""
        if self._needs_tools:
            more["tools"] = [_TOOL]
        try:
            return render(self._source, {**self._variables, "messages": messages, **more})
        except TemplateError:
            return ""
