"""What the fields of each API become on their way to the template and the engine."""

import json

import anthropic
import gguf
import openai
import pytest

from qmill._engine import Sampling
from qmill._server.defaults import default_sampling
from support.chats import FAMILIES, Scripted
from support.servers import HI, scripted_server

HERMES = FAMILIES["hermes"]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Tells it.", "parameters": CITY}
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
BODIES = {
    CHAT: {"messages": HI},
    TEXT: {"prompt": "Hi"},
    RESPONSES: {"input": "Hi"},
    MESSAGES: {"messages": HI},
}


def post(server, path, **fields):
    return server.fetch(path, BODIES[path] | fields)


def chat_round_trip(server):
    request = {"model": "any", "tools": [{"type": "function", "function": WEATHER}]}
    messages = [
        {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
        *HI,
    ]
    create = server.openai().chat.completions.create
    message = create(messages=messages, **request).choices[0].message
    id = message.tool_calls[0].id
    create(
        messages=[*messages, message, {"role": "tool", "tool_call_id": id, "content": "Rain"}],
        **request,
    )
    return id


def responses_round_trip(server):
    request = {"model": "any", "tools": [{"type": "function", **WEATHER}]}
    create = server.openai().responses.create
    output = create(input=HI, instructions="Be brief.", **request).output
    id = output[-1].call_id
    result = {"type": "function_call_output", "call_id": id, "output": "Rain"}
    create(input=[*HI, *output, result], instructions="Be brief.", **request)
    return id


def messages_round_trip(server):
    tools = [{"name": "weather", "description": "Tells it.", "input_schema": CITY}]
    request = {"model": "any", "tools": tools, "system": "Be brief.", "max_tokens": 999}
    request["thinking"] = {"type": "enabled", "budget_tokens": 1024}
    create = server.anthropic().messages.create
    content = create(messages=HI, **request).content
    id = content[-1].id
    result = {
        "type": "tool_result",
        "tool_use_id": id,
        "content": [{"type": "text", "text": "Rain"}],
    }
    turns = [*HI, {"role": "assistant", "content": content}, {"role": "user", "content": [result]}]
    counted = server.anthropic().messages.count_tokens(
        messages=turns, **{name: request[name] for name in request.keys() - {"max_tokens"}}
    )
    assert counted.input_tokens == create(messages=turns, **request).usage.input_tokens
    return id


@pytest.mark.parametrize("trip", [chat_round_trip, responses_round_trip, messages_round_trip])
def test_an_answer_and_a_tools_result_return_to_the_template(server, trip):
    server.engine.say(HERMES.write("Hm.", "", [("weather", {"city": "Köln"})]))
    id = trip(server)
    assert server.engine.tools == [WEATHER]
    system, user, assistant, result = server.engine.messages
    assert [system, user] == [{"role": "system", "content": "Be brief."}, *HI]
    assert (assistant["content"], assistant["reasoning_content"]) == ("", "Hm.")
    function = {"name": "weather", "arguments": {"city": "Köln"}}
    assert assistant["tool_calls"] == [{"id": id, "type": "function", "function": function}]
    assert (result["role"], result["tool_call_id"], result["content"]) == ("tool", id, "Rain")


def test_claude_codes_billing_line_leaves_the_prompt_as_it_is(server):
    cached = {"type": "text", "text": "You code.", "cache_control": {"type": "ephemeral"}}
    line = "x-anthropic-billing-header: cc_version=2; cch={};"
    systems = [[{"type": "text", "text": line.format(1)}, cached], f"{line.format(2)}\nYou code."]
    for system in systems:
        server.anthropic().beta.messages.create(
            model="any",
            max_tokens=2000,
            system=system,
            messages=HI,
            metadata={"user_id": "a"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        )
        assert server.engine.messages == [{"role": "system", "content": "You code."}, *HI]


@pytest.mark.parametrize("stream", [False, True])
def test_custom_tools_and_namespaces_pass_as_functions(server, stream, caplog):
    patch = '*** Begin Patch\n+"x"\n'
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch"'}
    tools = [
        {"type": "custom", "name": "apply_patch", "format": grammar},
        {
            "type": "namespace",
            "name": "sky",
            "description": "",
            "tools": [{"type": "function", **WEATHER}],
        },
        {"type": "web_search" if stream else "web_search_preview"},
    ]
    calls = [("apply_patch", {"input": patch}), ("sky__weather", {"city": "Ulm"})]
    server.engine.say(HERMES.write(calls=calls))
    create = server.openai().responses.create
    result = create(model="any", input="Hi", tools=tools, stream=stream)
    custom, function = (list(result)[-1].response if stream else result).output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "apply_patch", patch)
    assert (function.namespace, function.name) == ("sky", "weather")
    assert [tool["name"] for tool in server.engine.tools] == ["apply_patch", "sky__weather"]
    assert "left out the hosted tool web_search" in caplog.text

    create(model="any", input=[*HI, custom, function], tools=tools)
    given = [call["function"] for call in server.engine.messages[1]["tool_calls"]]
    assert [(call["name"], call["arguments"]) for call in given] == calls


@pytest.mark.parametrize("path", BODIES)
def test_sampling_fields_reach_the_engine(server, path):
    fields = {"temperature": 0.3, "top_k": 7, "top_p": 0.5, "min_p": 0.2, "seed": 9}
    fields |= {"presence_penalty": 0.1, "frequency_penalty": -0.2, "repetition_penalty": 1.1}
    fields |= {"penalty_window": 32}
    assert post(server, path, **fields, logit_bias={"5": -100}, ignore_eos=True).status == 200
    assert server.engine.requests[-1].sampling == Sampling(**fields, logit_bias={5: -100})
    assert server.engine.requests[-1].ignore_eos

    post(server, path, top_k=-1, seed=-1, temperature=None, repeat_penalty=1.2, repeat_last_n=64)
    expected = Sampling(top_k=0, repetition_penalty=1.2, penalty_window=64)
    assert server.engine.requests[-1].sampling == expected
    post(server, path, top_p=0)
    assert server.engine.requests[-1].sampling == Sampling(top_p=1, top_k=1)


def test_the_servers_settings_fill_in_what_a_request_leaves_out():
    model = Scripted("{{ enable_thinking }} {{ reasoning_effort }} {{ mood }}")
    settings = {"sampling": Sampling(top_k=3), "template_args": {"mood": "calm"}, "max_tokens": 50}
    with scripted_server(model, **settings) as server:
        for path, fields, prompt, limit in [
            (CHAT, {}, "  calm", 50),
            (CHAT, {"reasoning_effort": "high", "max_tokens": 10**30}, "True high calm", 50),
            (CHAT, {"reasoning_effort": "none", "max_tokens": 9}, "False low calm", 9),
            (CHAT, {"chat_template_kwargs": {"mood": "sad"}, "max_tokens": -1}, "  sad", 50),
            (RESPONSES, {"reasoning": {"effort": "medium"}}, "True medium calm", 50),
            (MESSAGES, {}, "False low calm", 50),
            (MESSAGES, {"thinking": {"type": "adaptive"}}, "True  calm", 50),
            (TEXT, {}, "Hi", 16),
        ]:
            assert post(server, path, temperature=0, **fields).status == 200
            request = server.engine.requests[-1]
            assert (server.engine.prompt, request.max_tokens) == (prompt, limit)
            assert request.sampling == Sampling(temperature=0, top_k=3)


def test_with_thinking_off_a_mention_of_the_tag_is_content():
    model = Scripted("{# <think> #}{% if enable_thinking is false %}<think></think>{% endif %}")
    with scripted_server(model) as server:
        server.engine.say("<think> opens it, and </think> ends it.")
        answer = post(server, CHAT, chat_template_kwargs={"enable_thinking": False}).json
    message = answer["choices"][0]["message"]
    assert message["content"] == "<think> opens it, and </think> ends it."
    assert "reasoning_content" not in message


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"tool_choice": "required"}),
        (CHAT, {"tool_choice": {"type": "function", "function": {"name": "weather"}}}),
        (RESPONSES, {"tool_choice": "required"}),
        (RESPONSES, {"tool_choice": {"type": "function", "name": "weather"}}),
        (MESSAGES, {"tool_choice": {"type": "any"}}),
        (MESSAGES, {"tool_choice": {"type": "tool", "name": "weather"}}),
    ],
)
def test_a_forced_call_gets_a_grammar(server, path, fields):
    tool = {
        CHAT: {"type": "function", "function": WEATHER},
        RESPONSES: {"type": "function", **WEATHER},
        MESSAGES: {"name": "weather", "input_schema": CITY},
    }[path]
    post(server, path, tools=[tool])
    assert server.engine.requests[-1].mask is None
    assert post(server, path, tools=[tool], **fields).status == 200
    assert server.engine.requests[-1].mask is not None


