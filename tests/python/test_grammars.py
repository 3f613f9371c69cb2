"""Schemas, forced tools and strict tools. jsonschema judges what the masks let through."""

import dataclasses
import itertools
import json
import time

import jsonschema
import pytest

from qmill._chat import Query, Tool, masks
from support.chats import (
    FAMILIES,
    USER,
    ForbiddenError,
    Scripted,
    calls_of,
    dumps,
    each_family,
    each_vocabulary,
    scripted,
    seeded,
    template_of,
)


def record(required=None, defs=None, **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties) if required is None else required,
        "additionalProperties": False,
    } | ({"$defs": defs} if defs else {})


STRING = {"type": "string"}
SMALL = {"type": "integer", "minimum": 0, "maximum": 99}
NODE = record(["value"], value=SMALL, next={"$ref": "#/$defs/node"})
SCHEMAS = {
    "text": record(text=STRING),
    "optional": record(["m"], z=STRING, m={"type": "boolean"}, a={"type": ["string", "null"]}),
    "enum": record(defs={"unit": {"enum": ["c", "7", "null"]}}, unit={"$ref": "#/$defs/unit"}),
    "recursive": record(defs={"node": NODE}, head={"$ref": "#/$defs/node"}),
    "pattern": record(code={"type": "string", "pattern": "^[0-9]{3}$"}),
    "union": record(size={"anyOf": [{"type": "string", "maxLength": 2}, SMALL]}),
    "nested": record(rows={"type": "array", "items": record(**{"odd: key>": SMALL}, s=STRING)}),
    "odd_key": record(**{"a>b": STRING}),
    "either": {"type": "object", "anyOf": [record(a=SMALL), record(b=STRING)]},
    "self": record([], child={"$ref": "#"}),
    "empty": record(),
}
TOOLS = [Tool(name, parameters=schema, strict=True) for name, schema in SCHEMAS.items()]
CALLS = [
    ("text", {"text": 'a <b>\n"é"'}),
    ("optional", {"z": "7", "m": True, "a": None}),
    ("nested", {"rows": []}),
    ("recursive", {"head": {"value": 1, "next": {"value": 2}}}),
    ("empty", {}),
]


def assert_calls_fit(reply):
    for name, arguments in calls_of(reply):
        jsonschema.Draft202012Validator(SCHEMAS[name]).validate(arguments)


def finished(model, rng, count, **fields):
    replies = [model.babble(rng, **fields) for _ in range(count)]
    replies = [reply for reply in replies if reply.finish_reason != "length"]
    assert len(replies) > count // 3
    return replies


@pytest.mark.parametrize("name", SCHEMAS)
def test_an_answer_fits_its_schema(name):
    for family in ("hermes", "harmony"):
        for reply in finished(scripted(family), seeded(name), 6, json_schema=SCHEMAS[name]):
            jsonschema.Draft202012Validator(SCHEMAS[name]).validate(json.loads(reply.text))


@each_family
@pytest.mark.parametrize("markers", ["special", "added"])
def test_a_required_call_fits_its_tool(family, markers):
    model, rng = scripted(family, markers), seeded(family, markers)
    for tool in TOOLS:
        reply = model.babble(rng, tools=TOOLS, tool_name=tool.name)
        if reply.finish_reason != "length":
            assert ([call.name for call in reply.tool_calls], reply.text) == ([tool.name], "")
            assert_calls_fit(reply)
    for reply in finished(model, rng, 6, tools=TOOLS, tool_choice="required"):
        assert (reply.finish_reason, reply.text) == ("tool_calls", "")
        assert_calls_fit(reply)


@each_family
@pytest.mark.parametrize("markers", ["special", "added"])
def test_a_call_that_the_model_chooses_fits_a_strict_tool(family, markers):
    for reply in finished(scripted(family, markers), seeded(family, markers), 12, tools=TOOLS):
        assert_calls_fit(reply)


