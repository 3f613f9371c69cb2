"""Reasoning, content, tool calls and stop strings, from models that no grammar constrains."""

import json

import pytest

from qmill._chat import Arguments, Content, Query, Tool
from qmill._engine import Logprobs, Sampling
from support.chats import (
    FAMILIES,
    MARKERS,
    USER,
    Scripted,
    calls_of,
    deliver,
    each_family,
    each_vocabulary,
    scripted,
    seeded,
    update,
)


def tool(name, **types):
    properties = {k: {"type": t} if isinstance(t, str) else t for k, t in types.items()}
    return Tool(name, parameters={"type": "object", "properties": properties})


TOOLS = [
    tool("weather", city="string", days="integer"),
    tool("time"),
    tool("store", text="string", data="object", items="array", flag="boolean", size="number"),
]
FRAGMENTS = [*'a é🌸\n\t"\\{}[]<>,:/7', "true", "</", "</parameter> ", "\\n", '"name"', "\ufffd"]


def random_text(rng):
    return "".join(rng.choices(FRAGMENTS, k=rng.randrange(8)))


def random_value(rng, depth=0):
    kind = rng.randrange(4 if depth < 3 else 2)
    if kind < 2:
        return random_text(rng) if kind else rng.choice([None, True, False, 0, -12, 2.5, 1e-7])
    values = [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    return values if kind == 2 else {f"key {index}": v for index, v in enumerate(values)}


def random_call(rng):
    arguments = {
        "text": random_text(rng),
        "data": {"inner": random_value(rng)},
        "items": [random_value(rng)],
        "flag": rng.random() < 0.5,
        "size": rng.choice([3, -0.25]),
    }
    return "store", dict(rng.sample(sorted(arguments.items()), rng.randrange(6)))


def parts(reply):
    calls = [(call.name, call.arguments) for call in reply.tool_calls]
    return reply.reasoning, reply.text, calls, reply.finish_reason


@each_family
def test_the_template_chooses_the_format(family):
    assert scripted(family).chat.format_name == family


@each_family
@each_vocabulary
def test_a_turn_comes_apart_however_its_tokens_fall(family, markers):
    rng = seeded(family, markers)
    for _ in range(25):
        reasoning, content = (rng.choice(["", f"A{random_text(rng)}."]) for _ in range(2))
        calls = [random_call(rng) for _ in range(rng.randrange(4))]
        text = FAMILIES[family].write(reasoning, content, calls)
        reply = scripted(family, markers).say(text, rng, rng.choice([1, 3, 999]), tools=TOOLS)
        assert (reply.reasoning, reply.text) == (reasoning, content), text
        assert json.dumps(calls_of(reply), sort_keys=True) == json.dumps(calls, sort_keys=True)
        assert reply.finish_reason == ("tool_calls" if calls else "stop")


@each_family
@each_vocabulary
def test_a_damaged_turn_gives_one_result_however_its_tokens_fall(family, markers):
    rng, model = seeded(family, markers), scripted(family, markers)
    for _ in range(25):
        text = FAMILIES[family].write("Why.", "So.", [random_call(rng), random_call(rng)])
        for _ in range(rng.randrange(1, 5)):
            place = rng.randrange(len(text) + 1)
            insert = rng.choice([*MARKERS, *FRAGMENTS, ""])
            text = text[:place] + insert + text[place + rng.choice([0, 1, 9, 999]) :]
        fields = {"tools": TOOLS, "finish": rng.choice(["stop", "length"]), "stop": ["o.", "7é"]}
        assert parts(model.say(text, rng, **fields)) == parts(model.say(text, step=7, **fields))


@each_family
@pytest.mark.parametrize("step", [1, 3, 999])
def test_three_calls_have_their_own_ids(family, step):
    calls = [("weather", {"city": "Oslo"}), ("time", {}), ("weather", {"city": "Lima", "days": 2})]
    reply = scripted(family).say(FAMILIES[family].write(calls=calls), step=step, tools=TOOLS)
    assert calls_of(reply) == calls
    assert reply.tool_calls[1].arguments == "{}"
    assert len({call.id for call in reply.tool_calls}) == 3
    assert (reply.text, reply.finish_reason) == ("", "tool_calls")


@each_family
def test_a_long_argument_is_sent_while_it_is_written(family):
    model = scripted(family)
    text = FAMILIES[family].write(calls=[("store", {"text": "x" * 100})])
    reply = model.prepare(tools=TOOLS)
    events = reply.add(update(model.tokens(text[: text.index("x" * 100) + 50])))
    assert events[-1] == Arguments(0, '{"text": "' + "x" * 50)


@each_family
def test_a_cut_call_is_never_valid_json_with_less_in_it(family):
    call = ("weather", {"city": "Oslo", "days": 12})
    model = scripted(family)
    ids = model.tokens(FAMILIES[family].write(calls=[call]))
    for length in range(len(ids)):
        reply = model.say(ids[:length], finish="length", tools=TOOLS)
        assert reply.finish_reason == "length"
        assert family == "llama-3" or not reply.text
        if reply.tool_calls and reply.tool_calls[0].arguments.endswith("}"):
            assert calls_of(reply) == [call]


@each_family
def test_without_parallel_calls_the_reply_ends_with_the_first(family):
    model = scripted(family)
    text = FAMILIES[family].write(calls=[("time", {}), ("weather", {"city": "Oslo"})])
    reply = model.prepare(tools=TOOLS, parallel_calls=False)
    reply.add(update(model.tokens(text)))
    assert (calls_of(reply), reply.finish_reason) == ([("time", {})], "tool_calls")


def test_no_part_of_a_stop_string_is_sent():
    model = scripted("hermes")
    reply = model.prepare(stop=["ill turn"])
    steps = [reply.add(update([model.ids[word]])) for word in (b"the mi", b"ll tu", b"rns on")]
    assert steps == [[Content("the m")], [], []]
    assert (reply.finish_reason, reply.stop_string) == ("stop", "ill turn")
    assert reply.add(update([model.ids[b"a"]])) == []


def test_the_text_ends_before_the_first_stop_string_to_be_complete():
    rng, model = seeded("stops"), scripted("hermes")
    for _ in range(300):
        text, *stops = (
            "".join(rng.choices(["a", "é", "\n", "\n\n", "true"], k=rng.randint(1, most)))
            for most in (12, 4, 4, 4)
        )
        ends = (text[:n] for n in range(len(text) + 1) if text[:n].endswith(tuple(stops)))
        expected = next(ends, text)
        expected = min((expected.removesuffix(stop) for stop in stops), key=len)
        reply = model.say(text, rng, rng.choice([1, 99]), prompt="Go", stop=stops)
        assert reply.text == expected, (text, stops)


def test_a_stop_string_ends_the_tokens_and_their_log_probabilities():
    model = scripted("hermes")
    reply, ids = model.prepare(prompt="Go", stop=["\n"]), model.tokens("\nab")
    reply.add(update(ids, logprobs=[Logprobs(-n, []) for n in (1.0, 2.0, 3.0)]))
    assert (reply.token_ids, [entry.logprob for entry in reply.logprobs]) == (ids[:1], [-1.0])


def test_stop_strings_leave_reasoning_and_calls_alone():
    text = FAMILIES["hermes"].write("Oslo?", "In Os", [("weather", {"city": "Oslo"})])
    reply = scripted("hermes").say(text, tools=TOOLS, stop=["Oslo"])
    assert (reply.reasoning, reply.text) == ("Oslo?", "In Os")
    assert calls_of(reply) == [("weather", {"city": "Oslo"})]


def test_the_prompt_may_open_the_reasoning():
    model = scripted("qwen-xml", "added", ending="<think>\n")
    for ids in ([model.ids[b"hm</think>Yes"]], model.tokens("hm</think>Yes", seeded(1))):
        assert parts(model.say(ids)) == ("hm", "Yes", [], "stop")
    cut = model.say([model.ids[b"h"]], finish="length")
    assert parts(cut) == ("h", "", [], "length")
    assert cut.reasoning_tokens == 1


@each_vocabulary
@pytest.mark.parametrize("text", ["Use the <think> tag, and </think>.", "<think> is a tag."])
def test_with_thinking_off_a_tag_is_content(markers, text):
    switch = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
    reply = scripted("hermes", markers, switch).say(text, template_args={"enable_thinking": False})
    assert (reply.reasoning, reply.text) == ("", text)


@pytest.mark.parametrize("fields", [{}, {"tools": TOOLS}])
@pytest.mark.parametrize("text", ["  Use <think> or <tool_call> tags. \n", " \n", "<thin", ""])
def test_an_answer_without_reasoning_or_calls_is_kept_whole(text, fields):
    assert parts(scripted("hermes", "added").say(text, **fields)) == ("", text, [], "stop")


@pytest.mark.parametrize(
    "fields", [{"prompt": "Go"}, {"prompt": [1, 2]}, {"split_reasoning": False}]
)
def test_some_replies_are_not_taken_apart(fields):
    text = FAMILIES["hermes"].write("Why.", "So.", [("time", {})])
    assert parts(scripted("hermes", "added").say(text, **fields)) == ("", text, [], "stop")


@pytest.mark.parametrize("family", ["gemma", "harmony"])
def test_reasoning_between_special_tokens_is_always_taken_out(family):
    reply = scripted(family).say(FAMILIES[family].write("Why.", "So."), split_reasoning=False)
    assert parts(reply) == ("Why.", "So.", [], "stop")


def test_the_letters_of_a_special_token_are_not_that_token():
    model = scripted("mistral")
    text = "Write [TOOL_CALLS]time[ARGS]{}"
    reply = model.say([model.ids[bytes([byte])] for byte in text.encode()], tools=TOOLS)
    assert parts(reply) == ("", text, [], "stop")


@pytest.mark.parametrize(
    ("schema", "written", "expected"),
    [
        ("string", "00420", "00420"),
        ("string", "true", "true"),
        ("string", '"a"', '"a"'),
        ("string", "  indented\n", "  indented\n"),
        ("string", "a\n</parameter>\nb</parameter>", "a\n</parameter>\nb</parameter>"),
        ("integer", "7", 7),
        ("integer", "soon", "soon"),
        ("number", "NaN", "NaN"),
        ("boolean", "True", True),
        ("array", "[" * 5000, "[" * 5000),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"anyOf": [{"type": "string"}, {"type": "number"}]}, "7", 7),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": ["None", None]}, "None", "None"),
        ({"$ref": "#/properties/zip"}, "420", "420"),
        ({"$ref": "#/properties/value"}, "420", 420),
        ({}, '{"a": 1}', {"a": 1}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_xml_parameter_has_the_type_of_its_schema(schema, written, expected):
    text = FAMILIES["qwen-xml"].write(calls=[("f", {"value": written})])
    reply = scripted("qwen-xml").say(text, tools=[tool("f", value=schema, zip="string")])
    assert repr(calls_of(reply)) == repr([("f", {"value": expected})])


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("harmony", ' to=functions.weather<|channel|>commentary json<|message|>{"city": "A"}'),
        ("harmony", '<|channel|>commentary to=functions.weather<|message|>{"city": "A"}<|call|>'),
        ("hermes", '<tool_call>{"arguments": {"city": "A"}, "name": "weather"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "weather", "arguments": "{\\"city\\": \\"A\\"}"}'),
        ("hermes", '<tool_call>{"name": "weather", "arguments": {"city": "A"}}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "weather", "arguments": {"city": "A"}</tool_call>'),
        ("llama-3", '{"type": "function", "name": "weather", "parameters": {"city": "A"}}'),
        ("qwen-xml", "<function=weather><parameter=city>A</parameter></function></tool_call>"),
        ("qwen-xml", "<tool_call>\n<function=weather>\n<parameter=city>\nA\n</function>"),
        ("qwen-xml", "<think><tool_call>\n<function=weather>\n<parameter=city>\nA\n</function>"),
        ("gemma", '<|tool_call>call:weather{ "city": "A" }<tool_call|><|tool_response>'),
    ],
)
def test_the_other_ways_in_which_models_write_a_call(family, text):
    reply = scripted(family).say(text, tools=TOOLS)
    assert (reply.text, calls_of(reply)) == ("", [("weather", {"city": "A"})])


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("llama-3", '{"name": "Ada", "parameters": {}}'),
        ("llama-3", '{"name": "time", "zone": 1} and more'),
        ("hermes", "<tool_call>no JSON</tool_call>"),
        ("hermes", '<tool_call>{"name": "\\ud800", "arguments": {}}</tool_call>'),
        ("gemma", "<|tool_call>call:time now<tool_call|>"),
        ("harmony", " No header at all."),
    ],
)
def test_what_is_no_call_is_content(family, text):
    assert parts(scripted(family).say(text, tools=TOOLS)) == ("", text, [], "stop")


