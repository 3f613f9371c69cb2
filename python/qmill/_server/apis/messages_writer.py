"""The answers of Anthropic's messages API."""

from collections.abc import Iterator, Sequence

from qmill._chat import CallStart, Reasoning, Reply
from qmill._server.apis.base import Frame
from qmill._server.apis.blocks import Block, BlockWriter
from qmill._server.errors import ApiError, Json
from qmill._server.served import Served

_SIGNATURE = "unsigned"
"""Some clients drop a thinking block whose signature is empty, and so never send it back."""


class MessagesWriter(BlockWriter):
    def __init__(self, served: Served, replies: Sequence[Reply]) -> None:
        super().__init__(served, replies, "msg_")
        self._content: list[Json] = []
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}

    def begin(self) -> Iterator[Frame]:
        yield {"type": "message_start", "message": self.snapshot()}

    def open(self, block: Block) -> Iterator[Frame]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _whole(block)}

    def extend(self, block: Block, text: str) -> Iterator[Frame]:
        if isinstance(block.first, CallStart):
            yield _delta(block, "input_json_delta", partial_json=text)
        elif isinstance(block.first, Reasoning):
            yield _delta(block, "thinking_delta", thinking=text)
        else:
            yield _delta(block, "text_delta", text=text)

    def close(self, block: Block) -> Iterator[Frame]:
        self._content.append(_whole(block))
        if isinstance(block.first, Reasoning):
            self._content[-1]["signature"] = _SIGNATURE
            yield _delta(block, "signature_delta", signature=_SIGNATURE)
        yield {"type": "content_block_stop", "index": block.index}

    def conclude(self) -> Iterator[Frame]:
        reason = self._stop_reason()
        sequence = self.reply.stop_string if reason == "stop_sequence" else None
        self._stop = {"stop_reason": reason, "stop_sequence": sequence}
        yield {"type": "message_delta", "delta": self._stop, "usage": self._usage()}
        yield {"type": "message_stop"}

    def fail(self, error: ApiError) -> Iterator[Frame]:
        yield error.for_anthropic()

    def snapshot(self) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.served.name,
            "content": self._content,
            **self._stop,
            "usage": self._usage(),
        }

    def _stop_reason(self) -> str:
        reply = self.reply
        if reply.finish_reason == "length":
            full = reply.prompt_tokens + len(reply.token_ids) > self.served.engine.context
            return "model_context_window_exceeded" if full else "max_tokens"
        if reply.finish_reason == "tool_calls":
            return "tool_use"
        return "stop_sequence" if reply.stop_string else "end_turn"

    def _usage(self) -> Json:
        reply = self.reply
        return {
            "input_tokens": reply.prompt_tokens - reply.cached_tokens,
            "cache_read_input_tokens": reply.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(reply.token_ids),
            "output_tokens_details": {"thinking_tokens": reply.reasoning_tokens},
        }


def _whole(block: Block) -> Json:
    match block.first:
        case CallStart(_, id, name):
            return {"type": "tool_use", "id": id, "name": name, "input": block.arguments}
        case Reasoning():
            return {"type": "thinking", "thinking": block.text, "signature": ""}
        case _:
            return {"type": "text", "text": block.text}


def _delta(block: Block, kind: str, **fields: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, **fields}}