def test_allowed_tools_leaves_out_the_others(server):
    tools = [{"type": "function", "function": {"name": name}} for name in ("a", "b")]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools[1:]}}
    post(server, CHAT, tools=tools, tool_choice=choice)
    assert [tool["name"] for tool in server.engine.tools] == ["b"]
    tools = [{"type": "function", "name": name} for name in ("a", "b")]
    choice = {"type": "allowed_tools", "mode": "auto", "tools": tools[:1]}
    post(server, RESPONSES, tools=tools, tool_choice=choice)
    assert [tool["name"] for tool in server.engine.tools] == ["a"]


def user_parts(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (CHAT, {"messages": user_parts({"type": "image_url", "image_url": {}})}, "image_url"),
        (RESPONSES, {"input": user_parts({"type": "input_image"})}, "input_image"),
        (MESSAGES, {"messages": user_parts({"type": "image", "source": {}})}, "image"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "s"}]}, "web_search"),
        (MESSAGES, {"messages": [*HI, {"role": "assistant", "content": "{"}]}, "prefill"),
        (MESSAGES, {"messages": user_parts({"type": "thinking", "thinking": ""})}, "thinking"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
        (CHAT, {"mirostat": 2}, "mirostat"),
        (CHAT, {"guided_regex": "a+"}, "guided_regex"),
        (CHAT, {"top_logprobs": 2}, "logprobs"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "narrator"}]}, "messages.0.role"),
        (CHAT, {"tool_choice": {"type": "function", "function": {"name": "gone"}}}, "gone"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "schema"),
        (CHAT, {"json_schema": {"type": "string", "pattern": "("}}, "schema"),
        (RESPONSES, {"stop": ["."]}, "stop"),
        (MESSAGES, {"n": 2}, "n is not"),
        (TEXT, {"suffix": "}"}, "suffix"),
        (TEXT, {"best_of": 2}, "best_of"),
        (TEXT, {"prompt": [1, "2"]}, "prompt"),
        (TEXT, {"prompt": [10**30]}, "prompt"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(server, path, fields, named):
    submitted = len(server.engine.requests)
    response = post(server, path, stream=True, **fields)
    assert response.status == 400
    assert named in response.json["error"]["message"]
    assert len(server.engine.requests) == submitted


@pytest.mark.parametrize("path", BODIES)
def test_fields_that_change_nothing_are_ignored(server, path, caplog):
    fields = {"user": "a", "metadata": {"a": "b"}, "store": True, "mirostat": 0, "typical_p": 1.0}
    assert post(server, path, **fields, grammar=None).status == 200
    assert "left out" not in caplog.text
    assert post(server, path, **{f"new\x1b{path}": 1}).status == 200
    assert f"left out the unknown field new\\x1b{path}" in caplog.text


def test_a_prompt_past_the_context_gives_both_numbers_in_each_apis_words(server):
    with pytest.raises(openai.BadRequestError, match=r"5000 .*4096") as refused:
        server.openai().completions.create(model="any", prompt=[1] * 5000, stream=True)
    assert refused.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as refused:
        server.anthropic().messages.create(
            model="any", max_tokens=1, messages=[{"role": "user", "content": "a" * 5000}]
        )
    assert anthropic.types.ErrorResponse.model_validate(refused.value.body).type == "error"


def test_a_huge_prompt_is_refused_without_counting_it_all(server):
    text = "a b " * 2_000_000
    for path, fields in [(TEXT, {"prompt": text}), (RESPONSES, {"input": text})]:
        assert "over 65536 tokens > 4096" in post(server, path, **fields).json["error"]["message"]


def test_tokenize_takes_the_fields_of_both_peers(server):
    text = "é<|im_end|>"
    ids = server.fetch("/tokenize", {"content": text}).json["tokens"]
    assert ids == server.engine.model.tokenizer.backend.encode(text).ids
    assert server.fetch("/detokenize", {"tokens": ids}).json == {"content": text, "prompt": text}
    assert server.fetch("/tokenize", {"prompt": text, "parse_special": False}).json["count"] == 12
    pieces = server.fetch("/tokenize", {"content": text, "with_pieces": True}).json["tokens"]
    assert [piece["piece"] for piece in pieces] == [[0xC3], [0xA9], "<|im_end|>"]
    post(server, CHAT)
    ids = server.fetch("/tokenize", {"messages": HI}).json["tokens"]
    assert ids == list(server.engine.requests[-1].prompt)
    assert server.fetch("/detokenize", {"tokens": [10**6]}).status == 400


def test_flags_override_the_recommended_sampling_and_the_log_says_which(tmp_path):
    config = tmp_path / "generation_config.json"
    config.write_text(json.dumps({"temperature": 0.6, "top_k": 20, "top_p": None}))
    assert default_sampling(tmp_path, {"top_k": 5}) == (
        Sampling(temperature=0.6, top_k=5),
        "top_k 5 from flags; temperature 0.6 from the checkpoint;"
        " top_p 0.95, min_p 0.05 by default",
    )
    config.write_text(json.dumps({"temperature": 0.6, "do_sample": False}))
    assert default_sampling(tmp_path, {})[0] == Sampling(temperature=0)
    config.write_text(json.dumps({"temperature": "warm"}))
    with pytest.raises(OSError, match="recommends impossible sampling"):
        default_sampling(tmp_path, {})


def test_a_gguf_file_recommends_sampling(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_sampling_temp(0.5)
    writer.add_sampling_top_k(20)
    writer.add_sampling_penalty_repeat(1.25)
    writer.add_sampling_penalty_last_n(-1)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    expected = Sampling(temperature=0.5, top_k=20, repetition_penalty=1.25)
    assert default_sampling(tmp_path / "model.gguf", {})[0] == expected


def test_a_model_without_a_format_for_calls_refuses_tools():
    with scripted_server(Scripted("{{ messages }}")) as server:
        response = post(server, CHAT, tools=[{"type": "function", "function": WEATHER}])
    assert response.status == 400
    assert "tool" in response.json["error"]["message"]
