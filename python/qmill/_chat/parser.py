"""Takes a model's text apart into reasoning, content and tool calls while it is being written."""

import contextlib
import json
import re
from collections.abc import Iterable

from qmill._chat import notations
from qmill._chat.events import Event
from qmill._chat.formats import JSON_CALL_KEYS, ChannelCall, JsonCall, NamedCall, ReasoningTags
from qmill._chat.outline import Outline
from qmill._chat.scanner import WHITE_SPACE, MalformedError, Reading, Scanner, discard
from qmill._chat.tools import NAME
from qmill._chat.writer import Writer

_CALL_GAP = re.compile(f"[,;}}{WHITE_SPACE}]*")
_RECIPIENT = re.compile(rf"to=(functions\.)?({NAME.pattern})")
_AFTER_CHANNEL = re.compile(r"\w*\s(.+)", re.DOTALL)


class _CompleteError(Exception):
    """The reply has the one call that it may have."""


class Parser:
    """`special` are the outline's markers that are special tokens, to be fed as their `symbols`."""

    def __init__(self, outline: Outline, special: Iterable[str] = ()) -> None:
        self._outline = outline
        self._scanner = Scanner(special)
        may_reason = outline.reasoning != "none" or isinstance(outline.format.call, ChannelCall)
        self._writer = Writer(may_reason, may_call=bool(outline.tools))
        self._cut = False
        self.symbols = self._scanner.symbols
        self.in_reasoning = False
        self.complete = False
        """Whatever more the model writes is not wanted."""
        self._reading = self._read()
        next(self._reading)

    def feed(self, text: str) -> list[Event]:
        self._scanner.feed(text)
        next(self._reading, None)
        events, self._writer.events = self._writer.events, []
        return events

    def finish(self, cut: bool) -> list[Event]:
        """With `cut`, a limit ended the text and not the model."""
        self._cut = cut
        self._scanner.ended = True
        return self.feed("")

    def _read(self) -> Reading[None]:
        call = self._outline.format.call
        try:
            yield from self._messages(call) if isinstance(call, ChannelCall) else self._turn()
        except EOFError:
            self._writer.finish()
        except _CompleteError:
            self.complete = True

    def _turn(self) -> Reading[None]:
        outline, scanner, writer = self._outline, self._scanner, self._writer
        tags, call = outline.tags, outline.format.call if outline.tools else None
        if tags and outline.reasoning != "none":
            writer.content((yield from scanner.space()))
            opened = yield from scanner.accept(tags.opener)
            if opened or outline.reasoning == "open":
                yield from self._reasoning(tags, tags.label if opened else "")
        if call:
            writer.content((yield from scanner.space()))
        if isinstance(call, JsonCall) and call.bare and (yield from scanner.peek()) == "{":
            yield from self._calls(opener="")

        openers = [outline.format.opener] if call else []
        if outline.schema is not None:  # The answer is calls or JSON, whose strings hold anything.
            while opener := (yield from scanner.accept(*openers)):
                yield from self._calls(opener)
                writer.content((yield from scanner.space()))
            openers = []
        if isinstance(call, NamedCall) and call.bare and not outline.constrained:
            openers.append(call.before)
        if tags and tags.anywhere and not outline.constrained:
            openers += [tags.opener, tags.closer]
        while True:
            marker = yield from scanner.until(openers, writer.content)
            if tags and marker == tags.opener:
                yield from self._reasoning(tags, tags.label)
            elif not (tags and marker == tags.closer):
                yield from self._calls(marker)

    def _reasoning(self, tags: ReasoningTags, label: str) -> Reading[None]:
        outline, scanner, writer = self._outline, self._scanner, self._writer
        call, ends = outline.format.call, [tags.closer]
        if outline.tools and isinstance(call, NamedCall) and call.bare and not outline.constrained:
            ends.append(outline.format.opener)
        self.in_reasoning = True
        writer.begin_reasoning()
        yield from scanner.accept(label)
        while (marker := (yield from scanner.until(ends, writer.reasoning))) != tags.closer:
            assert isinstance(call, NamedCall)
            space = yield from scanner.space()
            if (yield from scanner.accept(call.before)):
                self.in_reasoning = False
                yield from self._calls(call.before)
                return
            writer.reasoning(marker + space)
        self.in_reasoning = False

    def _calls(self, opener: str) -> Reading[None]:
        """Reads the calls after one opener. What turns out to be no call is content."""
        form, scanner, writer = self._outline.format, self._scanner, self._writer
        calls_before = writer.calls
        scanner.start_recording()
        try:
            yield from scanner.space()
            if isinstance(form.call, NamedCall):
                if opener != form.call.before:
                    yield from scanner.expect(form.call.before)
                yield from self._named_call(form.call)
                self._end_call()
                yield from scanner.space()
            else:
                listed = yield from scanner.accept("[")
                while writer.calls == calls_before or (yield from scanner.peek()) == "{":
                    yield from self._json_call(known_only=not opener)
                    self._end_call()
                    yield from scanner.span(_CALL_GAP)
                yield from scanner.accept("]" if listed else "")
                yield from scanner.space()
            yield from scanner.accept(form.closer)
        except (MalformedError, EOFError) as error:
            text = scanner.stop_recording()
            if writer.calls > calls_before:
                if form.closer:
                    yield from scanner.until([form.closer], discard)
                self._end_call()
            elif opener and self._cut and isinstance(error, EOFError):
                yield from scanner.until([], discard)
            else:
                writer.content(opener + text)
        scanner.stop_recording()

    def _end_call(self) -> None:
        if not self._outline.parallel_calls:
            raise _CompleteError

    def _named_call(self, call: NamedCall) -> Reading[None]:
        scanner, sink = self._scanner, self._writer.arguments
        yield from scanner.peek()
        name = yield from scanner.span(NAME)
        if call.id_marker and (yield from scanner.accept(call.id_marker)):
            yield from scanner.span(NAME)
        yield from scanner.expect(call.after)
        self._begin_call(name)
        if call.notation == "xml":
            tool = self._outline.tools.get(name)
            schema = tool.schema if tool else {}
            yield from notations.read_xml(scanner, sink, schema, self._outline.constrained)
            return
        yield from scanner.space()
        if (yield from scanner.peek()) != "{":
            raise MalformedError
        read = notations.read_gemma if call.notation == "gemma" else notations.read_json
        yield from read(scanner, sink)

    def _begin_call(self, name: object, known_only: bool = False) -> None:
        """A call to a tool that was not offered still counts: its caller can tell the model so."""
        if not (isinstance(name, str) and name and NAME.fullmatch(name)):
            raise MalformedError
        if known_only and name not in self._outline.tools:
            raise MalformedError
        self._writer.begin_call(name)

    def _json_call(self, known_only: bool) -> Reading[None]:
        """With `known_only`, nothing but its keys and its name tells a call from a JSON answer."""
        scanner, writer = self._scanner, self._writer
        name: object = None
        arguments: str | None = None
        streamed = False
        yield from scanner.space()
        yield from scanner.expect("{")
        while True:
            yield from scanner.space()
            if (yield from scanner.peek()) != '"':
                raise MalformedError
            key = (yield from self._json_value())[1:-1]
            if known_only and key not in JSON_CALL_KEYS:
                raise MalformedError
            yield from scanner.space()
            yield from scanner.expect(":")
            yield from scanner.space()
            if key == "name":
                name = _decoded((yield from self._json_value()))
            elif key not in ("arguments", "parameters") or streamed:
                yield from self._json_value()
            elif name is not None and (yield from scanner.peek()) == "{":
                self._begin_call(name, known_only)
                yield from notations.read_json(scanner, writer.arguments)
                streamed = True
            else:
                arguments = yield from self._json_value()
            yield from scanner.space()
            if not (yield from scanner.accept(",")):
                break
        yield from scanner.expect("}")
        if not streamed:
            if known_only and arguments is None:
                raise MalformedError
            self._begin_call(name, known_only)
            writer.arguments(_object_text(arguments or "null"))

    def _json_value(self) -> Reading[str]:
        pieces: list[str] = []
        yield from notations.read_json(self._scanner, pieces.append)
        return "".join(pieces)

    def _messages(self, syntax: ChannelCall) -> Reading[None]:
        scanner, writer = self._scanner, self._writer
        ends = [syntax.end] if self._outline.constrained else [syntax.end, syntax.start]
        space = yield from scanner.space()
        opening = yield from scanner.accept(syntax.channel, syntax.start, "to=")
        if opening is None:  # The model has not kept to the format, and all is its answer.
            writer.content(space)
            yield from scanner.until([], writer.content)
        while True:
            header = yield from self._header(syntax, opening or "")
            opening = None
            recipient = _RECIPIENT.search(header)
            name = recipient[2] if recipient else ""
            tools = self._outline.tools
            if recipient and name and tools and (recipient[1] or name in tools):
                writer.begin_call(name)
                yield from scanner.space()
                with contextlib.suppress(MalformedError):
                    if (yield from scanner.peek()) == "{":
                        yield from notations.read_json(scanner, writer.arguments)
                        self._end_call()
                        continue
            if header.rpartition(syntax.channel)[2].startswith("analysis"):
                self.in_reasoning = True
                writer.begin_reasoning()
                yield from scanner.until(ends, writer.reasoning)
                self.in_reasoning = False
            else:
                writer.begin_content()
                is_json = self._outline.schema is not None
                yield from scanner.until([] if is_json else ends, writer.content)

    def _header(self, syntax: ChannelCall, opening: str) -> Reading[str]:
        pieces = [opening]
        try:
            yield from self._scanner.until([syntax.message], pieces.append)
        except EOFError:
            # A model that leaves out the marker has its answer in the header.
            _, channel, rest = "".join(pieces).rpartition(syntax.channel)
            if channel and not self._cut and (match := _AFTER_CHANNEL.match(rest)):
                self._writer.begin_content()
                self._writer.content(match[1])
            raise
        return "".join(pieces)


def _decoded(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise MalformedError from None


def _object_text(arguments: str) -> str:
    """Models also write null for no arguments, and the arguments' JSON as a string."""
    value = _decoded(arguments)
    if value and isinstance(value, str):
        arguments = value.encode(errors="backslashreplace").decode()
        value = _decoded(arguments)
    if value and not isinstance(value, dict):
        raise MalformedError
    return arguments if value else "{}"
