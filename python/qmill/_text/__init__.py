"""Between text and token ids."""

from collections.abc import Callable
from pathlib import Path

from qmill._checkpoint import read_checkpoint
from qmill._text.decoding import Decoder
from qmill._text.folder import tokenizer_of_folder
from qmill._text.gguf import tokenizer_of_gguf
from qmill._text.tokenizer import Tokenizer

__all__ = ["Decoder", "Tokenizer", "load_optional_tokenizer", "load_tokenizer"]


def load_tokenizer(path: Path) -> Tokenizer:
    """The tokenizer of a GGUF file or a Hugging Face folder. It needs no file once it is loaded."""
    if path.is_dir():
        return tokenizer_of_folder(path)
    return tokenizer_of_gguf(path, read_checkpoint(path))


def load_optional_tokenizer(path: Path) -> Callable[[], Tokenizer]:
    """Reads the files now. The result returns their tokenizer, or raises why there is none."""
    try:
        tokenizer = load_tokenizer(path)
    except (OSError, ValueError) as error:
        kind, message = type(error), str(error)  # The traceback would keep the vocabulary alive.

        def refuse() -> Tokenizer:
            raise kind(message)

        return refuse
    return lambda: tokenizer
