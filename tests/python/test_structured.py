"""Schemas and tools from end to end: through the engine, `qmill.Model` and the command."""

import json
import subprocess
import sys

import jsonschema
import pytest

import qmill
from support.checkpoints import edit_json

SCHEMA = {
    "type": "object",
    "properties": {"size": {"enum": ["S", "XL"]}, "note": {"type": "string", "maxLength": 5}},
    "required": ["size", "note"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "order", "parameters": SCHEMA}},
    {"name": "cancel"},
]
TEMPLATE = """{# <tool_call> #}{{ tools | tojson if tools }}{% for m in messages %}{{ m | tojson }}
{% endfor %}{{ '<think>' if thinking }}"""


@pytest.fixture
def caller(folder):
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    edit_json(folder / "config.json", max_position_embeddings=2048)
    with qmill.Model(folder, "cpu") as model:
        yield model


def run(*args, python=()):
    command = [sys.executable, *python, "-m", "qmill", "run", *map(str, args)]
    return subprocess.run(command, input="", capture_output=True, text=True, check=False)


def test_a_random_model_answers_in_the_schema(tiny, device):
    with qmill.Model(tiny, device) as model:
        for result in model.complete(list("abcdefgh"), 400, 1.0, seed=1, json_schema=SCHEMA):
            assert result.finish_reason == "stop"
            jsonschema.validate(json.loads(result.text), SCHEMA)
        for raw in (False, True):
            text = "".join(model.generate("Hi", seed=2, raw=raw, json_schema=SCHEMA))
            jsonschema.validate(json.loads(text), SCHEMA)


def test_a_schema_leaves_the_other_requests_of_a_step_alone(tiny):
    with qmill.Model(tiny, "cpu") as model:
        alone = "".join(model.generate("Hi", 30, 0))
        constrained = model.generate("Ho", json_schema=SCHEMA, seed=0)
        assert "".join(model.generate("Hi", 30, 0)) == alone
        jsonschema.validate(json.loads("".join(constrained)), SCHEMA)


def test_a_forced_call_and_its_result_make_a_conversation(caller):
    messages = [{"role": "user", "content": "One, please."}]
    [result] = caller.complete([messages], 900, tools=TOOLS, tool_choice="order")
    [call] = result.tool_calls
    assert (result.finish_reason, result.text, call.name) == ("tool_calls", "", "order")
    jsonschema.validate(json.loads(call.arguments), SCHEMA)

    messages += [result.message, {"role": "tool", "tool_call_id": call.id, "content": "Done."}]
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    [following] = caller.complete([messages], 900, **options)
    assert (following.finish_reason, len(following.tool_calls)) == ("tool_calls", 1)
    assert following.cached_tokens > 0


def test_complete_gives_the_reasoning_apart_and_generate_in_place(caller):
    options = {"chat_template_kwargs": {"thinking": True}, "ignore_eos": True}
    [result] = caller.complete(["Hi"], 12, **options)
    assert (result.text, result.finish_reason) == ("", "length")
    assert result.reasoning == "".join(caller.generate("Hi", 12, 0, **options)).strip(" \t\r\n")
    assert result.message["reasoning_content"] == result.reasoning


def test_a_bad_schema_is_refused_at_the_call(caller):
    with pytest.raises(ValueError, match="unclosed group"):
        caller.generate("Hi", json_schema={"type": "string", "pattern": "("})


def test_the_command_answers_in_the_schema_without_torch(tiny, tmp_path):
    path = tmp_path / "schema.json"
    path.write_text(json.dumps(SCHEMA), encoding="utf-8-sig")
    for flags in (["--json-schema", json.dumps(SCHEMA)], ["-jf", path]):
        result = run(tiny, "Hi", "-s", 1, *flags, python=["-X", "importtime"])
        jsonschema.validate(json.loads(result.stdout), SCHEMA)
        assert " llguidance\n" in result.stderr
        assert " torch." not in result.stderr


@pytest.mark.parametrize(
    ("schema", "message"),
    [("{", "not JSON"), ("[]", "a JSON object"), ('{"not": {"type": "null"}}', "be enforced")],
)
def test_the_command_names_what_is_wrong_with_a_schema(tiny, schema, message):
    result = run(tiny, "Hi", "-j", schema)
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)
    assert message in result.stderr


def test_the_llguidance_that_vllm_pins_is_named_as_the_cause(tiny, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda package: "1.7.6")
    with qmill.Model(tiny, "cpu") as model:
        assert model.complete(["Hi"], max_tokens=1)[0].token_ids
        with pytest.raises(ValueError, match=r"needs llguidance 1\.9, and this is 1\.7\.6"):
            model.generate("Hi", json_schema=SCHEMA)
