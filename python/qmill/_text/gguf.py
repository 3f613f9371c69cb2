"""Builds a `tokenizers` pipeline from the vocabulary in a GGUF file."""

import re
from enum import IntEnum
from importlib import resources
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from qmill._checkpoint import Checkpoint
from qmill._printable import printable
from qmill._text.markers import CONTROL_SHAPE, TAG_SHAPE
from qmill._text.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from qmill._text.stop_ids import read_stop_ids
from qmill._text.tokenizer import Tokenizer

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_MAX_TOKEN_LENGTH = 4096  # Finding merges takes time in its square.
_ANGLE_TAG = re.compile(r"</?\w+>")
_GEMMA_SYMBOL = re.compile(rf"{_ANGLE_TAG.pattern}|\n+|\t+|{_SPACE}{{2,}}")
"""The tokens that Gemma's makers defined by hand. Ollama's converter calls them normal."""
_TOKEN_NAMES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
_KNOWN_VOCABULARIES = (
    ("<|begin_of_text|>", 128000, "llama-bpe"),
    ("<|endoftext|>", 151643, "qwen2"),
    ("<|endoftext|>", 248044, "qwen35"),
    ("<|return|>", 200002, "gpt-4o"),
    ("[INST]", 3, "tekken"),
)
"""A token and its id that tell a byte-level vocabulary, and the name of its pre-tokenizer."""


class _TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


class _Vocabulary:
    """The `tokenizer.*` entries, checked as they are read, with converters' mistakes put right."""

    def __init__(self, path: Path, checkpoint: Checkpoint) -> None:
        self.path = path
        self.metadata = checkpoint.metadata
        self.architecture = str(self.metadata.get("general.architecture"))
        self.is_gemma = self.architecture.startswith("gemma")
        self.kind = self.get("model", "none")
        if self.kind in ("none", "no_vocab"):
            raise OSError(f"{path} has no vocabulary, so it cannot work on text")
        if self.get("pre") == "gemma4" and self.get("merges"):
            self.kind = "gemma4"  # Ollama's converter calls it "llama", with unusable scores.
        self.tokens: list[str] = self.array("tokens", str)
        if not self.tokens or max(map(len, self.tokens)) > _MAX_TOKEN_LENGTH:
            raise OSError(f"{path} has no tokens, or one of over {_MAX_TOKEN_LENGTH} characters")
        self.types: list[int] = [_TokenType.NORMAL] * len(self.tokens)
        if self.get("token_type") is not None:
            self.types = self.array("token_type", int, len(self.tokens))
        self.stop_ids = read_stop_ids(path)

        # Ollama's files list image tokens that the text model has no embedding for.
        embedding = (t.shape[0] for t in checkpoint.tensors if t.name == "token_embd.weight")
        known = range(min(len(self.tokens), next(embedding, len(self.tokens))))
        self.ids = {self.tokens[i]: i for i in known if self.types[i] != _TokenType.UNUSED}
        self._correct_types()

    def get(self, key: str, default: object = None) -> Any:
        return self.metadata.get(f"tokenizer.ggml.{key}", default)

    def array(self, key: str, kind: Any, length: int | None = None) -> list[Any]:
        value = self.get(key)
        if not isinstance(value, list) or not all(isinstance(entry, kind) for entry in value):
            raise OSError(f"{self.path}: tokenizer.ggml.{key} is missing or has the wrong type")
        if length is not None and len(value) != length:
            raise OSError(f"{self.path}: tokenizer.ggml.{key} has {len(value)} of {length} entries")
        return list(value)

    def token_id(self, name: str) -> int | None:
        key = f"{name}_token_id"
        value = self.get(key)
        if value is None or (isinstance(value, int) and 0 <= value < len(self.tokens)):
            return value
        if name == "padding":  # Converters have written -1 there.
            return None
        raise OSError(f"{self.path}: tokenizer.ggml.{key} is {value!r}, which is no token")

    def template(self, suffix: str = "") -> str | None:
        return str(self.metadata.get(f"tokenizer.chat_template{suffix}") or "") or None

    def _correct_types(self) -> None:
        """A token that the model's own tokenizer matches whole must not be left to the merges."""
        in_template = set(_ANGLE_TAG.findall(self.template() or ""))
        for text, index in self.ids.items():
            if self.types[index] == _TokenType.NORMAL and (
                text in in_template
                or CONTROL_SHAPE.fullmatch(text)
                or (self.kind == "llama" and self.is_gemma and _GEMMA_SYMBOL.fullmatch(text))
            ):
                self.types[index] = _TokenType.USER_DEFINED
        for end in {*self.stop_ids, self.token_id("bos")}:
            if end is not None and TAG_SHAPE.fullmatch(self.tokens[end]):
                self.types[end] = _TokenType.CONTROL


