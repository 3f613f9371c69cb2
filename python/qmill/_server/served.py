"""The model that a server offers."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from qmill._chat import Chat, Query, Reply
from qmill._engine import Engine, Sampling
from qmill._server.errors import ApiError
from qmill._text import Tokenizer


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
        replies = self.chat.prepare(self._with_settings(query))
        tokens, context = replies[0].prompt_tokens, self.engine.context
        if tokens > context:
            # Agents know this code, or this wording, and then shorten their conversation.
            message = f"prompt is too long: {tokens} tokens > {context} maximum context length"
            raise ApiError(400, message, code="context_length_exceeded")
        return replies

    def _with_settings(self, query: Query) -> Query:
        limits = [limit for limit in (query.max_tokens, self.max_tokens) if limit is not None]
        return dataclasses.replace(
            query,
            template_args={**self.template_args, **query.template_args},
            max_tokens=min(*limits, self.engine.context) if limits else None,
        )
