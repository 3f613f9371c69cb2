"""Builds a `tokenizers` pipeline from the vocabulary in a GGUF file."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from qmill._printable import printable
from qmill._text.tokenizer import Tokenizer

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_MAX_TOKEN_LENGTH = 4096  # Finding merges takes time in its square.


class _TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4


@dataclass(frozen=True)
class _PreTokenizer:
    """What a model's tokenizer.json says and its GGUF only names."""

    splits: tuple[str, ...]
    whole_words: bool = False  # A word that is in the vocabulary skips the merges.
    nfc: bool = False
    add_bos: bool = False


# The patterns are those that the models' makers publish with their tokenizers.
_GPT2_SPLIT = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TEKKEN_SPLIT = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_DIGITS_THEN_GPT2 = _PreTokenizer((r"\p{N}", _GPT2_SPLIT))
_LLAMA3 = _PreTokenizer((_LLAMA3_SPLIT,), whole_words=True, add_bos=True)
_QWEN2 = _PreTokenizer((_LLAMA3_SPLIT.replace("{1,3}", ""),), nfc=True)
_PRE_TOKENIZERS = {
    "deepseek-r1-qwen": _QWEN2,
    "gpt-2": _PreTokenizer((_GPT2_SPLIT,)),
    "llama-bpe": _LLAMA3,
    "llama-v3": _LLAMA3,
    "llama3": _LLAMA3,
    "qwen2": _QWEN2,
    "refact": _DIGITS_THEN_GPT2,
    "smollm": _DIGITS_THEN_GPT2,
    "starcoder": _DIGITS_THEN_GPT2,
    "tekken": _PreTokenizer((_TEKKEN_SPLIT,), whole_words=True, add_bos=True),
}

# A GGUF file has room for few stop ids and converters often fill in one, so the tokens that end a
# turn are also known by their text.
_STOP_TEXTS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|end|>",
    "<end_of_turn>",
)


class _Vocabulary:
    """The `tokenizer.ggml.*` entries, checked as they are read."""

    def __init__(self, path: Path, metadata: Mapping[str, Any]) -> None:
        self.path = path
        self._metadata = metadata
        if self.get("model", "none") in ("none", "no_vocab"):
            raise OSError(f"{path} has no vocabulary, so it cannot work on text")
        self.tokens: list[str] = self.array("tokens", str)
        if not self.tokens or max(map(len, self.tokens)) > _MAX_TOKEN_LENGTH:
            raise OSError(f"{path} has no tokens, or one of over {_MAX_TOKEN_LENGTH} characters")
        self.types: list[int] = [_TokenType.NORMAL] * len(self.tokens)
        if self.get("token_type") is not None:
            self.types = self.array("token_type", int, len(self.tokens))
        self.ids = {token: index for index, token in enumerate(self.tokens)}
        for text in self.ids.keys() & _STOP_TEXTS:  # Some converters took these for ordinary text.
            self.types[self.ids[text]] = _TokenType.CONTROL

    def get(self, key: str, default: object = None) -> Any:
        return self._metadata.get(f"tokenizer.ggml.{key}", default)

    def array(self, key: str, kind: Any, length: int | None = None) -> list[Any]:
        value = self.get(key)
        if not isinstance(value, list) or not all(isinstance(entry, kind) for entry in value):
            raise OSError(f"{self.path}: tokenizer.ggml.{key} is missing or has the wrong type")
        if length is not None and len(value) != length:
            raise OSError(f"{self.path}: tokenizer.ggml.{key} has {len(value)} of {length} entries")
        return value

    def token_id(self, name: str) -> int | None:
        return _token_id(self.path, self._metadata, name)


def _token_id(path: Path, metadata: Mapping[str, Any], name: str) -> int | None:
    key = f"tokenizer.ggml.{name}_token_id"
    value = metadata.get(key)
    count = len(_tokens(metadata)) or math.inf
    if value is None or (isinstance(value, int) and 0 <= value < count):
        return value
    raise OSError(f"{path}: {key} is {value!r}, which is no token")


def _tokens(metadata: Mapping[str, Any]) -> list[Any]:
    tokens = metadata.get("tokenizer.ggml.tokens")
    return tokens if isinstance(tokens, list) else []