def test_a_raw_line_break_in_an_argument_is_escaped():
    text = '<tool_call>{"name": "store", "arguments": {"text": "a\n\tb"}}</tool_call>'
    assert calls_of(scripted("hermes").say(text, tools=TOOLS)) == [("store", {"text": "a\n\tb"})]


def test_harmony_goes_on_past_the_end_of_a_message():
    model = scripted("harmony")
    reply = model.say(FAMILIES["harmony"].write("Why.", "So."))
    assert parts(reply) == ("Why.", "So.", [], "stop")
    assert list(reply.request.stop_ids) == [model.ids[b"<|call|>"]]


def test_half_a_character_at_the_end_is_a_replacement_character():
    model = scripted("hermes")
    reply = deliver(model.prepare(), [model.ids[b"a"], model.ids[b"\xc3"]], 1, "length")
    assert reply.text == "a\ufffd"


def test_a_failed_request_raises():
    with pytest.raises(RuntimeError, match="NaN"):
        scripted("hermes").prepare().add(update([], "error", error="the logits are NaN"))


def test_each_choice_has_its_own_seed():
    replies = scripted("hermes").chat.prepare(Query(USER, n=3, sampling=Sampling(seed=5)))
    assert [reply.request.sampling.seed for reply in replies] == [5, 6, 7]


