"""`qmill serve` as a process, on real models."""

import json
import os
import shutil
import signal
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import torch

from qmill._cli import main
from qmill._hub import locate
from qmill._text import load_tokenizer
from support.checkpoints import TEMPLATE, edit_json, load_reference, reference_logits
from support.servers import HI, serve_command, wait_until

KEY = "s3cret"
PROMPT = "The mill stood where the river bends, and the wheel was turning."
TREE = {
    "$defs": {
        "kind": {"enum": ["oak", "elm"]},
        "tree": {
            "type": "object",
            "properties": {
                "kind": {"$ref": "#/$defs/kind"},
                "note": {"type": "string", "minLength": 2, "maxLength": 4},
                "graft": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1},
            },
            "required": ["kind", "note", "graft"],
            "additionalProperties": False,
        },
    },
    "type": "object",
    "properties": {"tree": {"$ref": "#/$defs/tree"}},
    "required": ["tree"],
    "additionalProperties": False,
}
SMALL = {
    "type": "object",
    "properties": {"sacks": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["sacks"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def mill(tiny, tmp_path_factory):
    home = tmp_path_factory.mktemp("serve")
    folder = shutil.copytree(tiny, home / "mill")
    template = "{# <tool_call> #}{% if tools %}{{ tools[0].function.name }}{% endif %}" + TEMPLATE
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    edit_json(folder / "config.json", max_position_embeddings=2048)
    edit_json(folder / "generation_config.json", do_sample=True, temperature=0.5)
    flags = ["--device", "cpu", "-np", "2", "--top-k", "0", "-fa", "on", "--jinja", "--metrics"]
    with serve_command(home, folder, *flags) as server:
        yield server


def test_the_log_gives_the_address_the_memory_and_the_sampling(mill):
    log = mill.log.read_text()
    assert f"serving mill at {mill.url}\n" in log
    assert "context 2048" in log
    assert "2 requests at once share" in log
    assert "top_k 0 from flags; temperature 0.5 from the checkpoint" in log
    assert mill.fetch("/health").json == {"status": "ok"}
    assert "torch" not in Path(f"/proc/{mill.process.pid}/maps").read_text()


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt_as_transformers_does(mill, tiny, max_tokens):
    ids = mill.fetch("/tokenize", {"prompt": PROMPT}).json["tokens"]
    assert ids[1:] == mill.fetch("/tokenize", {"content": PROMPT}).json["tokens"]
    model = load_reference(tiny)
    for _ in range(max_tokens):
        ids.append(int(reference_logits(model, ids)[-1].argmax()))
    expected = torch.tensor(reference_logits(model, ids)).double().log_softmax(1).numpy()[:-1]

    request = {"prompt": PROMPT, "echo": True, "logprobs": 1, "temperature": 0, "ignore_eos": True}
    for _ in range(2):  # The second time, the prompt is in the cache.
        (choice,) = mill.fetch("/v1/completions", request | {"max_tokens": max_tokens}).json[
            "choices"
        ]
        scores = choice["logprobs"]
        assert (scores["token_logprobs"][0], scores["top_logprobs"][0]) == (None, None)
        # The cache holds 16-bit floats.
        own = expected[np.arange(len(expected)), ids[1:]]
        np.testing.assert_allclose(scores["token_logprobs"][1:], own, atol=0.01)
        best = [max(top.values()) for top in scores["top_logprobs"][1:]]
        np.testing.assert_allclose(best, expected.max(axis=1), atol=0.01)
    assert choice["text"].startswith(PROMPT)
    places = list(zip(scores["tokens"], scores["text_offset"], strict=True))
    assert all(PROMPT.startswith(token, at) for token, at in places[1 : len(ids) - max_tokens])


def test_every_api_gives_the_same_seeded_text_and_reuses_the_cache(mill):
    messages = [{"role": "user", "content": PROMPT * 6}]
    request = {"model": "any", "extra_body": {"seed": 3, "ignore_eos": True}}
    chat = mill.openai().chat.completions.create
    chat(messages=messages, max_tokens=1, **request)
    whole = chat(messages=messages, max_tokens=40, **request)
    text = whole.choices[0].message.content
    assert whole.usage.prompt_tokens_details.cached_tokens > whole.usage.prompt_tokens / 2

    chunks = chat(messages=messages, max_tokens=40, stream=True, **request)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    response = mill.openai().responses.create(input=messages, max_output_tokens=40, **request)
    assert response.output_text == text
    message = mill.anthropic().messages.create(messages=messages, max_tokens=40, **request)
    assert (message.content[0].text, message.stop_reason) == (text, "max_tokens")
    assert mill.metric("qmill_cached_tokens_total") >= 4 * message.usage.cache_read_input_tokens
    assert mill.metric("qmill_time_to_first_token_seconds_count") >= 5


def test_an_answer_ends_with_the_context(mill):
    message = mill.anthropic().messages.create(
        model="any", messages=HI, max_tokens=4000, extra_body={"ignore_eos": True}
    )
    assert message.stop_reason == "model_context_window_exceeded"


@pytest.mark.parametrize("liked", [b"\t", b"\n", b"\xe4"])
def test_an_answer_fits_its_schema_whatever_the_model_prefers(mill, tiny, liked):
    spelling = load_tokenizer(tiny).spelling
    ids = {spelling.of(token): token for token in range(300)}
    extra = {"seed": 1, "logit_bias": {ids[liked]: 20, ids[b"]"]: 3}}
    request = {"model": "any", "extra_body": extra}
    named = {"name": "tree", "schema": TREE, "strict": True}
    chat = mill.openai().chat.completions.create(
        messages=HI, response_format={"type": "json_schema", "json_schema": named}, **request
    )
    response = mill.openai().responses.create(
        input=HI, text={"format": {"type": "json_schema", **named}}, **request
    )
    output = {"format": {"type": "json_schema", "schema": TREE}}
    message = mill.anthropic().messages.create(
        messages=HI, max_tokens=2000, output_config=output, **request
    )
    assert chat.choices[0].finish_reason == "stop"
    for text in (chat.choices[0].message.content, response.output_text, message.content[0].text):
        jsonschema.validate(json.loads(text), TREE)


def test_random_weights_make_the_call_that_they_are_forced_to(mill):
    tool = {"type": "function", "function": {"name": "count", "parameters": SMALL}}
    completion = mill.openai().chat.completions.create(
        model="any", messages=HI, tools=[tool], tool_choice=tool, n=2, seed=0
    )
    for choice in completion.choices:
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "count")
        jsonschema.validate(json.loads(call.function.arguments), SMALL)


def test_clients_that_leave_free_the_engine(mill):
    before = mill.metric("qmill_generated_tokens_total")
    body = {"prompt": PROMPT, "max_tokens": 400, "n": 64, "ignore_eos": True}
    connections = [mill.send("/v1/completions", body | {"stream": i % 2 == 0}) for i in range(10)]
    wait_until(lambda: mill.metric("qmill_requests_waiting") > 9 * 64)
    for connection in connections:
        connection.close()
    gauges = ("qmill_requests_running", "qmill_requests_waiting", "qmill_cache_usage_ratio")
    wait_until(lambda: not any(map(mill.metric, gauges)))
    assert mill.metric("qmill_generated_tokens_total") - before < 64 * 400


def test_sigterm_lets_a_stream_finish(tiny_gguf, tmp_path, device):
    flags = ["--device", device, "-a", "flour"]
    with serve_command(tmp_path, tiny_gguf, *flags, env={"QMILL_API_KEY": KEY}) as server:
        assert server.fetch("/v1/models").status == 401
        chunks = server.openai(KEY).chat.completions.create(
            model="any", messages=HI, n=8, stream=True, extra_body={"ignore_eos": True}
        )
        assert next(chunks).model == "flour"
        server.process.send_signal(signal.SIGTERM)
        assert [c.choices[0].finish_reason for c in chunks].count("length") == 8
        assert server.process.wait(60) == 0
    assert KEY not in server.log.read_text()


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        (["--host", "0.0.0.0"], {}, "set a key"),
        (["--host", "::"], {}, "set a key"),
        (["--api-key", ""], {}, "--api-key holds no key"),
        (["--api-key-file", os.devnull], {}, "holds no key"),
        ([], {"LLAMA_API_KEY": " "}, "LLAMA_API_KEY holds no key"),
    ],
)
def test_it_does_not_start_unguarded(flags, variables, message, monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr("qmill._cli.serve.bind", lambda *_: pytest.fail("it took an address"))
    assert main(["serve", "model.gguf", *flags]) == 2
    assert message in capsys.readouterr().err


def test_a_trained_model_calls_a_tool_and_reads_its_result(tmp_path):
    try:
        folder = locate("ibm-granite/granite-4.0-350m")
    except FileNotFoundError as error:
        pytest.skip(f"needs the hub: {error}")
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": "The weather in a city.", "parameters": city}
    request = {"model": "any", "tools": [{"type": "function", "function": function}]}
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    with serve_command(tmp_path, folder, "-c", "1024", "--temp", "0", "-n", "60") as server:
        chat = server.openai().chat.completions
        with chat.stream(messages=messages, **request) as stream:
            message = stream.get_final_completion().choices[0].message
        (call,) = message.tool_calls
        assert call.function.name == "get_weather"
        assert json.loads(call.function.arguments) == {"city": "Oslo"}
        result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}
        answer = chat.create(messages=[*messages, message, result], **request)
    assert "17" in answer.choices[0].message.content
    assert answer.usage.prompt_tokens_details.cached_tokens > 100
