"""Conversations as clients send them, put into the form that a chat template takes."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Messages = Sequence[Mapping[str, Any]]

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # Templates read the first two.


@dataclass(frozen=True)
class Dialect:
    """What a template can render."""

    system: bool
    """A system message that comes first."""
    later_system: bool
    """A system message elsewhere, which stays in its place."""
    developer: bool
    """The role `developer`."""
    no_content: Mapping[str, str | None]
    """The `content` field, if any, of a message that only calls tools."""
    object_arguments: bool
    """A tool call's arguments as an object. Otherwise they are its JSON text."""


def checked(messages: object) -> Messages:
    if not isinstance(messages, list | tuple) or not all(
        isinstance(message, Mapping)
        and isinstance(message.get("role"), str)
        and (
            isinstance(message.get("content"), str | list | tuple)
            or (message.get("content") is None and message["role"] == "assistant")
        )
        for message in messages
    ):
        raise ValueError('a prompt is a string, or a list of {"role": str, "content": str}')
    return messages


def normalized(messages: object) -> list[dict[str, Any]]:
    """Copies without null fields, with content as one text and reasoning under both its names."""
    return [_normalized(message) for message in checked(messages)]


def translated(messages: Messages, dialect: Dialect) -> list[dict[str, Any]]:
    """Each message keeps its place, so a conversation that grows keeps its start.

    A system message that the template has no place for joins the user's or tool's message before
    it, or else the user's after it.
    """
    result: list[dict[str, Any]] = []
    stands_in = False  # The last message is a system message in a user's role.
    for message in (_translated(message, dialect) for message in normalized(messages)):
        role, previous = message["role"], result[-1]["role"] if result else None
        misplaced = role == "system" and not (dialect.later_system if result else dialect.system)
        if (misplaced and previous in ("system", "user", "tool")) or (stands_in and role == "user"):
            result[-1]["content"] += "\n\n" + message["content"]
            stands_in = stands_in and misplaced
        else:
            result.append(message | {"role": "user"} if misplaced else message)
            stands_in = misplaced
    return result


def _normalized(original: Mapping[str, Any]) -> dict[str, Any]:
    # Templates ask whether a message has a field, and clients fill the unused ones with null.
    message = {key: value for key, value in original.items() if value is not None}
    if not isinstance(message.get("content", ""), str):
        message["content"] = "\n".join(map(_text_of_part, message["content"]))
    if reasoning := next(filter(None, map(message.get, _REASONING_FIELDS)), None):
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    return message


def _translated(message: dict[str, Any], dialect: Dialect) -> dict[str, Any]:
    if message["role"] == "developer" and not dialect.developer:
        message["role"] = "system"
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise ValueError("a message's tool_calls must be a list")
        message["tool_calls"] = [_call(call, dialect) for call in calls]
    if "content" not in message:
        message |= dialect.no_content if calls else {"content": ""}
    return message


def _text_of_part(part: object) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if isinstance(part, Mapping) and kind == "text" and isinstance(text := part.get("text"), str):
        return text
    raise ValueError(f"a message has a part of type {kind!r}, and only text parts are implemented")


def _call(call: object, dialect: Dialect) -> dict[str, Any]:
    if not isinstance(call, Mapping) or not isinstance(call.get("function", call), Mapping):
        raise ValueError("a tool call and its function must be objects")
    if "function" in call:
        return {**call, "function": _call(call["function"], dialect)}
    arguments = call.get("arguments") or {}
    if not dialect.object_arguments:
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
    elif isinstance(arguments, str):
        arguments = _arguments_object(arguments)
    return {**call, "arguments": arguments}


def _arguments_object(text: str) -> dict[str, Any]:
    """A call may have been cut or malformed, and the conversation must go on."""
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text), dict | None):
            return value or {}
    return {"arguments": text}
