"""The model that a server offers."""

import dataclasses
import itertools
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

from qmill._chat import Chat, Query, Reply
from qmill._engine import Engine, Sampling
from qmill._server import limits
from qmill._server.errors import ApiError
from qmill._text import Tokenizer
from qmill._text.messages import Messages

_ALWAYS_COUNTED = 1 << 16
_RARE_CHARACTERS_PER_TOKEN = 8
_CONTEXTS_READ = 4
"""A template may drop earlier reasoning, and a client may ask how far over the context it is."""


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
        return Chat(self.tokenizer, self.engine.vocab_size, self.engine.stop_ids, limits.COMPILING)

    def check_ids(self, ids: Iterable[int], field: str) -> None:
        if (largest := max(ids, default=0)) >= (size := self.engine.vocab_size):
            raise ApiError(400, f"{field} has the token {largest}, and the model has {size}", field)

    def counted(self, ids: Iterable[int], contexts: int = _CONTEXTS_READ) -> list[int]:
        """Reads `ids` only as far as it must: all of a large body's text takes many seconds."""
        most = self._most_counted * contexts
        if len(taken := list(itertools.islice(ids, most + 1))) > most:
            raise self._too_long(f"over {most}")
        return taken

    def encode(self, query: Query) -> list[int]:
        self._refuse_if_huge(_all_texts(query), _CONTEXTS_READ)
        return self.counted(self.chat.encode(self._with_settings(query)))

    def prepare(self, query: Query) -> list[Reply]:
        self._refuse_if_huge(_kept_texts(query), 1)
        self._refuse_if_huge(_all_texts(query), _CONTEXTS_READ)
        replies = self.chat.prepare(self._with_settings(query))
        if (tokens := replies[0].prompt_tokens) > self.engine.context:
            raise self._too_long(str(tokens))
        return replies

    @property
    def _most_counted(self) -> int:
        return max(self.engine.context, _ALWAYS_COUNTED)

    def _refuse_if_huge(self, texts: list[str], contexts: int) -> None:
        if sum(map(len, texts)) > self._most_counted * _RARE_CHARACTERS_PER_TOKEN:
            self.counted(self.tokenizer.encode_blocks(texts), contexts)

    def _too_long(self, tokens: str) -> ApiError:
        # Agents know this code, or this wording, and then shorten their conversation.
        sizes = f"{tokens} tokens > {self.engine.context} maximum context length"
        return ApiError(400, f"prompt is too long: {sizes}", code="context_length_exceeded")

    def _with_settings(self, query: Query) -> Query:
        caps = [cap for cap in (query.max_tokens, self.max_tokens) if cap is not None]
        return dataclasses.replace(
            query,
            template_args={**self.template_args, **query.template_args},
            max_tokens=min(*caps, self.engine.context) if caps else None,
        )


def _all_texts(query: Query) -> list[str]:
    """All that the chat template is given."""
    if not query.is_conversation:
        return []
    tools = [tool.to_dict() for tool in query.offered_tools]
    return [json.dumps([query.prompt, tools, query.template_args], ensure_ascii=False)]


def _kept_texts(query: Query) -> list[str]:
    """Those that the prompt is sure to hold. A template may drop parts of earlier answers."""
    if isinstance(query.prompt, str):
        return [query.prompt]
    messages = cast(Messages, query.prompt) if query.is_conversation else ()
    return [message["content"] for message in messages if message["role"] != "assistant"]