@each_family
@each_vocabulary
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_grammar_allows_what_the_family_writes(family, markers, choice):
    model, rng = scripted(family, markers), seeded(family, markers)
    one_only = family in ("harmony", "llama-3")
    for calls in [[call] for call in CALLS] + ([] if one_only else [CALLS]):
        reasoning = rng.choice(["", "Why {not} <tool_call>?" if markers != "special" else "Why?"])
        content = rng.choice(["", "So."]) if choice == "auto" else ""
        text = FAMILIES[family].write(reasoning, content, calls)
        reply = model.say(text, rng, tools=TOOLS, tool_choice=choice)
        assert (reply.reasoning, reply.text, calls_of(reply)) == (reasoning, content, calls)


@each_family
@each_vocabulary
def test_a_strict_tool_leaves_an_answer_free_but_not_a_call(family, markers):
    model, write = scripted(family, markers), FAMILIES[family].write
    for answer in ("Plain <words>.", '{"a": 1}'):
        assert model.say(write("Why.", answer), tools=TOOLS).text == answer
    for reasoning in ("", "Why."):
        for call in [("enum", {"unit": "f"}), ("text", {}), ("other", {})]:
            with pytest.raises(ForbiddenError):
                model.say(write(reasoning, calls=[call]), tools=TOOLS)


@each_family
def test_a_forced_call_cannot_be_avoided_or_repeated(family):
    model, write = scripted(family), FAMILIES[family].write
    for text, fields in [
        (write(content="No."), {"tool_choice": "required"}),
        (write(calls=CALLS[:1]), {"tool_name": "empty"}),
        (write(calls=CALLS[:2]), {"tool_choice": "required", "parallel_calls": False}),
    ]:
        with pytest.raises(ForbiddenError):
            model.say(text, tools=TOOLS, **fields)


@each_family
@each_vocabulary
def test_with_tools_and_a_schema_the_reply_is_a_call_or_json(family, markers):
    model, write = scripted(family, markers), FAMILIES[family].write
    fields = {"tools": TOOLS, "json_schema": record(name=STRING)}
    answer = dumps({"name": "text" if markers == "special" else write(calls=CALLS[-1:])})
    assert model.say(write("Why.", answer), **fields).text == answer
    assert calls_of(model.say(write("Why.", calls=CALLS[:1]), **fields)) == CALLS[:1]
    with pytest.raises(ForbiddenError):
        model.say(write(content="No."), **fields)


@each_vocabulary
def test_a_schema_applies_after_the_reasoning(markers):
    model = scripted("qwen-xml", markers, ending="<think>\n")
    answer = '{\n  "text": "a"\n}'
    reply = model.say(f"Free {{ text.\n</think>\n\n{answer}", json_schema=SCHEMAS["text"])
    assert (reply.reasoning, reply.text) == ("Free { text.", answer)
    for text in ("Why.", f"Why.{answer}", "Why.</think>Yes"):
        with pytest.raises(ForbiddenError):
            model.say(text, json_schema=SCHEMAS["text"])


def test_a_model_that_does_not_reason_cannot_start_to_under_a_schema():
    closed = scripted("hermes", ending="<think></think>")
    for model in (closed, Scripted(template_of("hermes").replace("think", "x"))):
        with pytest.raises(ForbiddenError):
            model.say('<think>Why.</think>{"text": ""}', json_schema=SCHEMAS["text"])


@pytest.mark.parametrize("inside", [b"\t", b"\n", b"\xc3", b"\xa9", b"\\x", b"\\ud800", b"<think>"])
def test_a_string_holds_nothing_that_strict_json_forbids(inside):
    model = scripted("hermes")
    middle = [model.ids[inside]] if inside in model.ids else model.tokens(inside.decode())
    ids = [*model.tokens('{"text": "a'), *middle, *model.tokens('"}')]
    with pytest.raises(ForbiddenError):
        model.say(ids, json_schema=SCHEMAS["text"])


def test_a_string_may_escape_any_character():
    answer = json.dumps({"text": "é🌸"})
    assert scripted("hermes").say(answer, json_schema=SCHEMAS["text"]).text == answer


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen-xml", "<tool_call>\n<function=empty>\n</function>\n</tool_call>\n"),
        ("mistral-list", '[TOOL_CALLS][{"name": "empty", "arguments": {}, "id": "a1b2c3d4e"}]'),
        ("harmony", " to=functions.empty<|channel|>commentary json<|message|>{}"),
    ],
)
def test_the_grammar_allows_the_variants_that_templates_write(family, text):
    assert calls_of(scripted(family).say(text, tools=TOOLS)) == [("empty", {})]


