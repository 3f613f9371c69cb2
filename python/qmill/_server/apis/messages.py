"""Anthropic's `POST /v1/messages` and `/v1/messages/count_tokens`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from qmill._chat import Query, Reply, Tool
from qmill._server.apis.base import (
    Conversation,
    Inquiry,
    Many,
    Part,
    Text,
    Texts,
    Tools,
    joined,
    or_string,
)
from qmill._server.apis.chat import Effort, function_call
from qmill._server.apis.messages_writer import MessagesWriter
from qmill._server.apis.options import CHAT_ONLY, Options, Stops
from qmill._server.errors import ApiError, Json, unsupported
from qmill._server.served import Served

_BILLING_LINE = re.compile(r"^x-anthropic-billing-header.*\n?", re.MULTILINE)
"""Claude Code changes it with each request, which would end the cached prefix there."""


class Thinking(Part):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(Part):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResult(Part):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Texts = Field(default_factory=list)


_Blocks = Many[Annotated[Text | Thinking | ToolUse | ToolResult, Field(discriminator="type")]]


class Turn(Part):
    role: Literal["user", "assistant", "system"]
    content: Annotated[_Blocks, or_string(lambda text: [{"type": "text", "text": text}], _Blocks)]

    def plain(self) -> Iterator[Json]:
        """In OpenAI's form, each result is a message of its own, right after the calls."""
        allowed = {"user": Text | ToolResult, "assistant": Text | Thinking | ToolUse}
        for block in self.content:
            if not isinstance(block, allowed.get(self.role, Text)):
                raise ApiError(400, f"a turn of the {self.role} cannot hold {block.type}")
        texts = [block.text for block in self.content if isinstance(block, Text)]
        if self.role == "system":
            yield from _system_message(texts)
            return
        results = [block for block in self.content if isinstance(block, ToolResult)]
        for result in results:
            text = joined(part.text for part in result.content)
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": text}
        message: Json = {"role": self.role, "content": joined(texts)}
        if reasoning := joined(b.thinking for b in self.content if isinstance(b, Thinking)):
            message["reasoning_content"] = reasoning
        if uses := [block for block in self.content if isinstance(block, ToolUse)]:
            message["tool_calls"] = [function_call(use.id, use.name, use.input) for use in uses]
        if texts or not results:
            yield message


def _system_message(texts: Sequence[str]) -> Iterator[Json]:
    if text := joined(_BILLING_LINE.sub("", text) for text in texts):
        yield {"role": "system", "content": text}


def _custom_only(kind: Any) -> Any:
    if kind != "custom":
        raise unsupported(
            f"the tool {str(kind)[:64]}", "give it an input_schema in place of a type"
        )
    return kind


class CustomTool(Part):
    type: Annotated[Literal["custom"], BeforeValidator(_custom_only)] = "custom"
    name: str
    description: str = ""
    input_schema: Json
    input_examples: Many[Json] = Field(default_factory=list)
    strict: bool = False

    def tool(self) -> Tool:
        examples = {"examples": self.input_examples} if self.input_examples else {}
        return Tool(self.name, self.description, self.input_schema | examples, self.strict)


class ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingOptions(Part):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"


class OutputFormat(Part):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputOptions(Part):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesBody(Options):
    UNSUPPORTED: ClassVar[Mapping[str, Sequence[Any]]] = {
        **Options.UNSUPPORTED,
        **CHAT_ONLY,
        "compaction": (),
        "container": (),
        "mcp_servers": ([],),
        "thread": (),
    }
    IGNORED: ClassVar[frozenset[str]] = Options.IGNORED | {
        "context_management",  # It lets the server drop old blocks, and need not be acted on.
        "diagnostics",
        "inference_geo",
        "speed",
    }

    messages: Conversation[Turn]
    system: Texts = Field(default_factory=list)
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    stop_sequences: Stops = Field(default_factory=list)
    tools: Tools[CustomTool] = Field(default_factory=list)
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: ThinkingOptions = Field(default_factory=ThinkingOptions)
    output_config: OutputOptions = Field(default_factory=OutputOptions)
    output_format: OutputFormat | None = None

    def queries(self, served: Served) -> list[Query]:
        if self.messages[-1].role == "assistant":
            raise unsupported("a prefill", "the last of the messages must not be the assistant's")
        return [self.query(served)]

    def query(self, served: Served) -> Query:
        messages = [*_system_message([part.text for part in self.system])]
        messages += [message for turn in self.messages for message in turn.plain()]
        thinks = self.thinking.type != "disabled"
        effort = self.template_args(self.output_config.effort if thinks else "none")
        output = self.output_config.format or self.output_format
        choice = self.tool_choice
        return Query(
            messages,
            tools=[tool.tool() for tool in self.tools],
            tool_choice="required"
            if choice.type == "any" or choice.type == "tool"
            else choice.type,
            tool_name=choice.name if choice.type == "tool" else None,
            parallel_calls=not choice.disable_parallel_tool_use,
            json_schema=output.schema_ if output else None,
            template_args={"enable_thinking": thinks} | effort,
            stop=[text for text in self.stop_sequences if text],
            max_tokens=self.max_tokens,
            sampling=self.sampling(served),
            ignore_eos=self.ignore_eos,
        )

    def writer(self, served: Served, replies: Sequence[Reply]) -> MessagesWriter:
        return MessagesWriter(served, replies)


class CountTokensBody(Inquiry, MessagesBody):
    def answer(self, served: Served) -> Json:
        return {"input_tokens": len(served.encode(self.query(served)))}
