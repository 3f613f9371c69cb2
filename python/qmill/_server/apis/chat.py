"""OpenAI's `POST /v1/chat/completions`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, Field

from qmill._chat import Arguments, CallStart, Content, Event, Query, Reasoning, Reply, Tool
from qmill._server.apis.base import Conversation, Many, Part, Text, Tools, joined, or_string
from qmill._server.apis.choices import ChoicesBody, ChoicesWriter
from qmill._server.apis.logprobs import by_token
from qmill._server.apis.options import TopLogprobs
from qmill._server.errors import ApiError, Json
from qmill._server.served import Served

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def function_call(id: str, name: str, arguments: str | Json) -> Json:
    """A call, as an answer has it and as `Query` takes it."""
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


class Refusal(Part):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class Called(Part):
    name: str
    arguments: str | Json = "{}"


class Call(Part):
    id: str = ""
    type: Literal["function"] = "function"
    function: Called


_Parts = Many[Annotated[Text | Refusal, Field(discriminator="type")]]
_Content = Annotated[_Parts, or_string(lambda text: [{"type": "text", "text": text}], _Parts)]


class Message(Part):
    UNSUPPORTED: ClassVar[Mapping[str, Sequence[Any]]] = {
        "audio": (),
        "function_call": (),
        "images": ([],),
    }

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: _Content = Field(default_factory=list)
    name: str = ""
    reasoning_content: str = Field(
        "", validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: Tools[Call] = Field(default_factory=list)
    tool_call_id: str = ""

    def plain(self) -> Json:
        calls = [
            function_call(c.id, c.function.name, c.function.arguments) for c in self.tool_calls
        ]
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning_content,
            "tool_calls": calls,
            "tool_call_id": self.tool_call_id,
        }
        message = {"role": self.role, "content": joined(part.text for part in self.content)}
        return message | {name: value for name, value in optional.items() if value}


class Function(Part):
    name: str
    description: str = ""
    parameters: Json | None = None
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class FunctionTool(Part):
    type: Literal["function"]
    function: Function


class Allowed(Part):
    mode: Literal["auto", "required"]
    tools: Tools[FunctionTool]


class Mode(Part):
    type: Literal["auto", "none", "required"]


class AllowedChoice(Part):
    type: Literal["allowed_tools"]
    allowed_tools: Allowed


class ReasoningOptions(Part):
    effort: Effort | None = None


_ToolChoice = Annotated[Mode | FunctionTool | AllowedChoice, Field(discriminator="type")]


class ChatBody(ChoicesBody):
    UNSUPPORTED: ClassVar[Mapping[str, Sequence[Any]]] = {
        **ChoicesBody.UNSUPPORTED,
        "add_special_tokens": (False,),
        "audio": (),
        "echo": (False,),
        "function_call": ("none",),
        "functions": ([],),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "web_search_options": (),
    }
    IGNORED: ClassVar[frozenset[str]] = ChoicesBody.IGNORED | {"prediction", "max_tokens"}

    messages: Conversation[Message]
    tools: Tools[Annotated[FunctionTool, Field(discriminator="type")]] = Field(default_factory=list)
    tool_choice: Annotated[_ToolChoice, or_string(lambda mode: {"type": mode}, _ToolChoice)] = (
        Field(default_factory=lambda: Mode(type="auto"))
    )
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    reasoning_effort: Effort | None = None
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    add_generation_prompt: bool = True

    def queries(self, served: Served) -> list[Query]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        template_args = self.template_args(self.reasoning_effort or self.reasoning.effort)
        if not self.add_generation_prompt:
            template_args["add_generation_prompt"] = False
        query = Query(
            [message.plain() for message in self.messages],
            parallel_calls=self.parallel_tool_calls,
            template_args=template_args,
            logprobs=self.top_logprobs if self.logprobs else None,
            **self._tool_fields(),
            **self.shared_fields(served),
        )
        return [query]

    def writer(self, served: Served, replies: Sequence[Reply]) -> "ChatWriter":
        return ChatWriter(served, replies, self)

    def _tool_fields(self) -> Json:
        tools, choice = [tool.function.tool() for tool in self.tools], self.tool_choice
        if isinstance(choice, Mode):
            return {"tools": tools, "tool_choice": choice.type}
        if isinstance(choice, FunctionTool):
            return {"tools": tools, "tool_name": choice.function.name}
        names = {tool.function.name for tool in choice.allowed_tools.tools}
        allowed = [tool for tool in tools if tool.name in names]
        return {"tools": allowed, "tool_choice": choice.allowed_tools.mode}


class ChatWriter(ChoicesWriter):
    ID_PREFIX = "chatcmpl-"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, served: Served, replies: Sequence[Reply], body: ChatBody) -> None:
        super().__init__(served, replies, body)
        self._begun: set[int] = set()
        self._scored = [0] * len(replies)

    def choice_chunks(self, choice: int, events: Sequence[Event]) -> Iterator[Json]:
        def chunk(delta: Json, logprobs: Json | None = None, finish: str | None = None) -> Json:
            return {"index": choice, "delta": delta, "logprobs": logprobs, "finish_reason": finish}

        # The role waits for the first token, since benchmarks time the first chunk.
        if choice not in self._begun:
            self._begun.add(choice)
            yield chunk({"role": "assistant"})
        logprobs = self._new_logprobs(choice)
        for delta in [_delta(event) for event in events] or ([{}] if logprobs else []):
            yield chunk(delta, logprobs)
            logprobs = None
        if finish := self.replies[choice].finish_reason:
            empty = self._content(self.replies[choice]) == ""
            yield chunk({"content": ""} if empty else {}, finish=finish)

    def whole_choice(self, choice: int, events: Sequence[Event]) -> Json:
        reply = self.replies[choice]
        message: Json = {"role": "assistant", "content": self._content(reply), "refusal": None}
        if reasoning := reply.reasoning:
            message["reasoning_content"] = reasoning
        if calls := reply.tool_calls:
            message["tool_calls"] = [function_call(c.id, c.name, c.arguments) for c in calls]
        return {
            "index": choice,
            "message": message,
            "logprobs": self._new_logprobs(choice),
            "finish_reason": reply.finish_reason,
        }

    @staticmethod
    def _content(reply: Reply) -> str | None:
        return reply.text or (None if reply.tool_calls else "")

    def _new_logprobs(self, choice: int) -> Json | None:
        reply, start = self.replies[choice], self._scored[choice]
        if start == len(reply.logprobs):
            return None
        self._scored[choice] = len(reply.logprobs)
        content = by_token(self.served.chat, reply.token_ids[start:], reply.logprobs[start:])
        return {"content": content, "refusal": None}


def _delta(event: Event) -> Json:
    match event:
        case Content(text):
            return {"content": text}
        case Reasoning(text):
            return {"reasoning_content": text}
        case CallStart(index, id, name):
            return {"tool_calls": [{"index": index, **function_call(id, name, "")}]}
        case Arguments(index, text):
            return {"tool_calls": [{"index": index, "function": {"arguments": text}}]}
