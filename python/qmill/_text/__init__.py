"""Between text and token ids."""

from pathlib import Path

from qmill._checkpoint import read_checkpoint
from qmill._text.decoding import Decoder
from qmill._text.folder import tokenizer_of_folder
from qmill._text.gguf import tokenizer_of_gguf
from qmill._text.tokenizer import Tokenizer

__all__ = ["Decoder", "Tokenizer", "load_tokenizer"]


def load_tokenizer(path: Path) -> Tokenizer:
    """The tokenizer of a GGUF file or a Hugging Face folder."""
    if path.is_dir():
        return tokenizer_of_folder(path)
    return tokenizer_of_gguf(path, read_checkpoint(path).metadata)