def stop_ids_of_gguf(path: Path, metadata: Mapping[str, Any]) -> frozenset[int]:
    """The tokens that end an answer. The file need not have a vocabulary."""
    named = (_token_id(path, metadata, name) for name in ("eos", "eot", "eom"))
    known = (index for index, token in enumerate(_tokens(metadata)) if token in _STOP_TEXTS)
    return frozenset(token for token in (*named, *known) if token is not None)


def tokenizer_of_gguf(path: Path, metadata: Mapping[str, Any]) -> Tokenizer:
    vocabulary = _Vocabulary(path, metadata)
    kind = vocabulary.get("model")
    if kind == "gpt2":
        pre_tokenizer = _pre_tokenizer(vocabulary)
        backend, add_bos = _byte_level(vocabulary, pre_tokenizer), pre_tokenizer.add_bos
    elif kind == "llama":
        backend, add_bos = _sentencepiece(vocabulary), True
    else:
        raise ValueError(f"{path}: the tokenizer model {kind!r} is not implemented")

    backend.add_tokens(
        [
            AddedToken(token, special=token_type != _TokenType.USER_DEFINED, normalized=False)
            for token, token_type in zip(vocabulary.tokens, vocabulary.types, strict=True)
            if token_type in (_TokenType.UNKNOWN, _TokenType.CONTROL, _TokenType.USER_DEFINED)
        ]
    )
    named = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown"}
    template = metadata.get("tokenizer.chat_template")
    return Tokenizer(
        backend,
        bos_id=vocabulary.token_id("bos") if vocabulary.get("add_bos_token", add_bos) else None,
        stop_ids=stop_ids_of_gguf(path, metadata),
        chat_template=str(template) if template else None,
        token_names={
            name: vocabulary.tokens[token]
            for name, key in named.items()
            if (token := vocabulary.token_id(key)) is not None
        },
    )


def _pre_tokenizer(vocabulary: _Vocabulary) -> _PreTokenizer:
    name = vocabulary.get("pre")
    if name is None:
        raise ValueError(f"{vocabulary.path} has no tokenizer.ggml.pre: convert the model again")
    if str(name) not in _PRE_TOKENIZERS:
        raise ValueError(
            f"{vocabulary.path}: the pre-tokenizer {name!r} is not implemented "
            f"(there are {', '.join(_PRE_TOKENIZERS)})"
        )
    return _PRE_TOKENIZERS[name]


def _bpe(vocabulary: _Vocabulary, merges: list[Any], **options: Any) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer(models.BPE(vocabulary.ids, merges, **options))
    except Exception as error:  # `tokenizers` raises nothing narrower.
        reason = printable(error)
        raise OSError(f"{vocabulary.path}: the vocabulary is inconsistent: {reason}") from None


def _byte_level(vocabulary: _Vocabulary, pre: _PreTokenizer) -> tokenizers.Tokenizer:
    merges = [tuple(merge.split(" ")) for merge in vocabulary.array("merges", str)]
    backend = _bpe(vocabulary, merges, ignore_merges=pre.whole_words)
    if pre.nfc:
        backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.splits),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(vocabulary: _Vocabulary) -> tokenizers.Tokenizer:
    # SentencePiece joins the neighbours whose union scores best, so every way to cut a token into
    # two others is a merge, ranked by that token's score.
    ids = vocabulary.ids
    scores = vocabulary.array("scores", int | float, len(vocabulary.tokens))
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ids, key=lambda token: -scores[ids[token]])
        if vocabulary.types[ids[token]] == _TokenType.NORMAL
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in ids and token[cut:] in ids
    ]
    unknown = vocabulary.token_id("unknown") or 0
    backend = _bpe(vocabulary, merges, unk_token=vocabulary.tokens[unknown], byte_fallback=True)

    normalize = [normalizers.Replace(" ", _SPACE)]
    decode = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if vocabulary.get("add_space_prefix", True):
        normalize.append(normalizers.Prepend(_SPACE))
        decode.append(decoders.Strip(" ", 1, 0))
    backend.normalizer = normalizers.Sequence(normalize)
    backend.decoder = decoders.Sequence(decode)
    return backend
