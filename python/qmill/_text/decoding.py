"""From token ids to text, by way of each token's bytes.

`tokenizers`' own `DecodeStream` sees only text, so it cannot tell a U+FFFD that the model wrote
from half a character. It holds both back, and decodes all that it holds again at each step.
"""

import codecs
import re
from collections.abc import Container

import tokenizers

_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """GPT-2's spelling of bytes: a visible one is itself, and the rest count up from U+0100."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(0x100) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {
        chr(0x100 + index): byte for index, byte in enumerate(others)
    }


_ALPHABET = _byte_level_alphabet()


class Spelling:
    """The bytes that each token of a vocabulary stands for."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._decoder = backend.decoder or tokenizers.decoders.Fuse()
        self._added = {i: token.content for i, token in backend.get_added_tokens_decoder().items()}
        self._anchor_length = len(self._decoder.decode(["a"]))
        self._byte_level = self._decoder.decode(["a\u0120"]) == "a "
        self._byte_fallback = self._decoder.decode(["<0x61>"]) == "a"

    def of(self, token: int, first: bool = False) -> bytes:
        """SentencePiece drops a space from the `first` token of a text.

        An id past the vocabulary, which a model with a padded output can produce, has no bytes.
        """
        name: str = self._added.get(token) or self._backend.id_to_token(token) or ""
        if self._byte_level:
            if token in self._added or not _ALPHABET.keys() >= set(name):
                return name.encode()
            return bytes(map(_ALPHABET.__getitem__, name))
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(byte[1])
        text: str = self._decoder.decode([name] if first else ["a", name])
        return text[0 if first else self._anchor_length :].encode()


class Decoder:
    """Decodes one text as its tokens come, holding back a character until its last byte."""

    def __init__(self, spelling: Spelling, skipped: Container[int], mid_text: bool) -> None:
        self._spelling = spelling
        self._skipped = skipped
        self._first = not mid_text
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def step(self, token: int) -> str:
        """The text that `token` completes, which may be none."""
        if token in self._skipped:
            return ""
        data = self._spelling.of(token, self._first)
        self._first = False
        return self._utf8.decode(data)

    def finish(self) -> str:
        """U+FFFD if the tokens ended inside a character, and otherwise nothing."""
        return self._utf8.decode(b"", final=True)
