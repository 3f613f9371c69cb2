"""Text files as people save them."""

from pathlib import Path


def read_text(path: Path) -> str:
    """UTF-8, with or without a byte order mark, and with any line endings."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise OSError(f"{path} is not UTF-8 at byte {error.start}: save it as UTF-8") from None
    if "\0" in text:  # UTF-16 without a byte order mark decodes, wrongly.
        raise OSError(f"{path} holds zero bytes, so it is not text: save it as UTF-8")
    return text
