"""How each family of models writes its reasoning and its tool calls.

The parser and the grammars both follow these descriptions.
"""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class ReasoningTags:
    opener: str
    closer: str
    label: str = ""
    """A word after the opener that is no part of the reasoning."""
    anywhere: bool = False
    """Reasoning may follow text. Otherwise an opener within the answer is only a mention."""


@dataclass(frozen=True)
class JsonCall:
    """`{"name": "f", "arguments": {...}}`"""

    arguments_key: str = "arguments"
    listed: bool = False
    """All calls stand in one JSON array, after one opener."""
    bare: bool = False
    """A call at the start of the answer needs no opener."""


@dataclass(frozen=True)
class NamedCall:
    """The name, between `before` and `after`, and then the arguments."""

    notation: Literal["json", "xml", "gemma"]
    before: str = ""
    after: str = ""
    id_marker: str = ""
    """After the name, the model may write this and an id of its own, which is dropped."""
    bare: bool = False
    """The model sometimes leaves out the opener, or the end of its reasoning, before a call."""


@dataclass(frozen=True)
class ChannelCall:
    """Harmony: a turn is a series of messages, and a call is one with a recipient in its header."""

    start: str = "<|start|>"
    channel: str = "<|channel|>"
    constrain: str = "<|constrain|>"
    message: str = "<|message|>"
    end: str = "<|end|>"


@dataclass(frozen=True)
class Format:
    name: str
    signs: tuple[str, ...]
    """A chat template that holds all of these has this format."""
    call: JsonCall | NamedCall | ChannelCall | None = None
    opener: str = ""
    closer: str = ""
    stops: tuple[str, ...] = ()
    """Tokens that end a turn of calls, which not every checkpoint lists among its stop tokens."""
    one_call_a_turn: bool = False
    """The template has room for only one call in a message."""
    calls_as_content: bool = False
    """The template has no place for earlier calls but the message's content."""
    short_ids: bool = False
    """The template takes only call ids of nine letters and digits."""


XML_PARAMETER = "<parameter="
XML_PARAMETER_END = "</parameter>"
XML_FUNCTION_END = "</function>"
GEMMA_QUOTE = '<|"|>'
JSON_CALL_KEYS = ("name", "arguments", "parameters", "type", "id")

PLAIN = Format("plain", ())
FORMATS = (
    Format(
        "harmony",
        ("<|channel|>", "<|message|>"),
        ChannelCall(),
        stops=("<|call|>", "<|return|>"),
        one_call_a_turn=True,
    ),
    Format(
        "gemma",
        ("<|tool_call>", GEMMA_QUOTE),
        NamedCall("gemma", before="call:"),
        opener="<|tool_call>",
        closer="<tool_call|>",
        stops=("<|tool_response>",),
    ),
    Format(
        "qwen-xml",
        ("<tool_call>", "<function=", XML_PARAMETER),
        NamedCall("xml", before="<function=", after=">", bare=True),
        opener="<tool_call>",
        closer="</tool_call>",
    ),
    # These have the tags of Hermes around notations of their own.
    Format("plain", ("<tool_call>", "<arg_key>")),
    Format("plain", ("<tool_call>", "<invoke")),
    Format("plain", ("<tool_calls>",)),
    Format("hermes", ("<tool_call>",), JsonCall(), opener="<tool_call>", closer="</tool_call>"),
    Format(
        "granite-3",
        ("<|tool_call|>", "JSON list"),
        JsonCall(listed=True),
        opener="<|tool_call|>",
        calls_as_content=True,
    ),
    Format(
        "mistral",
        ("[TOOL_CALLS]", "[ARGS]"),
        NamedCall("json", after="[ARGS]", id_marker="[CALL_ID]"),
        opener="[TOOL_CALLS]",
        short_ids=True,
    ),
    Format(
        "mistral-list",
        ("[TOOL_CALLS]",),
        JsonCall(listed=True),
        opener="[TOOL_CALLS]",
        short_ids=True,
    ),
    Format(
        "llama-3",
        ("<|start_header_id|>", '"parameters"'),
        JsonCall("parameters", bare=True),
        opener="<|python_tag|>",
        stops=("<|eom_id|>",),
        one_call_a_turn=True,
    ),
    PLAIN,
)

THINK = ReasoningTags("<think>", "</think>")
REASONING_TAGS = (
    ReasoningTags("<|channel>", "<channel|>", label="thought", anywhere=True),
    ReasoningTags("[THINK]", "[/THINK]"),
    THINK,
)


def format_of(template: str) -> Format:
    return next(form for form in FORMATS if all(sign in template for sign in form.signs))


def reasoning_tags_of(template: str) -> ReasoningTags | None:
    named = (tags for tags in REASONING_TAGS if tags.opener in template or tags.closer in template)
    return next(named, None)
