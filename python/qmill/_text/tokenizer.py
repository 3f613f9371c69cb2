"""A model's vocabulary with its conventions: BOS, stop tokens and the chat template."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import tokenizers

from qmill._printable import printable
from qmill._text.decoding import Decoder, Spelling
from qmill._text.template import Messages, render

# A noncharacter, which Unicode keeps for a program's own use. It marks hidden special tokens.
_MARKER = "\ufdd0"


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    mid_text: bool
    """The answer continues the prompt's text, so a leading space belongs to it."""


@dataclass
class Tokenizer:
    backend: tokenizers.Tokenizer
    bos_id: int | None
    """What every text starts with, if anything does."""
    stop_ids: frozenset[int]
    chat_template: str | None
    token_names: Mapping[str, str]
    """The text of `bos_token`, `eos_token` and the like, for the template."""

    def encode(self, text: str, special: bool = True) -> list[int]:
        """The ids of `text`, after one BOS. Without `special`, special tokens' text stays text."""
        ids = _encode(self.backend if special else self._literal_backend, text).ids
        return self._with_one_bos(ids)

    def encode_chat(self, messages: Messages) -> list[int]:
        """The ids of a conversation. Only the template can produce a special token."""
        if self.chat_template is None:
            raise ValueError("the model has no chat template")
        _check_messages(messages)
        hidden: dict[str, str] = {}

        def hide(match: re.Match[str]) -> str:
            marked = f"{_MARKER}{len(hidden)}{_MARKER}"
            hidden[marked] = match[0]
            return marked

        def restore(text: str) -> str:
            return re.sub(f"{_MARKER}[0-9]+{_MARKER}", lambda m: hidden.get(m[0], m[0]), text)

        disguise = re.compile("|".join(map(re.escape, [_MARKER, *self._specials.values()])))

        def disguised(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {disguised(key): disguised(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return [disguised(item) for item in value]
            return disguise.sub(hide, value) if isinstance(value, str) else value

        text = render(self.chat_template, disguised(messages), self.token_names)

        # Between two special tokens, a stretch that holds hidden ones is encoded again as text.
        # So is one in which a normalizer has made some, as from full-width brackets.
        forbidden = self._specials.keys() - {
            self.backend.token_to_id(self.token_names.get("unk_token", ""))
        }
        ids: list[int] = []
        for stretch, run, special in self._stretches(text):
            if _MARKER in stretch or not forbidden.isdisjoint(run):
                ids += _encode(self._literal_backend, restore(stretch)).ids
            else:
                ids += run
            ids += special
        return self._with_one_bos(ids)

    def encode_prompt(self, prompt: str | Messages, raw: bool) -> Prompt:
        """Applies the chat template where the model has one, unless `raw`."""
        if not isinstance(prompt, str):
            if raw:
                raise ValueError("a raw prompt must be a string")
            return Prompt(self.encode_chat(prompt), mid_text=False)
        if raw or self.chat_template is None:
            return Prompt(self.encode(prompt), mid_text=bool(prompt))
        return Prompt(self.encode_chat([{"role": "user", "content": prompt}]), mid_text=False)

    def decoder(self, mid_text: bool = False, special: bool = False) -> Decoder:
        """Decodes one text. With `mid_text` it continues another, and so keeps a leading space.

        Special tokens are left out, unless `special`.
        """
        return Decoder(self._spelling, () if special else self._specials, mid_text)

    def decode(self, ids: Iterable[int], special: bool = False) -> str:
        """The text of `ids`. Special tokens are left out, unless `special`."""
        decoder = self.decoder(special=special)
        return "".join(map(decoder.step, ids)) + decoder.finish()

    def stream(self, ids: Iterable[int], mid_text: bool = False) -> Iterator[str]:
        """Decodes `ids` as they come, in pieces that are not empty."""
        decoder = self.decoder(mid_text)
        yield from filter(None, map(decoder.step, ids))
        if rest := decoder.finish():
            yield rest

    @functools.cached_property
    def _spelling(self) -> Spelling:
        return Spelling(self.backend)

    def _with_one_bos(self, ids: list[int]) -> list[int]:
        return ids if self.bos_id is None or ids[:1] == [self.bos_id] else [self.bos_id, *ids]

    def _stretches(self, text: str) -> Iterator[tuple[str, list[int], list[int]]]:
        """Encodes `text`. Yields the text and ids up to each special token, and then that."""
        encoding = _encode(self.backend, text)
        run: list[int] = []
        run_start = 0
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            # The unknown token is special, but stands for other text than its own.
            if token in self._specials and self._specials[token] in text[start:end]:
                yield text[run_start:start], run, [token]
                run, run_start = [], end
            else:
                run.append(token)
        yield text[run_start:], run, []

    @functools.cached_property
    def _specials(self) -> dict[int, str]:
        added = self.backend.get_added_tokens_decoder()
        return {index: token.content for index, token in added.items() if token.special}

    @functools.cached_property
    def _literal_backend(self) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        backend.encode_special_tokens = True
        return backend


def _encode(backend: tokenizers.Tokenizer, text: str) -> tokenizers.Encoding:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the text is not valid UTF-8 at character {error.start}") from None
    try:
        return backend.encode(text, add_special_tokens=False)
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise ValueError(f"the vocabulary cannot encode the text: {printable(error)}") from None


def _check_messages(messages: object) -> None:
    if not isinstance(messages, list | tuple) or not all(
        isinstance(m, Mapping) and all(isinstance(m.get(key), str) for key in ("role", "content"))
        for m in messages
    ):
        raise ValueError('a prompt is a string, or a list of {"role": str, "content": str}')
