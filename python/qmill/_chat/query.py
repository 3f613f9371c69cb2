"""The one request that the server's APIs, the command and `Model` all make."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, get_args

from qmill._chat.tools import Tool
from qmill._engine import Sampling
from qmill._text.messages import Messages
from qmill._text.tokenizer import Prompt

ToolChoice = Literal["auto", "none", "required"]


@dataclass(frozen=True)
class Query:
    """The fields from `max_tokens` on are those of the engine's `Request`."""

    prompt: Messages | str | Sequence[int] | Prompt
    """A conversation, text or token ids to continue, or what the tokenizer has made of one."""
    _: KW_ONLY
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = "auto"
    tool_name: str | None = None
    """The one tool that the model must call. It overrides `tool_choice`."""
    parallel_calls: bool = True
    json_schema: Mapping[str, Any] | None = None
    template_args: Mapping[str, Any] = field(default_factory=dict)
    split_reasoning: bool = True
    """Without it, reasoning whose tags are text stays in a plain answer, with those tags."""
    stop: Sequence[str] = ()
    """Strings that end the content. They do not apply to reasoning or calls."""
    n: int = 1
    max_tokens: int | None = None
    sampling: Sampling = field(default_factory=Sampling)
    ignore_eos: bool = False
    keep: int | None = None
    logprobs: int | None = None
    prompt_output: Literal["logprobs"] | None = None

    def __post_init__(self) -> None:
        names = {tool.name for tool in self.tools}
        if len(names) < len(self.tools):
            raise ValueError("two tools have the same name")
        if self.tool_name is not None and self.tool_name not in names:
            raise ValueError(f"tool_choice names {self.tool_name!r}, which is not among the tools")
        if self.tool_choice not in get_args(ToolChoice):
            raise ValueError(f"tool_choice cannot be {self.tool_choice!r}")
        if self.tool_choice == "required" and not names:
            raise ValueError("tool_choice requires a call, but there are no tools")
        if names and not self.is_conversation:
            raise ValueError("tools need a conversation, not a raw prompt")
        if not isinstance(self.json_schema, Mapping | None):
            raise ValueError("a JSON schema must be an object")
        if not all(isinstance(string, str) and string for string in self.stop):
            raise ValueError("a stop string must be a string that is not empty")

    @property
    def is_conversation(self) -> bool:
        if isinstance(self.prompt, Prompt):
            return bool(self.prompt.ending)
        return any(isinstance(item, Mapping) for item in self.prompt[:1])

    @property
    def offered_tools(self) -> Sequence[Tool]:
        """The tools that the prompt describes. A model that sees one cannot be kept from trying."""
        return () if self.tool_choice == "none" and self.tool_name is None else self.tools
