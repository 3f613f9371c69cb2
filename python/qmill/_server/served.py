"""The model that a server offers."""

import dataclasses
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

from qmill._chat import Chat, Query, Reply
from qmill._engine import Engine, Sampling
from qmill._server.errors import ApiError
from qmill._text import Tokenizer
from qmill._text.messages import Messages

_ALWAYS_COUNTED = 1 << 16
_RARE_CHARACTERS_PER_TOKEN = 8


@dataclass(frozen=True)
class Served:
    """The fields from `sampling` on are the command line's settings for every request."""

    name: str
    engine: Engine
    tokenizer: Tokenizer
    sampling: Sampling = field(default_factory=Sampling)
    template_args: Mapping[str, Any] = field(default_factory=dict)
    max_tokens: int | None = None
    """The most that an answer gets, whatever its request asks for."""

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.tokenizer, self.engine.vocab_size, self.engine.stop_ids)

    def encode(self, query: Query) -> list[int]:
        return self.chat.encode(self._with_settings(query))

    def prepare(self, query: Query) -> list[Reply]:
        self._refuse_if_huge(_texts(query))
        replies = self.chat.prepare(self._with_settings(query))
        if (tokens := replies[0].prompt_tokens) > self.engine.context:
            raise self._too_long(str(tokens))
        return replies

    def _refuse_if_huge(self, texts: list[str]) -> None:
        """Counts only as far as it must: all of a large body's text takes many seconds."""
        most = max(self.engine.context, _ALWAYS_COUNTED)
        if sum(map(len, texts)) > most * _RARE_CHARACTERS_PER_TOKEN:
            ids = self.tokenizer.encode_blocks(texts)
            if next(itertools.islice(ids, most, None), None) is not None:
                raise self._too_long(f"over {most}")

    def _too_long(self, tokens: str) -> ApiError:
        # Agents know this code, or this wording, and then shorten their conversation.
        sizes = f"{tokens} tokens > {self.engine.context} maximum context length"
        return ApiError(400, f"prompt is too long: {sizes}", code="context_length_exceeded")

    def _with_settings(self, query: Query) -> Query:
        limits = [limit for limit in (query.max_tokens, self.max_tokens) if limit is not None]
        return dataclasses.replace(
            query,
            template_args={**self.template_args, **query.template_args},
            max_tokens=min(*limits, self.engine.context) if limits else None,
        )


def _texts(query: Query) -> list[str]:
    """Those that the prompt is sure to hold. A template may drop parts of earlier answers."""
    if isinstance(query.prompt, str):
        return [query.prompt]
    messages = cast(Messages, query.prompt) if query.is_conversation else ()
    return [message["content"] for message in messages if message["role"] != "assistant"]
