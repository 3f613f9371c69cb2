"""OpenAI's `POST /v1/completions`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from qmill._chat import Content, Event, Query, Reply
from qmill._engine import Logprobs
from qmill._server import limits
from qmill._server.apis.base import Many
from qmill._server.apis.choices import ChoicesBody, ChoicesWriter
from qmill._server.apis.logprobs import by_column
from qmill._server.apis.options import TopLogprobs
from qmill._server.apis.vocabulary import TokenIds
from qmill._server.errors import ApiError, Json
from qmill._server.served import Served

_DEFAULT_MAX_TOKENS = 16


def _batch(prompt: Any) -> Any:
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return prompt if is_batch else [prompt]


_Prompt = TokenIds | str
_Prompts = Annotated[Many[_Prompt], Field(max_length=limits.CHOICES)]


class CompletionBody(ChoicesBody):
    UNSUPPORTED: ClassVar[Mapping[str, Sequence[Any]]] = {
        **ChoicesBody.UNSUPPORTED,
        "add_special_tokens": (True,),
        "suffix": ("",),
        "tools": ([],),
    }

    prompt: Annotated[_Prompts, BeforeValidator(_batch, json_schema_input_type=_Prompt | _Prompts)]
    echo: bool = False
    logprobs: TopLogprobs | None = None

    def queries(self, served: Served) -> list[Query]:
        if (choices := len(self.prompt) * self.n) > limits.CHOICES:
            raise ApiError(400, f"the prompts times n are {choices}, and at most {limits.CHOICES}")
        for prompt in self.prompt:
            if not isinstance(prompt, str):
                served.check_ids(prompt, "prompt")
        fields: Json = self.shared_fields(served) | {"logprobs": self.logprobs}
        if self.max_tokens is None:
            fields["max_tokens"] = _DEFAULT_MAX_TOKENS
        if self.echo and self.logprobs is not None:
            fields["prompt_output"] = "logprobs"
        return [Query(prompt, **fields) for prompt in self.prompt]

    def writer(self, served: Served, replies: Sequence[Reply]) -> "CompletionWriter":
        values = sum(reply.prompt_tokens for reply in replies) * ((self.logprobs or 0) + 1)
        if self.echo and values > limits.ECHOED_VALUES:
            product = "the echoed tokens times n times (logprobs + 1)"
            raise ApiError(
                400, f"{product} are {values}, and at most {limits.ECHOED_VALUES}", "echo"
            )
        return CompletionWriter(served, replies, self)


class _Choice:
    """How far one choice has been written."""

    def __init__(self, served: Served, reply: Reply, echoed: str | Sequence[int] | None) -> None:
        self._served = served
        self._reply = reply
        self._echoed = echoed
        self._decoder = served.tokenizer.decoder(mid_text=True)
        self._scored = 0
        self._offset = 0

    @property
    def owes_echo(self) -> bool:
        return self._echoed is not None

    def advance(self, events: Sequence[Event]) -> tuple[str, Json | None]:
        """The new text, and the scores of the new tokens if they are asked for."""
        reply = self._reply
        text = "".join([event.text for event in events if isinstance(event, Content)])
        tokens: list[int] = []
        scores: list[Logprobs | None] = []
        offsets: list[int] = []
        if self._echoed is not None:
            echo, offsets = self._echo(self._echoed)
            text, self._offset, self._echoed = echo + text, len(echo), None
            tokens, scores = [*reply.prompt_ids], [None, *reply.prompt_logprobs]
        if reply.request.logprobs is None:
            return text, None
        for token in reply.token_ids[self._scored :]:
            tokens.append(token)
            offsets.append(self._offset)
            self._offset += len(self._decoder.step(token))
        scores += reply.logprobs[self._scored :]
        self._scored = len(reply.token_ids)
        return text, by_column(self._served.chat, tokens, scores, offsets)

    def _echo(self, prompt: str | Sequence[int]) -> tuple[str, list[int]]:
        """The prompt's text, and where in it each token starts."""
        decoder = self._served.tokenizer.decoder(special=True)
        pieces = [decoder.step(token) for token in self._reply.prompt_ids]
        decoded = "".join(pieces) + decoder.finish()
        text = prompt if isinstance(prompt, str) else decoded
        offsets, offset = [], len(text) - len(decoded)  # The text lacks the BOS that it was given.
        for piece in pieces:
            offsets.append(max(offset, 0))
            offset += len(piece)
        return text, offsets


class CompletionWriter(ChoicesWriter):
    ID_PREFIX = "cmpl-"
    OBJECT = CHUNK_OBJECT = "text_completion"

    def __init__(self, served: Served, replies: Sequence[Reply], body: CompletionBody) -> None:
        super().__init__(served, replies, body)
        self._choices = [
            _Choice(served, reply, body.prompt[index // body.n] if body.echo else None)
            for index, reply in enumerate(replies)
        ]

    def owes_echo(self, choice: int) -> bool:
        return self._choices[choice].owes_echo

    def choice_chunks(self, choice: int, events: Sequence[Event]) -> Iterator[Json]:
        # Until the first token, the prompt's scores may not all be there.
        if self.replies[choice].token_ids or self.replies[choice].finish_reason:
            chunk = self.whole_choice(choice, events)
            if chunk["text"] or chunk["logprobs"] or chunk["finish_reason"]:
                yield chunk

    def whole_choice(self, choice: int, events: Sequence[Event]) -> Json:
        text, logprobs = self._choices[choice].advance(events)
        finish = self.replies[choice].finish_reason
        return {"index": choice, "text": text, "logprobs": logprobs, "finish_reason": finish}
