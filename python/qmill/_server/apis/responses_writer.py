"""The answers of OpenAI's responses API."""

import itertools
from collections.abc import Iterator, Sequence

from qmill._chat import CallStart, Event, Reasoning, Reply
from qmill._server.apis.base import Frame, new_id
from qmill._server.apis.blocks import Block, BlockWriter
from qmill._server.apis.logprobs import by_token
from qmill._server.apis.responses_tools import CUSTOM_PARAMETER, Offer, function_name
from qmill._server.errors import ApiError, Json
from qmill._server.served import Served

_STREAMS = {
    # An item's type: the prefix of its id, the name of its events, and their field for its text.
    "message": ("msg_", "output_text", "text"),
    "reasoning": ("rs_", "reasoning_text", "text"),
    "function_call": ("fc_", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc_", "custom_tool_call_input", "input"),
}


class ResponsesWriter(BlockWriter):
    """`settings` are those of the request that the answer repeats."""

    def __init__(
        self, served: Served, replies: Sequence[Reply], settings: Json, offers: Sequence[Offer]
    ) -> None:
        super().__init__(served, replies, "resp_")
        self._settings = settings
        self._offers = {function_name(o.namespace, o.declared.name): o for o in offers}
        self._numbers = itertools.count()
        self._output: list[Json] = []
        self._state: Json = {"status": "in_progress"}
        self._item: Json = {}
        self._place: Json = {}
        """The fields by which an event names the open item."""
        self._logprobs: list[Json] = []
        self._scored = 0

    def begin(self) -> Iterator[Frame]:
        yield self._event("created", response=self.snapshot())
        yield self._event("in_progress", response=self.snapshot())

    def open(self, block: Block) -> Iterator[Frame]:
        item = self._item = self._empty_item(block.first)
        item |= {"id": new_id(_STREAMS[item["type"]][0]), "status": "in_progress"}
        self._place = {"item_id": item["id"], "output_index": block.index}
        self._logprobs = []
        yield self._event("output_item.added", output_index=block.index, item=item)
        if "content" in item:
            self._place["content_index"] = 0
            yield self._event("content_part.added", **self._place, part=self._part(""))

    def extend(self, block: Block, text: str) -> Iterator[Frame]:
        if self._item["type"] != "custom_tool_call":  # Its text is still inside JSON.
            yield self._delta(text)

    def close(self, block: Block) -> Iterator[Frame]:
        item, text = self._item, block.text
        if item["type"] == "custom_tool_call":
            given = block.arguments.get(CUSTOM_PARAMETER)
            text = given if isinstance(given, str) else text
            yield self._delta(text)
        _, events, field = _STREAMS[item["type"]]
        done: Json = {field: text}
        if item["type"] == "message":
            done["logprobs"] = self._logprobs
        elif item["type"] == "function_call":
            done["name"] = item["name"]
        yield self._event(f"{events}.done", **self._place, **done)
        if "content" in item:
            item["content"] = [self._part(text)]
            yield self._event("content_part.done", **self._place, part=item["content"][0])
        else:
            item[field] = text
        item["status"] = "incomplete" if block.cut else "completed"
        self._output.append(item)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def conclude(self) -> Iterator[Frame]:
        self._state = {"status": "completed", "usage": self._usage()}
        if self.reply.finish_reason == "length":
            details = {"reason": "max_output_tokens"}
            self._state |= {"status": "incomplete", "incomplete_details": details}
        yield self._event(self._state["status"], response=self.snapshot())

    def fail(self, error: ApiError) -> Iterator[Frame]:
        cause = {"code": "server_error", "message": error.message}
        self._state = {"status": "failed", "error": cause}
        yield self._event("failed", response=self.snapshot())

    def snapshot(self) -> Json:
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.served.name,
            "output": self._output,
            "error": None,
            "incomplete_details": None,
            "store": False,
            **self._settings,
            **self._state,
        }

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _empty_item(self, first: Event) -> Json:
        if isinstance(first, Reasoning):
            return {"type": "reasoning", "summary": [], "content": []}
        if not isinstance(first, CallStart):
            return {"type": "message", "role": "assistant", "content": []}
        offer = self._offers.get(first.name)
        item = {"call_id": first.id, "name": offer.declared.name if offer else first.name}
        if offer and offer.namespace:
            item["namespace"] = offer.namespace
        if offer and offer.declared.type == "custom":
            return {"type": "custom_tool_call", **item, "input": ""}
        return {"type": "function_call", **item, "arguments": ""}

    def _part(self, text: str) -> Json:
        if self._item["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs}

    def _delta(self, text: str) -> Json:
        event = self._event(f"{_STREAMS[self._item['type']][1]}.delta", **self._place, delta=text)
        if self._item["type"] == "message":
            reply, start = self.reply, self._scored
            self._scored = len(reply.logprobs)
            tokens = reply.token_ids[start : self._scored]
            event["logprobs"] = by_token(self.served.chat, tokens, reply.logprobs[start:])
            self._logprobs += event["logprobs"]
        return event

    def _usage(self) -> Json:
        reply = self.reply
        return {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(reply.token_ids),
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": reply.prompt_tokens + len(reply.token_ids),
        }
