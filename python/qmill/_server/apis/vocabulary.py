"""`POST /tokenize` and `/detokenize`, with the fields of both llama-server and vLLM."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import AliasChoices, Field

from qmill._chat import Query
from qmill._server.apis.base import Conversation, Inquiry, Many, Tools
from qmill._server.apis.chat import FunctionTool, Message
from qmill._server.errors import ApiError, Json
from qmill._server.served import Served

TokenIds = Many[Annotated[int, Field(strict=True, ge=0)]]


class TokenizeBody(Inquiry):
    content: str | None = None
    """llama-server's name for the text, which by default gets no BOS."""
    prompt: str | None = None
    """vLLM's, which does."""
    add_special: bool | None = Field(
        None, validation_alias=AliasChoices("add_special", "add_special_tokens")
    )
    parse_special: bool = True
    with_pieces: bool = False
    messages: Conversation[Message] | None = None
    tools: Tools[FunctionTool] = Field(default_factory=list)
    add_generation_prompt: bool = True
    chat_template_kwargs: Json = Field(default_factory=dict)

    def answer(self, served: Served) -> Json:
        ids = self._chat_ids(served, self.messages) if self.messages else self._text_ids(served)
        tokens = _pieces(served, ids) if self.with_pieces else ids
        return {"tokens": tokens, "count": len(ids), "max_model_len": served.engine.context}

    def _chat_ids(self, served: Served, messages: Sequence[Message]) -> list[int]:
        query = Query(
            [message.plain() for message in messages],
            tools=[tool.function.tool() for tool in self.tools],
            template_args={"add_generation_prompt": self.add_generation_prompt}
            | self.chat_template_kwargs,
        )
        return served.encode(query)

    def _text_ids(self, served: Served) -> list[int]:
        text = self.content if self.prompt is None else self.prompt
        if text is None:
            raise ApiError(400, "the body needs content, prompt or messages")
        tokenizer = served.tokenizer
        ids = served.counted(tokenizer.encode_blocks([text], self.parse_special))
        wants_bos = self.prompt is not None if self.add_special is None else self.add_special
        if wants_bos or tokenizer.bos_id is None:
            return ids
        typed = self.parse_special and text.startswith(tokenizer.decode(ids[:1], special=True))
        return ids if typed else ids[1:]


def _pieces(served: Served, ids: Sequence[int]) -> list[Json]:
    distinct = {token: _piece(served, token) for token in set(ids)}
    return [distinct[token] for token in ids]


def _piece(served: Served, token: int) -> Json:
    data = served.chat.token_bytes(token)
    try:
        return {"id": token, "piece": data.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(data)}


class DetokenizeBody(Inquiry):
    tokens: TokenIds

    def answer(self, served: Served) -> Json:
        served.check_ids(self.tokens, "tokens")
        text = served.tokenizer.decode(served.counted(self.tokens), special=True)
        return {"content": text, "prompt": text}
