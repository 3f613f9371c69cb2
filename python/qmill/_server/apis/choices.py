"""What OpenAI's chat completions and plain completions share."""

import abc
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, Field

from qmill._chat import Event, Reply
from qmill._server import limits
from qmill._server.apis.base import Frame, Part, Writer
from qmill._server.apis.options import Options, Stops
from qmill._server.errors import ApiError, Json
from qmill._server.served import Served

ANY_OBJECT = {"type": "object"}


class StreamOptions(Part):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Part):
    schema_: Json = Field(ANY_OBJECT, alias="schema")


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema_: Json | None = Field(None, alias="schema")
    """Where llama-server and the responses API have it."""

    def wanted(self) -> Json | None:
        if self.type == "text":
            return None
        if self.json_schema:
            return self.json_schema.schema_
        if self.type == "json_schema" and self.schema_ is None:
            raise ApiError(400, "the format json_schema needs a schema", "response_format")
        return ANY_OBJECT if self.schema_ is None else self.schema_


class ChoicesBody(Options):
    UNSUPPORTED: ClassVar[Mapping[str, Sequence[Any]]] = {**Options.UNSUPPORTED, "best_of": (1,)}

    max_tokens: int | None = Field(
        None,
        ge=-1,
        validation_alias=AliasChoices("max_completion_tokens", "max_tokens", "n_predict"),
    )
    """-1 is no limit."""
    n: Annotated[int, Field(ge=1, le=limits.N)] = 1
    stop: Stops = Field(default_factory=list)
    response_format: ResponseFormat | None = None
    json_schema: Json | None = None
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    def shared_fields(self, served: Served) -> Json:
        """Keywords for `Query`."""
        return {
            "n": self.n,
            "stop": [text for text in self.stop if text],
            "max_tokens": None if self.max_tokens == -1 else self.max_tokens,
            "sampling": self.sampling(served),
            "ignore_eos": self.ignore_eos,
            "json_schema": self.response_format.wanted()
            if self.response_format
            else self.json_schema,
        }


class ChoicesWriter(Writer):
    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, served: Served, replies: Sequence[Reply], body: ChoicesBody) -> None:
        super().__init__(served, replies, self.ID_PREFIX)
        self._n = body.n
        self._options = body.stream_options

    @abc.abstractmethod
    def choice_chunks(self, choice: int, events: Sequence[Event]) -> Iterable[Json]: ...

    @abc.abstractmethod
    def whole_choice(self, choice: int, events: Sequence[Event]) -> Json: ...

    def add(self, choice: int, events: Sequence[Event]) -> Iterator[Frame]:
        for chunk in self.choice_chunks(choice, events):
            frame = self._envelope(self.CHUNK_OBJECT, [chunk])
            if self._options.include_usage:
                frame["usage"] = self._usage() if self._options.continuous_usage_stats else None
            yield frame

    def end(self) -> Iterator[Frame]:
        if self._options.include_usage:
            yield self._envelope(self.CHUNK_OBJECT, []) | self._totals()
        yield "[DONE]"

    def fail(self, error: ApiError) -> Iterator[Frame]:
        yield error.for_openai()

    def whole(self, events: Mapping[int, Sequence[Event]]) -> Json:
        choices = [self.whole_choice(choice, events[choice]) for choice in sorted(events)]
        return self._envelope(self.OBJECT, choices) | self._totals()

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.served.name,
            "choices": choices,
        }

    def _totals(self) -> Json:
        """The drafts are counted where llama-server has them."""
        totals = {"usage": self._usage()}
        if drafted := sum(reply.drafted_tokens for reply in self.replies):
            accepted = sum(reply.accepted_tokens for reply in self.replies)
            totals["timings"] = {"draft_n": drafted, "draft_n_accepted": accepted}
        return totals

    def _usage(self) -> Json:
        prompts = self.replies[:: self._n]  # A prompt counts once, however many choices it has.
        read = sum(reply.prompt_tokens for reply in prompts)
        written = sum(len(reply.token_ids) for reply in self.replies)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens for r in prompts)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(reply.reasoning_tokens for reply in self.replies)
            },
        }
