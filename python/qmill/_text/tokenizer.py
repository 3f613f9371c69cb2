"""A model's vocabulary with its conventions: BOS, stop tokens and the chat template."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import tokenizers

from qmill._text.chat import ChatEncoder, Tools
from qmill._text.decoding import Decoder, Spelling
from qmill._text.encoding import Encoder, LiteralEncoder
from qmill._text.messages import Messages


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    mid_text: bool
    """The answer continues the prompt's text, so a leading space belongs to it."""
    ending: str = ""
    """The last characters that the chat template wrote, which may open the model's reasoning."""


@dataclass
class Tokenizer:
    """Threads may share one."""

    backend: tokenizers.Tokenizer
    bos_id: int | None
    """What every text starts with, if anything does."""
    stop_ids: frozenset[int]
    chat_template: str | None
    token_names: Mapping[str, str]
    """The text of `bos_token`, `eos_token` and the like, for the template."""
    tool_template: str | None = None
    """Some models have another template for conversations with tools."""

    def encode(self, text: str, special: bool = True) -> list[int]:
        """The ids of `text`, after one BOS. Without `special`, special tokens' text stays text."""
        return list(self.encode_blocks([text], special))

    def encode_blocks(self, blocks: Iterable[str], special: bool = True) -> Iterator[int]:
        """As `encode` for the text that `blocks` join to. It reads only as far as is asked for."""
        encoder = Encoder(self.backend) if special else self._literal_encoder
        return self._with_one_bos(itertools.chain.from_iterable(encoder.pieces(blocks)))

    def encode_prompt(
        self,
        prompt: str | Messages,
        raw: bool,
        tools: Tools | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> Prompt:
        """Applies the chat template where the model has one, unless `raw`.

        Messages and tools have the form of OpenAI's API. `variables` go to the template, such as
        `enable_thinking` or `add_generation_prompt`. No text in any of them makes a turn marker.
        """
        if raw and (tools or not isinstance(prompt, str)):
            raise ValueError("a raw prompt must be a string, and can have no tools")
        if not isinstance(prompt, str):
            return self._chat_prompt(prompt, tools, variables)
        if raw or (self.chat_template is None and not tools):
            return Prompt(self.encode(prompt), mid_text=bool(prompt))
        return self._chat_prompt([{"role": "user", "content": prompt}], tools, variables)

    def decoder(self, mid_text: bool = False, special: bool = False) -> Decoder:
        """Decodes one text. With `mid_text` it continues another, and so keeps a leading space.

        Special tokens are left out, unless `special`.
        """
        return Decoder(self.spelling, () if special else self.special_ids, mid_text)

    def decode(self, ids: Iterable[int], special: bool = False) -> str:
        """The text of `ids`. Special tokens are left out, unless `special`."""
        decoder = self.decoder(special=special)
        return "".join(map(decoder.step, ids)) + decoder.finish()

    @functools.cached_property
    def spelling(self) -> Spelling:
        return Spelling(self.backend)

    @functools.cached_property
    def special_ids(self) -> frozenset[int]:
        added = self.backend.get_added_tokens_decoder()
        return frozenset(index for index, token in added.items() if token.special)

    def _chat_prompt(
        self, messages: Messages, tools: Tools | None, variables: Mapping[str, Any] | None
    ) -> Prompt:
        chat = self._tool_chat if tools and self.tool_template else self._chat
        ids, ending = chat.encode(messages, tools, variables or {})
        return Prompt(list(self._with_one_bos(iter(ids))), mid_text=False, ending=ending)

    def _with_one_bos(self, ids: Iterator[int]) -> Iterator[int]:
        first = list(itertools.islice(ids, 1))
        bos = [] if self.bos_id is None or first == [self.bos_id] else [self.bos_id]
        return itertools.chain(bos, first, ids)

    def _new_chat(self, template: str | None) -> ChatEncoder:
        if template is None:
            raise ValueError("the model has no chat template")
        ends = {self.token_names.get("bos_token"), self.token_names.get("eos_token")}
        named = {self.backend.token_to_id(name) for name in ends if name}
        reserved = self.special_ids | self.stop_ids | named
        return ChatEncoder(template, self.backend, reserved, self.token_names)

    @functools.cached_property
    def _chat(self) -> ChatEncoder:
        return self._new_chat(self.chat_template)

    @functools.cached_property
    def _tool_chat(self) -> ChatEncoder:
        return self._new_chat(self.tool_template)

    @functools.cached_property
    def _literal_encoder(self) -> Encoder:
        return LiteralEncoder(self.backend, self.special_ids)
