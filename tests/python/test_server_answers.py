"""What the official clients make of an answer, which must not depend on the API or on streaming."""

import json
from dataclasses import dataclass, field

import anthropic
import openai
import pytest

from support.chats import FAMILIES, scripted, seeded
from support.servers import FAULT, HI, scripted_server

HERMES = FAMILIES["hermes"]
SCHEMAS = {
    "weather": {"type": "object", "properties": {"city": {"type": "string"}}},
    "time": {"type": "object", "properties": {}},
}
CALLS = [("weather", {"city": "Köln"}), ("weather", {"city": 'a "b"\n'}), ("time", {})]


@dataclass
class Answer:
    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)
    cut: bool = False
    ids: list = field(default_factory=list, compare=False)
    usage: tuple = field(default=(), compare=False)
    """Tokens in the prompt, those of them that were cached, and tokens in the answer."""


def by_chat(server, stream, limit):
    tools = [
        {"type": "function", "function": {"name": name, "parameters": schema}}
        for name, schema in SCHEMAS.items()
    ]
    result = server.openai().chat.completions.create(
        model="any",
        messages=HI,
        tools=tools,
        max_completion_tokens=limit,
        stream=stream,
        stream_options={"include_usage": True},
    )
    if stream:
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in result:
            state.handle_chunk(chunk)
        result = state.current_completion_snapshot
    (choice,), usage = result.choices, result.usage
    calls = choice.message.tool_calls or []
    assert choice.finish_reason in {"length", "tool_calls" if calls else "stop"}
    return Answer(
        choice.message.content or "",
        getattr(choice.message, "reasoning_content", ""),
        [(call.function.name, json.loads(call.function.arguments)) for call in calls],
        choice.finish_reason == "length",
        [call.id for call in calls],
        (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens),
    )


def by_responses(server, stream, limit):
    tools = [{"type": "function", "name": n, "parameters": s} for n, s in SCHEMAS.items()]
    request = {"model": "any", "input": "Hi", "tools": tools, "max_output_tokens": limit}
    if stream:
        with server.openai().responses.stream(**request) as source:
            events = list(source)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        result = events[-1].response
        for index, item in enumerate(result.output):
            deltas = [e for e in events if e.type.endswith(".delta") and e.output_index == index]
            whole = item.arguments if item.type == "function_call" else item.content[0].text
            assert "".join(event.delta for event in deltas) == whole
            assert {event.item_id for event in deltas} == {item.id}
    else:
        result = server.openai().responses.create(**request)
    calls = [item for item in result.output if item.type == "function_call"]
    usage = result.usage
    return Answer(
        result.output_text,
        "".join(item.content[0].text for item in result.output if item.type == "reasoning"),
        [(call.name, json.loads(call.arguments)) for call in calls],
        {"completed": False, "incomplete": True}[result.status],
        [call.call_id for call in calls],
        (usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens),
    )


def by_messages(server, stream, limit):
    tools = [{"name": name, "input_schema": schema} for name, schema in SCHEMAS.items()]
    request = {"model": "any", "messages": HI, "tools": tools, "max_tokens": limit}
    request["thinking"] = {"type": "adaptive"}
    if stream:
        with server.anthropic().messages.stream(**request) as source:
            result = source.get_final_message()
    else:
        result = server.anthropic().messages.create(**request)
    calls = [block for block in result.content if block.type == "tool_use"]
    assert result.stop_reason in {"max_tokens", "tool_use" if calls else "end_turn"}
    cached = result.usage.cache_read_input_tokens
    return Answer(
        "".join(block.text for block in result.content if block.type == "text"),
        "".join(block.thinking for block in result.content if block.type == "thinking"),
        [(call.name, call.input) for call in calls],
        result.stop_reason == "max_tokens",
        [call.id for call in calls],
        (result.usage.input_tokens + cached, cached, result.usage.output_tokens),
    )


@pytest.fixture(params=[by_chat, by_responses, by_messages])
def api(request):
    return request.param


@pytest.fixture(params=["whole", "streamed"])
def ask(request, api):
    return lambda server, limit=2000: api(server, request.param == "streamed", limit)


def test_text_and_usage(server, ask):
    text = "Grüße, 世界\u2028\x85\r\n\ndata: [DONE]"
    server.engine.say(text, cached=7)
    answer = ask(server)
    assert answer == Answer(text)
    prompt = server.engine.requests[-1].prompt
    assert answer.usage == (len(prompt), 7, len(server.engine.model.tokens(text)) + 1)


def test_an_empty_answer(server, ask):
    server.engine.say("")
    assert ask(server) == Answer()


@pytest.mark.parametrize("step", [1, 3, 1000])
def test_calls_are_rebuilt_however_the_tokens_fall(server, ask, step):
    server.engine.say(HERMES.write("Hm.", "Looking.", CALLS), step=step)
    answer = ask(server)
    assert answer == Answer("Looking.", "Hm.", CALLS)
    assert len(set(answer.ids)) == 3