def messages_in_prompt(family, messages):
    model = scripted(family)
    text = model.tokenizer.decode(model.chat.encode(Query(messages)), special=True)
    return [json.loads(turn) for turn in text.split("<|im_end|>")[:-1]]


def call_entry(call_id, name):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": "{}"}}


HISTORY = [
    *USER,
    {
        "role": "assistant",
        "content": "Wait.",
        "reasoning_content": "Why.",
        "tool_calls": [call_entry("call_first_one", "time"), call_entry("call_2", "weather")],
    },
    {"role": "tool", "tool_call_id": "call_2", "content": "rain"},
    {"role": "tool", "tool_call_id": "call_first_one", "content": "noon"},
]


def test_mistral_gets_ids_of_nine_characters_that_still_match():
    _, turn, rain, noon = messages_in_prompt("mistral", HISTORY)
    ids = [call["id"] for call in turn["tool_calls"]]
    assert ids == [noon["tool_call_id"], rain["tool_call_id"]]
    assert [len(call_id) for call_id in set(ids) if call_id.isalnum()] == [9, 9]


@pytest.mark.parametrize("family", ["harmony", "llama-3"])
def test_a_template_with_room_for_one_call_gets_each_before_its_result(family):
    _, first, noon, second, rain = messages_in_prompt(family, HISTORY)
    names = [[call["function"]["name"] for call in turn["tool_calls"]] for turn in (first, second)]
    assert names == [["time"], ["weather"]]
    assert [(r["name"], r["content"]) for r in (noon, rain)] == [
        ("time", "noon"),
        ("weather", "rain"),
    ]
    assert family != "harmony" or (first["thinking"], first["content"]) == ("Why.\n\nWait.", "")