def tokenizer_of_gguf(path: Path, checkpoint: Checkpoint) -> Tokenizer:
    vocabulary = _Vocabulary(path, checkpoint)
    if vocabulary.kind == "gpt2":
        pre_tokenizer = _pre_tokenizer(vocabulary)
        backend, add_bos = _byte_level(vocabulary, pre_tokenizer), pre_tokenizer.add_bos
    elif vocabulary.kind in ("llama", "gemma4"):
        backend, add_bos = _sentencepiece(vocabulary), True
    else:
        raise ValueError(f"{path}: the tokenizer model {vocabulary.kind!r} is not implemented")

    types = vocabulary.types
    backend.add_tokens(
        [
            AddedToken(text, special=types[index] != _TokenType.USER_DEFINED, normalized=False)
            for text, index in vocabulary.ids.items()
            if types[index] in (_TokenType.UNKNOWN, _TokenType.CONTROL, _TokenType.USER_DEFINED)
        ]
    )
    # Gemma 4 was trained with BOS, although Ollama's files and the first others say otherwise.
    is_gemma4 = "gemma4" in (vocabulary.kind, vocabulary.get("pre"))
    add_bos = is_gemma4 or vocabulary.get("add_bos_token", add_bos)
    return Tokenizer(
        backend,
        bos_id=vocabulary.token_id("bos") if add_bos else None,
        stop_ids=vocabulary.stop_ids,
        chat_template=vocabulary.template() or _template_for_ollama(vocabulary),
        token_names={
            f"{name}_token": vocabulary.tokens[token]
            for key, name in _TOKEN_NAMES.items()
            if (token := vocabulary.token_id(key)) is not None
        },
        tool_template=vocabulary.template(".tool_use"),
    )


def _template_for_ollama(vocabulary: _Vocabulary) -> str | None:
    """Ollama keeps a model's template outside its GGUF file, so qmill has some families' own."""
    if vocabulary.get("add_padding_token") is None:  # Only Ollama writes that key.
        return None
    settings = ""
    match vocabulary.architecture:
        case "gemma3":
            name = "gemma3"
        case "gemma4":
            name = "gemma4"
            if vocabulary.metadata.get("gemma4.embedding_length_per_layer_input"):
                settings = "{% set small = true %}"
        case "gptoss" | "gpt-oss":
            name = "harmony"
        case "mistral3":  # The vocabulary tells the generations apart, whose tool calls differ.
            name = "ministral3" if "[THINK]" in vocabulary.ids else "mistral3"
        case _:
            return None
    file = resources.files(__package__) / f"templates/{name}.jinja"
    return settings + file.read_text(encoding="utf-8")


def _pre_tokenizer(vocabulary: _Vocabulary) -> PreTokenizer:
    name = str(vocabulary.get("pre", "default"))
    if name in PRE_TOKENIZERS:
        return PRE_TOKENIZERS[name]
    if name != "default":
        raise ValueError(
            f"{vocabulary.path}: the pre-tokenizer {name!r} is not implemented "
            f"(there are {', '.join(sorted(PRE_TOKENIZERS))})"
        )
    # Old converters name none, nor does Ollama's for a vocabulary that it does not know.
    for text, index, known in _KNOWN_VOCABULARIES:
        if vocabulary.ids.get(text) == index:
            return PRE_TOKENIZERS[known]
    raise ValueError(f"{vocabulary.path} has no tokenizer.ggml.pre: convert the model again")


def _bpe(vocabulary: _Vocabulary, merges: list[Any], **options: Any) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer(models.BPE(vocabulary.ids, merges, **options))
    except Exception as error:  # `tokenizers` raises nothing narrower.
        reason = printable(error)
        raise OSError(f"{vocabulary.path}: the vocabulary is inconsistent: {reason}") from None


def _listed_merges(vocabulary: _Vocabulary) -> list[tuple[str, ...]]:
    return [tuple(merge.split(" ")) for merge in vocabulary.array("merges", str)]


def _scored_merges(vocabulary: _Vocabulary) -> list[tuple[str, ...]]:
    # SentencePiece joins the neighbours whose union scores best, so every way to cut a token into
    # two others is a merge, ranked by that token's score.
    ids = vocabulary.ids
    scores = vocabulary.array("scores", int | float, len(vocabulary.tokens))
    return [
        (token[:cut], token[cut:])
        for token in sorted(ids, key=lambda token: -scores[ids[token]])
        if vocabulary.types[ids[token]] == _TokenType.NORMAL
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in ids and token[cut:] in ids
    ]


def _byte_level(vocabulary: _Vocabulary, pre: PreTokenizer) -> tokenizers.Tokenizer:
    backend = _bpe(vocabulary, _listed_merges(vocabulary), ignore_merges=pre.whole_words)
    if vocabulary.get("normalizer.nfc", pre.nfc):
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
    # A user-defined token is matched in the text as it is typed, so it must spell its spaces so.
    ids = vocabulary.ids
    for text in [text for text, i in ids.items() if vocabulary.types[i] == _TokenType.USER_DEFINED]:
        if text != _SPACE and (typed := text.replace(_SPACE, " ")) not in ids:
            ids[typed] = ids.pop(text)

    merges = (_scored_merges if vocabulary.kind == "llama" else _listed_merges)(vocabulary)
    unknown = vocabulary.token_id("unknown") or 0
    backend = _bpe(vocabulary, merges, unk_token=vocabulary.tokens[unknown], byte_fallback=True)

    normalize = [normalizers.Replace(" ", _SPACE)]
    decode = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if vocabulary.get("add_space_prefix", not vocabulary.is_gemma):
        normalize.append(normalizers.Prepend(_SPACE))
        decode.append(decoders.Strip(" ", 1, 0))
    backend.normalizer = normalizers.Sequence(normalize)
    backend.decoder = decoders.Sequence(decode)
    return backend
