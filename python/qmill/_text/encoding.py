"""From text to token ids, a piece at a time.

`tokenizers` takes about 150 bytes for each character of its input, and holds the GIL throughout.
"""

import re
import secrets
from collections.abc import Iterable, Iterator, Set

import tokenizers

from qmill._printable import printable

PIECE_LENGTH = 1 << 13
MAX_PIECE_LENGTH = 1 << 20
_CONTEXT_LENGTH = 128  # On each side of a cut. It is longer than any real word or added token.
_WORD_END = re.compile(r"\w(?=\W)")


class Encoder:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend

    def pieces(self, blocks: Iterable[str], before: str = "") -> Iterator[list[int]]:
        """The ids of the text that `blocks` join to, when it follows the text `before`."""
        text, searched = "", PIECE_LENGTH
        for block in blocks:
            for start in range(0, len(block), PIECE_LENGTH):
                text += block[start : start + PIECE_LENGTH]
                end = len(text) - _CONTEXT_LENGTH
                if cut := self._find_cut(text, searched, end):
                    yield self._ids_after(before, text[:cut])
                    before, text = text[cut - _CONTEXT_LENGTH : cut], text[cut:]
                    searched = PIECE_LENGTH
                elif len(text) > MAX_PIECE_LENGTH:
                    raise ValueError(
                        f"the text has over {MAX_PIECE_LENGTH} characters with no end of a word"
                    )
                else:
                    searched = max(searched, end)
        yield self._ids_after(before, text)

    def _find_cut(self, text: str, start: int, end: int) -> int | None:
        """The end of a word, where the tokens so far do not depend on what follows."""
        while word_end := _WORD_END.search(text, start, end):
            cut = word_end.end()
            head = self._ids(text[cut - _CONTEXT_LENGTH : cut])
            if self._ids(text[cut - _CONTEXT_LENGTH : cut + _CONTEXT_LENGTH])[: len(head)] == head:
                return cut
            start = cut + _CONTEXT_LENGTH
        return None

    def _ids_after(self, before: str, text: str) -> list[int]:
        return self._ids(before + text)[len(self._ids(before)) :]

    def _ids(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the text is not valid UTF-8 at {text[error.start]!a}") from None
        try:
            ids: list[int] = self._backend.encode(text, add_special_tokens=False).ids
        except Exception as error:  # `tokenizers` raises nothing narrower.
            raise ValueError(f"the vocabulary cannot encode the text: {printable(error)}") from None
        return ids


class LiteralEncoder(Encoder):
    """To this encoder, the text of the added tokens `reserved` is ordinary text."""

    def __init__(self, backend: tokenizers.Tokenizer, reserved: Set[int]) -> None:
        literal = tokenizers.Tokenizer(backend.model)  # The two share it.
        literal.normalizer = backend.normalizer
        literal.pre_tokenizer = backend.pre_tokenizer
        literal.encode_special_tokens = True
        added = dict(sorted(backend.get_added_tokens_decoder().items()))
        for index, token in added.items():
            token.special = index in reserved
        self.any_token = f"\ufdd0{secrets.token_hex(8)}"
        """As `before`, it stands for a token. Some vocabularies treat a text's start otherwise."""
        literal.add_tokens(
            [*added.values(), tokenizers.AddedToken(self.any_token, normalized=False)]
        )
        super().__init__(literal)

        # The unknown token stands for other text than its own.
        unknown = getattr(backend.model, "unk_token", None) or "<unk>"
        self._reserved = reserved - {backend.token_to_id(unknown)}

    def _ids_after(self, before: str, text: str) -> list[int]:
        ids = super()._ids_after(before, text)
        if self._reserved.isdisjoint(ids):
            return ids
        return [part for token in ids for part in self._spelled_out(token)]

    def _spelled_out(self, token: int) -> list[int]:
        """A vocabulary's own merges can lead to a reserved token."""
        if token not in self._reserved:
            return [token]
        name = self._backend.id_to_token(token)
        return [part.id for character in name for part in self._backend.model.tokenize(character)]