def test_a_template_without_a_place_for_calls_gets_them_as_content():
    content = messages_in_prompt("granite-3", HISTORY)[1]["content"]
    calls = [{"name": name, "arguments": {}} for name in ("time", "weather")]
    assert content == f"Wait.{json.dumps(calls)}"


def test_earlier_calls_are_fitted_alike_in_each_form_of_a_message():
    calls = [{"function": {"name": "weather", "arguments": {"city": "Köln"}}}]
    parts = [{"type": "text", "text": "Wait."}]
    history = [
        *USER,
        {"role": "assistant", "content": parts, "thinking": "Why.", "tool_calls": calls},
    ]
    assert messages_in_prompt("harmony", history)[1]["thinking"] == "Why.\n\nWait."
    content = messages_in_prompt("granite-3", history)[1]["content"]
    assert content == 'Wait.[{"name": "weather", "arguments": {"city": "Köln"}}]'


def test_with_the_choice_none_the_model_sees_no_tools():
    chat = scripted("hermes").chat
    assert chat.encode(Query(USER, tools=TOOLS, tool_choice="none")) == chat.encode(Query(USER))
    assert chat.encode(Query(USER, tools=TOOLS)) != chat.encode(Query(USER))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tools": TOOLS, "tool_name": "other"}, "'other', which is not among"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS * 2}, "same name"),
        ({"prompt": "Go", "tools": TOOLS}, "need a conversation"),
        ({"stop": [""]}, "stop string"),
        ({"json_schema": "{}"}, "must be an object"),
    ],
)
def test_a_query_that_makes_no_sense_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        scripted("hermes").prepare(**fields)


def test_tools_are_refused_where_their_calls_could_not_be_read():
    model = Scripted("{{ tools }}{{ messages }}<tool_call>f<arg_key>")
    with pytest.raises(ValueError, match="no format of tool calls"):
        model.prepare(tools=TOOLS)
