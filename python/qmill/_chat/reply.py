"""Turns the engine's updates for one request into events, and keeps what they add up to."""

import itertools
from collections.abc import Mapping, Sequence, Set
from typing import Literal, cast

from qmill._chat.events import Arguments, CallStart, Content, Event, Reasoning, ToolCall
from qmill._chat.finder import Finder
from qmill._chat.masks import Mask
from qmill._chat.outline import Outline
from qmill._chat.parser import Parser
from qmill._engine import Logprobs, Request, Update
from qmill._text import Decoder

FinishReason = Literal["stop", "length", "tool_calls"]


class Reply:
    """`special` has the ids of the outline's markers that are special tokens."""

    def __init__(
        self,
        request: Request,
        outline: Outline,
        decoder: Decoder,
        special: Mapping[str, int],
        stop_ids: Set[int],
        stop: Sequence[str],
    ) -> None:
        self.request = request
        self.finish_reason: FinishReason | None = None
        """If it is set before the engine has finished, the caller cancels the request."""
        self.stop_string: str | None = None
        self.token_ids: list[int] = []
        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs: list[Logprobs] = []
        self.cached_tokens = 0
        self.reasoning_tokens = 0
        self.drafted_tokens = 0
        self.accepted_tokens = 0

        self._has_schema = outline.schema is not None
        self._decoder = decoder
        self._parser = Parser(outline, special)
        self._symbols = {token: self._parser.symbols[marker] for marker, token in special.items()}
        self._stop_ids = stop_ids
        self._stops = Finder(stop)
        self._held = ""  # Content that may yet become a stop string.
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[tuple[CallStart, list[str]]] = []

    @property
    def prompt_ids(self) -> list[int]:
        return cast(list[int], self.request.prompt)

    @property
    def prompt_tokens(self) -> int:
        return len(self.request.prompt)

    @property
    def is_refused(self) -> bool:
        """Whether the request has failed because its own grammar could not be enforced."""
        return isinstance(self.request.mask, Mask) and self.request.mask.has_refused

    @property
    def text(self) -> str:
        return "".join(self._content)

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning)

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [ToolCall(call.id, call.name, "".join(pieces)) for call, pieces in self._calls]

    def add(self, update: Update) -> list[Event]:
        """The new events. Raises `RuntimeError` if the request has failed."""
        if self.finish_reason:
            return []
        update.raise_if_failed()
        events: list[Event] = []
        self.cached_tokens = update.cached_tokens
        self.drafted_tokens, self.accepted_tokens = update.drafted_tokens, update.accepted_tokens
        self.prompt_logprobs += update.prompt_logprobs
        tokens_before = len(self.token_ids)
        for token in update.tokens:
            self._add_token(token, events)
            if self.stop_string or self._parser.complete:
                break
        self.logprobs += update.logprobs[: len(self.token_ids) - tokens_before]

        if self.stop_string or self._parser.complete:
            self._finish(events, cut=False)
        elif update.finish:
            self._finish(events, cut=update.finish != "stop")
        for event in events:
            self._keep(event)
        return _joined(events) if len(events) > 1 else events

    def _add_token(self, token: int, events: list[Event]) -> None:
        self.token_ids.append(token)
        if token in self._stop_ids:
            return
        was_reasoning = self._parser.in_reasoning
        if text := self._symbols.get(token) or self._decoder.step(token):
            self._pass_on(self._parser.feed(text), events)
        self.reasoning_tokens += was_reasoning or self._parser.in_reasoning

    def _pass_on(self, parsed: list[Event], events: list[Event]) -> None:
        """Appends to `events` all that comes before a stop string."""
        for event in parsed:
            if self.stop_string:
                return
            if isinstance(event, Content):
                text = self._held + event.text
                place, self.stop_string = self._stops.find(text)
                self._held = "" if self.stop_string else text[place:]
                events += [Content(text[:place])] if place else []
            else:
                self._release(events)
                events.append(event)

    def _release(self, events: list[Event]) -> None:
        if self._held:
            events.append(Content(self._held))
            self._held = ""

    def _finish(self, events: list[Event], cut: bool) -> None:
        self._pass_on(self._parser.feed(self._decoder.finish()) + self._parser.finish(cut), events)
        self._release(events)
        if self.stop_string:
            cut = self._has_schema  # The JSON is not whole, and only "length" says so.
        if cut:
            self.finish_reason = "length"
        elif self._calls or any(isinstance(event, CallStart) for event in events):
            self.finish_reason = "tool_calls"
        else:
            self.finish_reason = "stop"

    def _keep(self, event: Event) -> None:
        if isinstance(event, Content):
            self._content.append(event.text)
        elif isinstance(event, Reasoning):
            self._reasoning.append(event.text)
        elif isinstance(event, Arguments):
            self._calls[-1][1].append(event.text)
        else:
            self._calls.append((event, []))


def _joined(events: list[Event]) -> list[Event]:
    """Makes one event of each run of text of one kind, since each costs a server a chunk."""
    joined: list[Event] = []
    for _, group in itertools.groupby(events, type):
        run = list(group)
        text = "".join(event.text for event in run if not isinstance(event, CallStart))
        match run[0]:
            case CallStart():
                joined += run
            case Arguments(index):
                joined.append(Arguments(index, text))
            case first:
                joined.append(type(first)(text))
    return joined