def test_random_answers_come_back_as_they_were_written(server, ask):
    rng = seeded("answers")
    for _ in range(5):
        words = ["".join(rng.choices('ab é世"\\\n<{', k=6)).strip() + "." for _ in range(3)]
        calls = rng.choices([("weather", {"city": words[2]}), ("time", {})], k=rng.randrange(3))
        reasoning, text = rng.choice(["", words[0]]), rng.choice(["", words[1]])
        server.engine.say(HERMES.write(reasoning, text, calls), step=rng.randrange(1, 9))
        assert ask(server) == Answer(text, reasoning, calls)


@pytest.fixture(scope="module")
def thinker():
    with scripted_server(scripted("hermes", "absent", ending="<think>")) as server:
        yield server


def test_reasoning_that_the_prompt_opened(thinker, ask):
    thinker.engine.say("hm</think>Yes")
    assert ask(thinker) == Answer("Yes", "hm")
    thinker.engine.say("h", "m</think>Yes")
    assert ask(thinker, limit=1) == Answer(reasoning="h", cut=True)


@pytest.mark.parametrize("family", ["qwen-xml", "harmony"])
def test_other_formats_give_the_same_answer(family, api):
    with scripted_server(scripted(family)) as server:
        server.engine.say(FAMILIES[family].write("Hm.", "", CALLS[:1]))
        assert api(server, True, 2000) == Answer("", "Hm.", CALLS[:1])


def test_a_failure_is_never_taken_for_an_answer(server, api):
    server.engine.say("So far", FAULT)
    with pytest.raises((openai.InternalServerError, anthropic.InternalServerError), match="logits"):
        api(server, False, 100)
    if api is by_responses:
        *_, last = server.openai().responses.create(model="any", input="Hi", stream=True)
        assert (last.type, last.response.error.code) == ("response.failed", "server_error")
    else:
        with pytest.raises((openai.APIError, anthropic.APIStatusError), match="logits"):
            api(server, True, 100)


@pytest.mark.parametrize("stream", [False, True])
def test_no_part_of_a_stop_string_is_sent(server, stream):
    server.engine.say("the mi", "ll tu", "rns on", ends=False)
    options = {"model": "any", "max_tokens": 99, "stream": stream}
    client, stop = server.openai(), ["ill turn"]

    def listed(result):
        return list(result) if stream else [result]

    # The client's type for a chunk of a completion wrongly requires a finish reason.
    parts = listed(
        server.openai(strict=False).completions.create(prompt="Hi", stop="ill turn", **options)
    )
    assert "".join(part.choices[0].text for part in parts) == "the m"
    assert parts[-1].choices[0].finish_reason == "stop"

    parts = listed(client.chat.completions.create(messages=HI, stop=stop, **options))
    texts = [(p.choices[0].delta if stream else p.choices[0].message).content for p in parts]
    assert "".join(filter(None, texts)) == "the m"

    with server.anthropic().messages.stream(
        model="any", messages=HI, max_tokens=99, stop_sequences=stop
    ) as source:
        message = source.get_final_message()
    assert message.content[0].text == "the m"
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "ill turn")
    assert not server.engine.running


def test_log_probabilities_spell_each_token(server):
    server.engine.say("ö!", step=2)
    request = {"model": "any", "messages": HI, "logprobs": True, "top_logprobs": 2}
    create = server.openai().chat.completions.create
    whole = create(**request).choices[0].logprobs.content
    assert [entry.token for entry in whole[:3]] == ["bytes:\\xc3", "bytes:\\xb6", "!"]
    assert bytes(byte for entry in whole[:3] for byte in entry.bytes).decode() == "ö!"
    assert [other.logprob for other in whole[0].top_logprobs] == [-0.5, -9999]

    scores = [chunk.choices[0].logprobs for chunk in create(**request, stream=True)]
    assert [entry for score in scores if score for entry in score.content] == whole

    response = server.openai().responses.create(model="any", input="Hi", top_logprobs=2)
    given = response.output[0].content[0].logprobs
    assert [entry.to_dict() for entry in given] == [entry.to_dict() for entry in whole]


def test_each_prompt_gets_n_choices(server):
    request = {"model": "any", "prompt": ["ab", "cde"], "n": 2, "seed": 5, "echo": True}
    result = server.openai().completions.create(**request)
    expected = dict(enumerate(["abYes", "abYes", "cdeYes", "cdeYes"]))
    assert {choice.index: choice.text for choice in result.choices} == expected
    assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (5, 16)
    assert [r.sampling.seed for r in server.engine.requests[-4:]] == [5, 6, 5, 6]
    assert len(server.fetch("/v1/completions", request | {"seed": 2**63 - 1}).json["choices"]) == 4


def test_both_clients_list_the_model(server):
    assert [model.id for model in server.openai().models.list()] == ["mill"]
    assert server.openai().models.retrieve("org/name").max_model_len == 4096
    assert [model.max_input_tokens for model in server.anthropic().models.list()] == [4096]
