"""Writes the grammar of an outline in llguidance's dialect of Lark.

llguidance's lexer takes the longest lexeme and never backs up. Free text therefore ends either at
a special token, which no text holds, or as a lazy lexeme that includes the marker after it.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Set

from qmill._chat import schemas
from qmill._chat.formats import (
    GEMMA_QUOTE,
    JSON_CALL_KEYS,
    XML_FUNCTION_END,
    XML_PARAMETER,
    XML_PARAMETER_END,
    ChannelCall,
    JsonCall,
    NamedCall,
)
from qmill._chat.notations import quoted
from qmill._chat.outline import Outline
from qmill._chat.schemas import Schema
from qmill._chat.tools import Tool

MAX_SCHEMA_BYTES = 1 << 20

# A model that may write any amount of white space can go on with it for ever.
_SPACE = r"[ \t\r\n]{1,64}"
_ID = "/[0-9A-Za-z]{9}/"
_PRELUDE = (
    # Forcing would allow only one way to cut fixed text into tokens, and call Python to find it.
    '%llguidance {"no_forcing": true}',
    r"TEXT: /(?s:.*)/",
    r"BLANK: /[ \t\r\n]*/",
    f"SPACE: /{_SPACE}/",
)
# Below this depth Gemma's values are JSON. It also ends a schema that refers to itself.
_GEMMA_DEPTH = 3


def grammars_of(outline: Outline, tokens: Mapping[str, int], special: Set[str]) -> list[str]:
    """A reply must fit one of these. `tokens` has the ids of the markers that are one token.

    A JSON answer and a call can start alike, which one lexer cannot follow, so each has its own.
    """
    grammars = []
    if outline.schema is not None and not outline.must_call:
        grammars.append(_Grammar(outline, tokens, special).of_answer(outline.schema))
    if outline.tools:
        grammars.append(_Grammar(outline, tokens, special).of_calls())
    return grammars


def _any_of(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


def _literal(text: str) -> str:
    return quoted(text) if text else ""


class _Grammar:
    """Most methods return a Lark expression, and add the rules that it needs."""

    def __init__(self, outline: Outline, tokens: Mapping[str, int], special: Set[str]) -> None:
        self._outline = outline
        self._tokens = tokens
        self._special = special
        self._rules: dict[tuple[str, str], str] = {}
        self._bytes = 0

    def of_answer(self, schema: Schema) -> str:
        answer = self._json(schema, strict=True)
        if isinstance(syntax := self._outline.format.call, ChannelCall):
            return self._harmony(syntax, f"{self._header(syntax, 'final')} {answer}")
        return self._lark(self._after_reasoning(f"SPACE? {answer}"))

    def of_calls(self) -> str:
        outline, form = self._outline, self._outline.format
        may_talk = not outline.must_call and outline.schema is None
        if isinstance(form.call, ChannelCall):
            return self._harmony(form.call, self._harmony_calls(form.call, may_talk))

        call = self._call()
        opener = self._marker(form.opener)
        bare = isinstance(form.call, JsonCall) and form.call.bare
        repeats = outline.parallel_calls and not form.one_call_a_turn
        if isinstance(form.call, JsonCall) and form.call.listed:
            more = f'("," SPACE? {call})*' if repeats else ""
            call, repeats = self._rule(f'SPACE? "[" SPACE? {call} {more} SPACE? "]"'), False
        elif form.closer:
            gap = "" if isinstance(form.call, NamedCall) and not form.call.bare else "SPACE?"
            call = self._rule(f"{gap} {call} {gap} {self._marker(form.closer)}")
        calls = f"{call} (SPACE? {opener} {call})*" if repeats else call
        if form.closer:  # Some templates end each call with a line break.
            calls += " SPACE?"
        if not may_talk:
            return self._lark(self._after_reasoning(f"SPACE? {opener}{'?' * bare} {calls}"))

        def answer(text: str) -> str:
            if bare:
                keys = _any_of(_literal(quoted(key)) for key in JSON_CALL_KEYS)
                text = f'({text} & ~(BLANK "{{" BLANK {keys} TEXT))'
            choices = [self._lexeme(text), f"{self._text_through(form.opener, text)} {calls}"]
            return _any_of([*choices, calls] if bare else choices)

        return self._lark(self._with_free_text(answer))

    def _lark(self, start: str) -> str:
        rules = (f"{name}{options}: {body}" for (options, body), name in self._rules.items())
        return "\n".join([*_PRELUDE, f"start: {start}", *rules])

    def _rule(self, body: str, options: str = "", prefix: str = "rule") -> str:
        self._bytes += len(body)
        if self._bytes > 2 * MAX_SCHEMA_BYTES:
            raise ValueError("the schemas grow too large when their references are followed")
        return self._rules.setdefault((options, body), f"{prefix}_{len(self._rules)}")

    def _lexeme(self, body: str) -> str:
        return self._rule(body, prefix="LEXEME")

    def _json(self, schema: object, strict: bool) -> str:
        options = {
            "whitespace_pattern": _SPACE,
            "lenient": not strict,
            # Otherwise a model that starts on \u00e9 must end it as a control character.
            "json_allow_general_unicode_escapes": True,
        }
        whole = schema if isinstance(schema, Mapping) else {"allOf": [schema]}
        return self._rule(f"%json {json.dumps({**whole, 'x-guidance': options})}")

    def _marker(self, marker: str) -> str:
        """The token, if it is one. A model that is made to spell it out loses its way."""
        return f"<[{self._tokens[marker]}]>" if marker in self._tokens else _literal(marker)

    def _text_through(self, marker: str, text: str = "TEXT") -> str:
        """Text and the first `marker` after it."""
        if marker in self._special:
            return f"{self._lexeme(text)} {self._marker(marker)}"
        return self._rule(f"{text} {_literal(marker)}", "[lazy]")

    def _after_reasoning(self, answer: str) -> str:
        tags, reasoning = self._outline.tags, self._outline.reasoning
        if tags is None or reasoning == "none":
            return answer
        rest = self._text_through(tags.closer)
        if reasoning == "open":
            return f"{rest} {answer}"
        return f"(SPACE? {self._marker(tags.opener)} {rest})? {answer}"

    def _with_free_text(self, answer: Callable[[str], str]) -> str:
        """As `_after_reasoning`, for an answer that starts with the given lexeme of free text."""
        tags = self._outline.tags
        if tags is None or self._outline.reasoning != "optional":
            return self._after_reasoning(answer("TEXT"))
        if tags.opener in self._special:
            opener = f"SPACE? {self._marker(tags.opener)}"
            return f"({opener} {self._text_through(tags.closer)})? {answer('TEXT')}"
        opened = f"(BLANK {_literal(tags.opener)} TEXT)"
        reasoning = self._text_through(tags.closer, opened)
        return f"{reasoning} {answer('TEXT')} | {answer(f'(TEXT & ~{opened})')}"

    def _call(self) -> str:
        call, tools = self._outline.format.call, self._outline.tools.values()
        if isinstance(call, JsonCall):
            # Free text would run past white space that was a lexeme of its own.
            space = "SPACE?" if call.bare else ""
            kind = r'(/"type": ?"function",/ SPACE?)?'
            head = self._lexeme(f'{space} "{{" SPACE? {kind} /"name": ?"/')
            key = self._lexeme(f'/",/ SPACE? /"{call.arguments_key}": ?/')
            named = (f"{_literal(tool.name)} {key} {self._json_arguments(tool)}" for tool in tools)
            own_id = f'(/, ?"id": ?"/ {_ID} "\\"")?' if self._outline.format.short_ids else ""
            return self._rule(f'{head} {_any_of(named)} {own_id} SPACE? "}}"')
        assert isinstance(call, NamedCall)
        arguments = {
            "json": self._json_arguments,
            "xml": self._xml_arguments,
            "gemma": self._gemma_arguments,
        }[call.notation]
        own_id = f"({self._marker(call.id_marker)} {_ID})?"
        after = f"{own_id if call.id_marker in self._tokens else ''} {self._marker(call.after)}"
        named = (f"{_literal(tool.name)} {after} {arguments(tool)}" for tool in tools)
        return self._rule(f"{_literal(call.before)} {_any_of(named)}")

    def _json_arguments(self, tool: Tool) -> str:
        schema = {**tool.schema, "type": "object"}
        if schemas.as_record(schema) is not None:
            schema.setdefault("additionalProperties", False)
        return self._json(schema, tool.strict)

    def _xml_arguments(self, tool: Tool) -> str:
        record = schemas.as_record(tool.schema) if schemas.is_separable(tool.schema) else None
        if record is None or not all(_is_plain_key(name) for name, _, _ in record):
            return f'"\\n" {self._json_arguments(tool)} SPACE? {_literal(XML_FUNCTION_END)}'
        end = f"\n{XML_PARAMETER_END}"
        parameters = []
        for name, schema, required in record:
            text = schemas.as_text(schema, tool.schema)
            if text is None:
                part = schemas.standalone(schema, tool.schema)
                value = f"{self._json(part, tool.strict)} {_literal(end)}"
            elif text.choices is None:
                value = self._text_through(end)
            else:
                words = [*text.choices, *["null"] * text.nullable]
                value = _any_of(_literal(word + end) for word in words)
            tag = _literal(f"\n{XML_PARAMETER}{name}>\n")
            parameters.append(f"({tag} {value}){'' if required else '?'}")
        return self._rule(" ".join([*parameters, _literal(f"\n{XML_FUNCTION_END}")]))

    def _gemma_arguments(self, tool: Tool) -> str:
        if schemas.as_record(tool.schema) is None or not schemas.is_separable(tool.schema):
            return self._json_arguments(tool)
        return self._gemma_value(tool.schema, tool, depth=0)

    def _gemma_value(self, schema: object, tool: Tool, depth: int) -> str:
        quote = self._marker(GEMMA_QUOTE)
        if text := schemas.as_text(schema, tool.schema):
            if text.choices is None:
                string = self._text_through(GEMMA_QUOTE)
            else:
                string = f"{_any_of(map(quoted, text.choices))} {quote}"
            return self._rule(f"{quote} {string}" + ' | "null"' * text.nullable)
        target = schemas.resolved(schema, tool.schema)
        if depth <= _GEMMA_DEPTH:
            if (record := schemas.as_record(target)) is not None:
                return self._gemma_object(record, tool, depth)
            match target:
                case {"type": "array", "items": items} if len(schemas.keywords(target)) == 2:
                    item = self._gemma_value(items, tool, depth + 1)
                    return self._rule(f'"[" ({item} ("," {item})*)? "]"')
        return self._json(schemas.standalone(schema, tool.schema), tool.strict)

    def _gemma_object(self, record: list[tuple[str, object, bool]], tool: Tool, depth: int) -> str:
        """Gemma's template sorts the keys, so the model has learned them in that order."""
        # What may follow when the current key would be the first, and when it would not be.
        first = later = '"}"'
        for name, schema, required in sorted(record, key=lambda p: p[0].lower(), reverse=True):
            key = _literal(f"{name if _is_plain_key(name) else quoted(name)}:")
            member = self._rule(f"{key} {self._gemma_value(schema, tool, depth + 1)} {later}")
            first = member if required else self._rule(f"{member} | {first}")
            later = self._rule(f'"," {member}' + ("" if required else f" | {later}"))
        return self._rule(f'"{{" {first}')

    def _harmony(self, syntax: ChannelCall, last_messages: str) -> str:
        return self._lark(f"({self._message(syntax, 'analysis')})? {last_messages}")

    def _harmony_calls(self, syntax: ChannelCall, may_talk: bool) -> str:
        choices = []
        for tool in self._outline.tools.values():
            recipient = _literal(f" to=functions.{tool.name}")
            before = f"{recipient} {self._header(syntax, 'commentary')}"
            after = self._header(syntax, "commentary", recipient)
            choices.append(f"({before} | {after}) {self._json_arguments(tool)}")
        if not may_talk:
            return _any_of(choices)
        end = self._text_through(syntax.end)
        final = f"{self._header(syntax, 'final')} (TEXT | {end})"
        return f"({self._message(syntax, 'commentary')})? {_any_of([*choices, final])}"

    def _message(self, syntax: ChannelCall, channel: str) -> str:
        """A message of free text, and the start of the next."""
        header = f"{self._marker(syntax.channel)} {_literal(channel)}"
        body = f"{self._marker(syntax.message)} {self._text_through(syntax.end)}"
        return f'{header} {body} {self._marker(syntax.start)} "assistant"'

    def _header(self, syntax: ChannelCall, channel: str, recipient: str = "") -> str:
        kind = f'(" "? {self._marker(syntax.constrain)} / ?json/ | " json")?'
        name = f"{self._marker(syntax.channel)} {_literal(channel)}"
        return f"{name} {recipient} {kind} {self._marker(syntax.message)}"


def _is_plain_key(name: str) -> bool:
    return name.replace("-", "_").replace(".", "_").isidentifier()
