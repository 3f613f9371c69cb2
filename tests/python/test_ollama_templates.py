"""The chat templates that qmill supplies for Ollama's files, which hold none."""

import json
import re

import pytest

from qmill._chat import Chat, Query
from qmill._chat.tools import Tool
from qmill._text import load_tokenizer
from support.vocabularies import BYTES, CONTROL, NORMAL, save_gguf_vocabulary

HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"]
MISTRAL = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"]
MINISTRAL = [*MISTRAL, "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"]
GEMMA4 = ["<bos>", "<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|tool_call>", '<|"|>']
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where."},
        "unit": {"type": "string", "enum": ["C", "F"], "default": "C"},
        "days": {"type": "array", "items": {"type": "integer"}},
    },
    "required": ["city"],
}
WEATHER = Tool("weather", "Gives it.", PARAMETERS)
CALL = {"id": "a", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Rain?"}]
CALLED = [
    *QUESTION,
    {"role": "assistant", "reasoning_content": "Look.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": "Wet"},
]
ANSWER = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Snow?"}]


def prompter(folder, architecture, markers, **keys):
    types = dict.fromkeys(markers, CONTROL) | dict.fromkeys([*BYTES, "ab"], NORMAL)
    keys |= {"model": "gpt2", "merges": ["a b"], "add_padding_token": False}
    tokenizer = load_tokenizer(save_gguf_vocabulary(folder / "m.gguf", types, architecture, **keys))
    chat = Chat(tokenizer, len(types), tokenizer.stop_ids)
    return lambda *query, **fields: tokenizer.decode(chat.encode(Query(*query, **fields)), True)


def test_gpt_oss_speaks_harmony(tmp_path):
    prompt = prompter(tmp_path, "gptoss", HARMONY, pre="gpt-4o")
    text = prompt(CALLED, tools=[WEATHER], template_args={"reasoning_effort": "low"})
    system, developer, *turns = text.removeprefix("<|start|>").split("<|start|>")
    assert re.fullmatch(r"(?s)system.*Reasoning: low\n\n# Valid.*'functions'\.<\|end\|>", system)
    assert developer == (
        "developer<|message|># Instructions\n\nBe brief.\n\n# Tools\n\n## functions\n\n"
        "namespace functions {\n\n// Gives it.\ntype weather = (_: {\n// Where.\ncity: string,\n"
        'unit?: "C" | "F", // default: C,\ndays?: number[],\n}) => any;\n\n'
        "} // namespace functions<|end|>"
    )
    assert turns == [
        "user<|message|>Rain?<|end|>",
        "assistant<|channel|>analysis<|message|>Look.<|end|>",
        "assistant to=functions.weather<|channel|>commentary json<|message|>"
        '{"city": "Oslo"}<|call|>',
        'functions.weather to=assistant<|channel|>commentary<|message|>"Wet"<|end|>',
        "assistant",
    ]
    later = prompt(CALLED + ANSWER, tools=[WEATHER])
    assert "Look." not in later
    assert "<|start|>assistant<|channel|>final<|message|>Yes.<|end|><|start|>user" in later


def test_gemma4_calls_tools_within_its_turn(tmp_path):
    prompt = prompter(tmp_path, "gemma4", GEMMA4, pre="gpt-2", bos_token_id=0)
    called = prompt(CALLED, tools=[WEATHER], template_args={"enable_thinking": True})
    assert called.replace('<|"|>', "'") == (
        "<bos><|turn>system\n<|think|>\nBe brief."
        "<|tool>declaration:weather{description:'Gives it.',"
        "parameters:{properties:{city:{description:'Where.',type:'STRING'},"
        "days:{items:{type:'INTEGER'},type:'ARRAY'},unit:{enum:['C','F'],type:'STRING'}},"
        "required:['city'],type:'OBJECT'}}<tool|><turn|>\n<|turn>user\nRain?<turn|>\n"
        "<|turn>model\n<|channel>thought\nLook.\n<channel|>"
        "<|tool_call>call:weather{city:'Oslo'}<tool_call|>"
        "<|tool_response>response:weather{value:'Wet'}<tool_response|>"
    )
    later = prompt(CALLED + ANSWER, tools=[WEATHER])
    assert "Look." not in later
    assert later.endswith(
        "<tool_response|>Yes.<turn|>\n<|turn>user\nSnow?<turn|>\n"
        "<|turn>model\n<|channel>thought\n<channel|>"
    )


def test_ministral_3_calls_tools(tmp_path):
    prompt = prompter(tmp_path, "mistral3", MINISTRAL, bos_token_id=1, eos_token_id=2)
    assert prompt(CALLED + ANSWER, tools=[WEATHER]) == (
        "<s>[SYSTEM_PROMPT]Be brief.[/SYSTEM_PROMPT]"
        f"[AVAILABLE_TOOLS]{json.dumps([WEATHER.to_dict()])}[/AVAILABLE_TOOLS][INST]Rain?[/INST]"
        '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}</s>[TOOL_RESULTS]Wet[/TOOL_RESULTS]'
        "Yes.</s>[INST]Snow?[/INST]"
    )


def test_mistral_small_takes_turns_and_refuses_tools(tmp_path):
    prompt = prompter(tmp_path, "mistral3", MISTRAL, bos_token_id=1, eos_token_id=2)
    assert prompt(QUESTION + ANSWER) == (
        "<s>[SYSTEM_PROMPT]Be brief.[/SYSTEM_PROMPT][INST]Rain?[/INST]Yes.</s>[INST]Snow?[/INST]"
    )
    with pytest.raises(ValueError, match="no format of tool calls"):
        prompt(QUESTION, tools=[WEATHER])
