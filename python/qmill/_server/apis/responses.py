"""OpenAI's `POST /v1/responses`, without the state that OpenAI keeps between requests."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from qmill._chat import Query, Reply
from qmill._server.apis.base import Conversation, Many, Part, Tools, joined, or_string
from qmill._server.apis.chat import Mode, ReasoningOptions, Refusal, function_call
from qmill._server.apis.choices import ResponseFormat
from qmill._server.apis.options import CHAT_ONLY, Options, TopLogprobs
from qmill._server.apis.responses_tools import (
    CUSTOM_PARAMETER,
    AnyTool,
    Offer,
    function_name,
    offers,
)
from qmill._server.apis.responses_writer import ResponsesWriter
from qmill._server.errors import Json
from qmill._server.served import Served


class ItemText(Part):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


_Parts = Many[Annotated[ItemText | Refusal, Field(discriminator="type")]]
_Content = Annotated[_Parts, or_string(lambda text: [{"type": "text", "text": text}], _Parts)]


def _text(parts: Sequence[ItemText | Refusal]) -> str:
    return joined(part.text for part in parts)


class MessageItem(Part):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content

    def plain(self) -> Json:
        return {"role": self.role, "content": _text(self.content)}


class ReasoningItem(Part):
    type: Literal["reasoning"]
    content: _Content = Field(default_factory=list)
    summary: _Content = Field(default_factory=list)


class CallItem(Part):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str = "{}"
    input: str = ""

    def plain(self) -> Json:
        custom = self.type == "custom_tool_call"
        arguments = {CUSTOM_PARAMETER: self.input} if custom else self.arguments
        return function_call(self.call_id, function_name(self.namespace, self.name), arguments)


class OutputItem(Part):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: _Content

    def plain(self) -> Json:
        return {"role": "tool", "tool_call_id": self.call_id, "content": _text(self.output)}


class ToolsItem(Part):
    type: Literal["additional_tools"]
    tools: Tools[AnyTool]


def _typed(item: Any) -> Any:
    return {**item, "type": item.get("type") or "message"} if isinstance(item, dict) else item


_Item = Annotated[
    MessageItem | ReasoningItem | CallItem | OutputItem | ToolsItem, Field(discriminator="type")
]
_Items = Conversation[Annotated[_Item, BeforeValidator(_typed)]]


class NamedChoice(Part):
    type: Literal["function", "custom"]
    name: str


class AllowedChoice(Part):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Tools[Json]


class TextOptions(Part):
    UNSUPPORTED: ClassVar[Mapping[str, Sequence[Any]]] = {"verbosity": ("medium",)}

    format: ResponseFormat | None = None


_ToolChoice = Annotated[Mode | NamedChoice | AllowedChoice, Field(discriminator="type")]


class ResponsesBody(Options):
    UNSUPPORTED: ClassVar[Mapping[str, Sequence[Any]]] = {
        **Options.UNSUPPORTED,
        **CHAT_ONLY,
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "max_tokens": (),
        "previous_response_id": (),
        "prompt": (),
        "truncation": ("disabled",),
    }
    IGNORED: ClassVar[frozenset[str]] = Options.IGNORED | {"max_tool_calls"}  # Of hosted tools.

    input: Annotated[_Items, or_string(lambda text: [{"role": "user", "content": text}], _Items)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: Tools[AnyTool] = Field(default_factory=list)
    tool_choice: Annotated[_ToolChoice, or_string(lambda mode: {"type": mode}, _ToolChoice)] = (
        Field(default_factory=lambda: Mode(type="auto"))
    )
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    text: TextOptions = Field(default_factory=TextOptions)
    include: Many[str] = Field(default_factory=list)
    top_logprobs: TopLogprobs = 0
    metadata: Json = Field(default_factory=dict)

    def queries(self, served: Served) -> list[Query]:
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        query = Query(
            self._messages(),
            tools=[offer.tool() for offer in self._offers()],
            **self._choice_fields(),
            parallel_calls=self.parallel_tool_calls,
            json_schema=self.text.format.wanted() if self.text.format else None,
            template_args=self.template_args(self.reasoning.effort),
            max_tokens=self.max_output_tokens,
            sampling=self.sampling(served),
            ignore_eos=self.ignore_eos,
            logprobs=self.top_logprobs if scored else None,
        )
        return [query]

    def writer(self, served: Served, replies: Sequence[Reply]) -> ResponsesWriter:
        choice, sampling = self.tool_choice, replies[0].request.sampling
        settings = {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata,
            "parallel_tool_calls": self.parallel_tool_calls,
            "temperature": sampling.temperature,
            "tool_choice": choice.type if isinstance(choice, Mode) else choice.model_dump(),
            "tools": [tool.model_dump() for tool in self.tools],
            "top_p": sampling.top_p,
        }
        return ResponsesWriter(served, replies, settings, self._offers())

    def _choice_fields(self) -> Json:
        choice = self.tool_choice
        if isinstance(choice, NamedChoice):
            return {"tool_name": choice.name}
        return {"tool_choice": choice.type if isinstance(choice, Mode) else choice.mode}

    def _offers(self) -> list[Offer]:
        later = [tool for item in self.input if isinstance(item, ToolsItem) for tool in item.tools]
        found = offers([*self.tools, *later])
        if not isinstance(self.tool_choice, AllowedChoice):
            return found
        names = [tool.get("name") for tool in self.tool_choice.tools]
        return [offer for offer in found if offer.declared.name in names]

    def _messages(self) -> list[Json]:
        """The assistant's items that follow one another are one message to a chat template."""
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        for is_assistant, run in itertools.groupby(self.input, _is_assistants):
            if is_assistant:
                messages.append(_assistant_message(list(run)))
            else:
                messages += [i.plain() for i in run if isinstance(i, MessageItem | OutputItem)]
        return messages


def _is_assistants(item: Part) -> bool:
    if isinstance(item, MessageItem):
        return item.role == "assistant"
    return isinstance(item, ReasoningItem | CallItem)


def _assistant_message(items: Sequence[Part]) -> Json:
    texts = (_text(item.content) for item in items if isinstance(item, MessageItem))
    message: Json = {"role": "assistant", "content": joined(texts)}
    thoughts = (_text(i.content or i.summary) for i in items if isinstance(i, ReasoningItem))
    if reasoning := joined(thoughts):
        message["reasoning_content"] = reasoning
    if calls := [item.plain() for item in items if isinstance(item, CallItem)]:
        message["tool_calls"] = calls
    return message
