"""Fits a conversation's earlier calls and reasoning to what a family's template takes."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from qmill._chat.formats import ChannelCall, Format
from qmill._chat.writer import ID_LENGTH
from qmill._text.messages import Messages, normalized

_Message = dict[str, Any]


def fitted(conversation: object, form: Format) -> Messages:
    messages = normalized(conversation)
    names: dict[str, object] = {}
    for message in messages:
        for call in _calls(message):
            match call:
                case {"id": str(call_id), "function": {"name": name}}:
                    names[call_id] = name
        match message:
            case {"role": "tool", "tool_call_id": str(call_id)} if call_id in names:
                message.setdefault("name", names[call_id])
        if isinstance(form.call, ChannelCall):
            _move_to_analysis(message)
        if form.calls_as_content:
            _move_to_content(message)
        if form.short_ids:
            _shorten_ids(message)
    return list(_one_call_a_turn(messages)) if form.one_call_a_turn else messages


def _calls(message: _Message) -> list[Mapping[str, Any]]:
    """The list is empty if they are malformed, which the tokenizer then reports."""
    match message.get("tool_calls"):
        case [*calls] if all(isinstance(call, Mapping) for call in calls):
            return calls
    return []


def _move_to_analysis(message: _Message) -> None:
    """Harmony's template has one place, `thinking`, for all that came before a call."""
    reasoning, content = message.get("reasoning_content"), message.get("content")
    if reasoning and isinstance(reasoning, str) and _calls(message):
        preamble = f"\n\n{content}" if content else ""
        message |= {"thinking": reasoning + preamble, "content": ""}


def _move_to_content(message: _Message) -> None:
    calls = []
    for call in _calls(message):
        match call.get("function", call):
            case {"name": name} as function:
                arguments = function.get("arguments") or {}
                if not isinstance(arguments, str):
                    arguments = json.dumps(arguments, ensure_ascii=False)
                calls.append(f'{{"name": "{name}", "arguments": {arguments}}}')
    if calls:
        message["content"] = f"{message.get('content', '')}[{', '.join(calls)}]"


def _shorten_ids(message: _Message) -> None:
    def short(call_id: object) -> str:
        text = ascii(call_id).strip("'")
        is_short = len(text) == ID_LENGTH and text.isalnum()
        return text if is_short else hashlib.sha256(text.encode()).hexdigest()[:ID_LENGTH]

    if calls := _calls(message):
        message["tool_calls"] = [{**call, "id": short(call.get("id"))} for call in calls]
    if message["role"] == "tool":
        message["tool_call_id"] = short(message.get("tool_call_id"))


def _one_call_a_turn(messages: list[_Message]) -> Iterator[_Message]:
    """Makes each of a message's calls a message of its own, followed by its result."""
    place = 0
    while place < len(messages):
        message = messages[place]
        place += 1
        calls = _calls(message)
        if len(calls) < 2:
            yield message
            continue
        results = []
        while place < len(messages) and messages[place]["role"] == "tool":
            results.append(messages[place])
            place += 1
        order = {repr(call.get("id")): index for index, call in enumerate(calls)}
        results.sort(key=lambda result: order.get(repr(result.get("tool_call_id")), len(calls)))
        for index, call in enumerate(calls):
            turn = {"role": "assistant", "content": ""} if index else message
            yield turn | {"tool_calls": [call]}
            yield from results[index : index + 1]
        yield from results[len(calls) :]
