"""The functions that a model may call."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

NAME = re.compile(r"[\w.:/-]*")


@dataclass(frozen=True)
class Tool:
    """`parameters` is the JSON schema of the arguments. With `strict`, every call fits it."""

    name: str
    description: str = ""
    parameters: Mapping[str, Any] | None = None
    strict: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name and NAME.fullmatch(self.name)):
            raise ValueError(f"a tool's name is made of letters, digits and _.:/-: {self.name!r}")
        if not isinstance(self.parameters, Mapping | None):
            raise ValueError(f"the parameters of the tool {self.name} must be a JSON schema")

    @classmethod
    def from_dict(cls, tool: Mapping[str, Any]) -> "Tool":
        """Reads OpenAI's form, with or without its wrapper `{"type": ..., "function": ...}`."""
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping):
            raise ValueError('a tool is a mapping with a "name" and "parameters"')
        return cls(
            function.get("name", ""),
            function.get("description") or "",
            function.get("parameters"),
            bool(function.get("strict")),
        )

    @property
    def schema(self) -> Mapping[str, Any]:
        return self.parameters or {"type": "object", "properties": {}}

    def to_dict(self) -> dict[str, Any]:
        """The form that chat templates take. Some fail without a description or parameters."""
        function = {"name": self.name, "description": self.description, "parameters": self.schema}
        return {"type": "function", "function": function}
