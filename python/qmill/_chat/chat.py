"""Prepares queries for one model."""

import dataclasses
import sys
import threading
from collections.abc import Sequence, Set
from typing import Literal, cast

from qmill._chat.formats import THINK, ChannelCall, ReasoningTags, format_of, reasoning_tags_of
from qmill._chat.history import fitted
from qmill._chat.masks import Mask, Masks
from qmill._chat.outline import Outline
from qmill._chat.query import Query
from qmill._chat.reply import Reply
from qmill._engine import Request
from qmill._text import Tokenizer
from qmill._text.tokenizer import Prompt


class Chat:
    """Threads may share one. `BusyError` refuses a new grammar while `max_compiling` compile."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        stop_ids: Set[int],
        max_compiling: int = sys.maxsize,
    ) -> None:
        self._max_compiling = max_compiling
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._template = tokenizer.tool_template or tokenizer.chat_template or ""
        self._format = format_of(self._template)
        self._tags = reasoning_tags_of(self._template)
        added = tokenizer.backend.get_added_tokens_decoder().items()
        self._added: dict[str, int] = {t.content: id for id, t in added if id < vocab_size}
        self._call_stops = [self._added[stop] for stop in self._format.stops if stop in self._added]
        self._stop_ids = frozenset([*stop_ids, *self._call_stops])
        self._masks: Masks | None = None
        self._lock = threading.Lock()

    @property
    def format_name(self) -> str:
        return self._format.name

    def token_bytes(self, token: int) -> bytes:
        return self._tokenizer.spelling.of(token)

    def warm_up(self) -> None:
        """Indexes the vocabulary now, which the first grammar would otherwise wait for."""
        if self._stop_ids:
            self._indexed()

    def encode(self, query: Query) -> list[int]:
        return self._prompt(query).ids

    def prepare(self, query: Query) -> list[Reply]:
        """One reply for each choice, whose `request` is ready for the engine.

        All that can be slow or can be refused happens here, and not on the engine's thread.
        """
        prompt = self._prompt(query)
        outline = self._outline(query, prompt.ending)
        tokens = {m: self._added[m] for m in outline.markers if m in self._added}
        special = {m: id for m, id in tokens.items() if id in self._tokenizer.special_ids}
        matchers = None
        if outline.constrained:
            matchers, outline = self._indexed().compile(outline, tokens, special.keys())

        replies = []
        for choice in range(query.n):
            sampling = query.sampling
            if choice and sampling.seed is not None:
                sampling = dataclasses.replace(sampling, seed=(sampling.seed + choice) % 2**63)
            request = Request(
                prompt.ids,
                max_tokens=query.max_tokens,
                sampling=sampling,
                ignore_eos=query.ignore_eos,
                stop_ids=() if query.ignore_eos else self._call_stops,
                keep=query.keep,
                logprobs=query.logprobs,
                prompt_output=query.prompt_output,
                mask=Mask(matchers) if matchers else None,
            )
            decoder = self._tokenizer.decoder(prompt.mid_text)
            replies.append(Reply(request, outline, decoder, special, self._stop_ids, query.stop))
        return replies

    def _indexed(self) -> Masks:
        with self._lock:
            if self._masks is None:
                self._masks = Masks(
                    self._tokenizer, self._vocab_size, self._stop_ids, self._max_compiling
                )
            return self._masks

    def _prompt(self, query: Query) -> Prompt:
        if isinstance(query.prompt, Prompt):
            return query.prompt
        if isinstance(query.prompt, str):
            return self._tokenizer.encode_prompt(query.prompt, raw=True)
        if not query.is_conversation:
            return Prompt(list(cast(Sequence[int], query.prompt)), mid_text=True)
        tools = [tool.to_dict() for tool in query.offered_tools]
        if tools and self._format.call is None:
            raise ValueError(
                "the model's chat template has no format of tool calls that qmill reads"
            )
        messages = fitted(query.prompt, self._format)
        return self._tokenizer.encode_prompt(messages, False, tools, query.template_args)

    def _outline(self, query: Query, ending: str) -> Outline:
        tools = [tool for tool in query.offered_tools if query.tool_name in (None, tool.name)]
        outline = Outline(
            tools={tool.name: tool for tool in tools},
            must_call=query.tool_name is not None or query.tool_choice == "required",
            parallel_calls=query.parallel_calls and query.tool_name is None,
            schema=query.json_schema,
        )
        if not query.is_conversation:
            return outline
        # Some models reason though their template knows nothing of it. Where a grammar would hold
        # back the answer that a model has in mind, an opener must not be a way around it.
        tags = self._tags or (None if outline.must_call or outline.schema is not None else THINK)
        has_text_tags = not isinstance(self._format.call, ChannelCall) and not (
            tags and self._added.get(tags.opener) in self._tokenizer.special_ids
        )
        if has_text_tags and not (query.split_reasoning or tools or outline.constrained):
            return outline
        reasoning = self._reasoning(query, tags, ending.rstrip()) if tags else "none"
        return dataclasses.replace(outline, format=self._format, tags=tags, reasoning=reasoning)

    def _reasoning(
        self, query: Query, tags: ReasoningTags, ending: str
    ) -> Literal["open", "optional", "none"]:
        if ending.endswith(tags.opener + tags.label):
            return "open"
        switch = "enable_thinking"
        is_off = switch in self._template and query.template_args.get(switch) is False
        closed = ending.endswith(tags.closer) or (is_off and not tags.anywhere)
        return "none" if closed else "optional"
