"""From a conversation to a request for the engine, and from its tokens to a reply."""

from qmill._chat.chat import Chat
from qmill._chat.events import Arguments, CallStart, Content, Event, Reasoning, ToolCall
from qmill._chat.masks import BusyError
from qmill._chat.query import Query, ToolChoice
from qmill._chat.reply import FinishReason, Reply
from qmill._chat.tools import Tool

__all__ = [
    "Arguments",
    "BusyError",
    "CallStart",
    "Chat",
    "Content",
    "Event",
    "FinishReason",
    "Query",
    "Reasoning",
    "Reply",
    "Tool",
    "ToolCall",
    "ToolChoice",
]
