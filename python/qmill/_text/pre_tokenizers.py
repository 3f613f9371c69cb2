"""How a byte-level vocabulary cuts a text into words: tokenizer.json says it, and a GGUF names it.

The patterns are those that the models' makers publish, and the names are llama.cpp's.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class PreTokenizer:
    splits: tuple[str, ...]
    """Each cuts the words of the one before at its matches."""
    whole_words: bool = False
    """A word that is in the vocabulary skips the merges."""
    nfc: bool = False
    add_bos: bool = False


_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"


def _words(
    digits: str,
    first: str = _CONTRACTION + "|",
    letter: str = r"\p{L}",
    symbols: str = r"[^\s\p{L}\p{N}]+[\r\n]*",
) -> str:
    """GPT-4's pattern, and its relatives."""
    return f"{first}{_LEAD}{letter}+|{digits}| ?{symbols}|{_SPACES}"


def _cased_words(digits: str, suffix: str = "") -> str:
    """GPT-4o's pattern, and its relatives: a capital starts a word."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_BLOOM = r" ?[^(\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_DEEPSEEK_CJK = r"[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_LLM = (
    r"[\r\n]",
    # Letters with a case, except Georgian, small Armenian, mathematical and some rare ones.
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab6f"
    r"\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1dfff}]]+",
    r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _DEEPSEEK_CJK,
    _DIGIT,
)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    r"[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)
_TEKKEN = PreTokenizer((_cased_words(_DIGIT),), whole_words=True, add_bos=True)
_DIGITS_FROM_THE_RIGHT = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"

_BY_NAMES = {
    "gpt-2 phi-2 gigachat a.x-4.0 mellum trillion granite-docling": PreTokenizer((_GPT2,)),
    "smollm starcoder refact minerva-7b exaone mellum2": PreTokenizer((_DIGIT, _GPT2)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "poro-chat bloom gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, _DIGIT)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano": PreTokenizer(
        (_words(_THREE_DIGITS),), whole_words=True, add_bos=True
    ),
    "dbrx smaug-bpe": PreTokenizer((_words(_THREE_DIGITS),)),
    "minicpm5": PreTokenizer((_THREE_DIGITS, _words(r"\p{N}+")), whole_words=True),
    "qwen2 deepseek-r1-qwen f2llmv2": PreTokenizer((_words(_DIGIT),), nfc=True),
    "megrez kormo domyn-edge stablelm2": PreTokenizer((_words(_DIGIT),)),
    "qwen35": PreTokenizer(
        (_words(_DIGIT, letter=r"[\p{L}\p{M}]", symbols=r"[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),), nfc=True
    ),
    "seed-coder": PreTokenizer((_words(_DIGIT, symbols=r"[^\s\p{L}\p{N}]+"),)),
    "ufakzeka": PreTokenizer((_words(_DIGIT, first=""),)),
    "tekken pixtral": _TEKKEN,
    "tekken-num3": replace(_TEKKEN, splits=(_cased_words(_DIGITS_FROM_THE_RIGHT),)),
    "gpt-4o llama4 kanana2 talkie": PreTokenizer(
        (_cased_words(_THREE_DIGITS, suffix=_CONTRACTION + "?"),)
    ),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "deepseek-v3": PreTokenizer(_DEEPSEEK_V3),
}
PRE_TOKENIZERS = {name: pre for names, pre in _BY_NAMES.items() for name in names.split()}
