"""Turns the parts that the parser finds into events."""

import secrets

from qmill._chat.events import Arguments, CallStart, Content, Event, Reasoning
from qmill._chat.scanner import WHITE_SPACE

_ID_CHARACTERS = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
ID_LENGTH = 9  # Mistral's templates take no other.


class _Margins:
    """Holds back the white space around a text until more text shows that it is inside."""

    def __init__(self, started: bool = False) -> None:
        self.started = started
        self.held: list[str] = []

    def add(self, text: str, drop_leading: bool, hold_trailing: bool) -> str:
        body = text.rstrip(WHITE_SPACE)
        if not body and (hold_trailing or not self.started):
            self.held.append(text)
            return ""
        body = body if hold_trailing else text
        ready = "".join(self.held) + body
        self.held = [text[len(body) :]]
        if drop_leading and not self.started:
            ready = ready.lstrip(WHITE_SPACE)
        self.started = True
        return ready


class Writer:
    """Drops the white space around reasoning and calls. An answer with neither stays whole."""

    def __init__(self, may_reason: bool, may_call: bool) -> None:
        self.events: list[Event] = []
        self.calls = 0
        self._may_call = may_call
        self._reasoned = False
        self._content = _Margins(started=not (may_reason or may_call))
        self._reasoning = _Margins()
        self._name: str | None = None

    def content(self, text: str) -> None:
        if text := self._content.add(text, self._reasoned or self.calls > 0, self._may_call):
            self.events.append(Content(text))

    def begin_content(self) -> None:
        """Begins a new line if there was content before."""
        if self._content.started:
            self._content.held = ["\n"]

    def reasoning(self, text: str) -> None:
        if text := self._reasoning.add(text, drop_leading=True, hold_trailing=True):
            self.events.append(Reasoning(text))

    def begin_reasoning(self) -> None:
        self._reasoned = True
        self._reasoning.held = ["\n"]  # Between two stretches of it.

    def begin_call(self, name: str) -> None:
        """The call counts from its first arguments, so that none is ever without them."""
        self._name = name

    def arguments(self, text: str) -> None:
        if not text:
            return
        if self._name is not None:
            call_id = "".join(secrets.choice(_ID_CHARACTERS) for _ in range(ID_LENGTH))
            self.events.append(CallStart(self.calls, call_id, self._name))
            self.calls += 1
            self._name = None
        self.events.append(Arguments(self.calls - 1, text))

    def finish(self) -> None:
        rest = "".join(self._content.held)
        if rest and not self.calls and (self._content.started or not self._reasoned):
            self.events.append(Content(rest))