@pytest.mark.parametrize("text", ["{" + " " * 65, "\n" * 65, '{"text": ""}' + " " * 65])
def test_white_space_cannot_go_on_for_ever(text):
    with pytest.raises(ForbiddenError):
        scripted("hermes").say(text, finish="length", json_schema=SCHEMAS["text"])


def test_json_that_a_stop_string_cuts_says_so():
    reply = scripted("hermes").say('{"text": "a.b"}', json_schema=SCHEMAS["text"], stop=["."])
    assert (reply.text, reply.finish_reason) == ('{"text": "a', "length")


def test_with_ignore_eos_only_stop_tokens_follow_the_answer():
    model = scripted("hermes")
    ids = [*model.tokens("{}"), *[model.eos] * 3]
    for fields in ({}, {"tools": TOOLS}):
        assert model.say(ids, json_schema=record(), ignore_eos=True, **fields).text == "{}"


def test_each_choice_follows_the_grammar_by_itself():
    model = scripted("hermes")
    first, second = model.chat.prepare(Query(USER, json_schema=record(), n=2))
    start = model.allowed(first, None)
    assert model.allowed(first, model.ids[b"{"]) != start
    assert model.allowed(second, None) == start


def nested(depth):
    schema = STRING
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


def chain(length):
    links = {f"d{n}": {"items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(length)}
    return record(defs=links | {f"d{length}": STRING}, a={"$ref": "#/$defs/d0"})


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (record(a={"type": "string", "pattern": "(a"}), "unclosed group"),
        (record(a={"type": "array", "uniqueItems": True}), "uniqueItems"),
        ({**record(a={"not": STRING}), "x-guidance": {"lenient": True}}, "not"),
        (record(a={"$ref": "#/$defs/missing"}), "missing"),
        (record(a={"enum": []}), "Unsatisfiable"),
        (record(a={"const": float("nan")}), "not JSON"),
        (record(a={"const": "x " * (1 << 19)}), "the limit is 1048576"),
        (record(a=nested(200)), "recursion limit"),
        (chain(5000), "too deep or too large"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_before_it_runs(schema, message):
    with pytest.raises(ValueError, match=message):
        scripted("hermes").prepare(json_schema=schema)
    for family in ("hermes", "qwen-xml", "gemma"):
        with pytest.raises(ValueError, match=message):
            scripted(family).prepare(tools=[Tool("f", parameters=schema, strict=True)])


def test_a_schema_that_takes_too_long_to_compile_is_refused(monkeypatch):
    monkeypatch.setattr(masks, "_trials", dataclasses.replace(masks._trials, max_seconds=0.1))
    with pytest.raises(ValueError, match=r"ran for over 0\.1 seconds"):
        scripted("hermes").prepare(json_schema={"type": "integer", "multipleOf": 999_983})


def test_a_grammar_that_is_slow_at_each_token_fails_its_request(monkeypatch):
    clock = itertools.count(step=0.1)
    monkeypatch.setattr(time, "thread_time", lambda: next(clock))
    model = scripted("hermes")
    assert model.say("{}", json_schema=record()).text == "{}"
    with pytest.raises(ValueError, match="over 5 ms for each token"):
        model.say(dumps({"text": "x" * 20}), json_schema=SCHEMAS["text"])


@each_family
def test_a_tool_that_is_not_strict_keeps_its_types_where_its_schema_is_too_hard(family):
    schema = record(code={"type": "string", "pattern": "(?=a)"}, count=SMALL)
    fields = {"tools": [Tool("f", parameters=schema)], "tool_choice": "required"}
    call = ("f", {"code": "7", "count": 7})
    assert calls_of(scripted(family).say(FAMILIES[family].write(calls=[call]), **fields)) == [call]
    with pytest.raises(ForbiddenError):
        scripted(family).say(FAMILIES[family].write(calls=[("f", {"code": "7"})]), **fields)
