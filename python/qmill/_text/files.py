"""Text and JSON files as people save them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MAX_SETTINGS_BYTES = 1 << 23
"""Of a model's JSON files and chat template, apart from its vocabulary."""
_BLOCK_LENGTH = 1 << 16


def read_blocks(path: Path) -> Iterator[str]:
    """UTF-8, with or without a byte order mark, and with any line endings, a part at a time."""
    with path.open(encoding="utf-8-sig") as file:
        try:
            while block := file.read(_BLOCK_LENGTH):
                if "\0" in block:  # UTF-16 without a byte order mark decodes, wrongly.
                    raise OSError(f"{path} holds zero bytes, so it is not text: save it as UTF-8")
                yield block
        except UnicodeDecodeError as error:
            raise OSError(f"{path} is not UTF-8 ({error.reason}): save it as UTF-8") from None


def read_text(path: Path) -> str:
    return "".join(read_blocks(path))


def read_model_file(path: Path, max_bytes: int = MAX_SETTINGS_BYTES) -> str | None:
    """A text file that came with a model, or None if there is none."""
    if not path.exists() and not path.is_symlink():
        return None
    if path.stat().st_size > max_bytes:  # This also reports a broken link.
        raise OSError(f"{path} has over {max_bytes} bytes")
    if not path.is_file():
        raise OSError(f"{path} is not a regular file")
    text = read_text(path)
    if not text:
        raise OSError(f"{path} is empty; download it again")
    if text.startswith("version https://git-lfs"):
        raise OSError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
    return text


def read_settings(path: Path) -> dict[str, Any]:
    """A model's JSON object. An absent file counts as empty."""
    text = read_model_file(path) or "{}"
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise OSError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise OSError(f"{path} must hold a JSON object")
    return value
