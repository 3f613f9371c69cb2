"""The tools of OpenAI's responses API, which all reach the model as functions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Discriminator, Field, Tag

from qmill._chat import Tool
from qmill._server import limits
from qmill._server.apis.base import Part, Tools
from qmill._server.apis.chat import Function
from qmill._server.errors import ApiError, Json
from qmill._server.log import log_left_out

CUSTOM_PARAMETER = "input"
"""A custom tool takes free text, as this one parameter."""


def function_name(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class FunctionTool(Function):
    type: Literal["function"]


class InputFormat(Part):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class CustomTool(Part):
    type: Literal["custom"]
    name: str
    description: str = ""
    format: InputFormat = Field(default_factory=InputFormat)

    def tool(self) -> Tool:
        text: Json = {"type": "string"}
        if self.format.syntax == "regex":
            text["pattern"] = f"^(?:{self.format.definition})$"
        elif self.format.syntax == "lark":
            text["description"] = f"It follows this Lark grammar:\n{self.format.definition}"
        parameters = {
            "type": "object",
            "properties": {CUSTOM_PARAMETER: text},
            "required": [CUSTOM_PARAMETER],
            "additionalProperties": False,
        }
        return Tool(self.name, self.description, parameters, strict="pattern" in text)


class Namespace(Part):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: Tools[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]]


class HostedTool(Part):
    """One that OpenAI runs, or whose parameters only its models know."""

    model_config = ConfigDict(extra="allow")

    type: str


def _kind(tool: Any) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    return str(kind) if kind in ("function", "custom", "namespace") else "hosted"


AnyTool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[Namespace, Tag("namespace")]
    | Annotated[HostedTool, Tag("hosted")],
    Discriminator(_kind),
]


@dataclass(frozen=True)
class Offer:
    """A tool as the client declared it."""

    namespace: str
    declared: FunctionTool | CustomTool

    def tool(self) -> Tool:
        name = function_name(self.namespace, self.declared.name)
        return self.declared.model_copy(update={"name": name}).tool()


def offers(tools: Sequence[AnyTool]) -> list[Offer]:
    found = list(_offers(tools))
    if len(found) > limits.TOOLS:
        raise ApiError(400, f"there are {len(found)} tools, and at most {limits.TOOLS}", "tools")
    return found


def _offers(tools: Sequence[AnyTool]) -> Iterator[Offer]:
    for tool in tools:
        if isinstance(tool, HostedTool):
            log_left_out("the hosted tool", tool.type)
        elif isinstance(tool, Namespace):
            yield from (Offer(tool.name, member) for member in tool.tools)
        else:
            yield Offer("", tool)
