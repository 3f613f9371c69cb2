"""Finds a model: on disk, or on the Hugging Face hub through its shared cache."""

import os
import re
from pathlib import Path

_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
_NAME = re.compile(rf"{_REPO}(:(?P<tag>.+))?", re.ASCII)
_ADDRESS = re.compile(
    rf"(https://)?(hf|huggingface)\.co/{_REPO}"
    r"(/|/tree/main|(:|/blob/main/|/resolve/main/)(?P<tag>[^?]+)(\?.*)?)?",
    re.ASCII,
)


def locate(
    model: str | os.PathLike[str],
    file: str | None = None,
    *,
    offline: bool = False,
    token: str | None = None,
) -> Path:
    """The GGUF file or folder that a path, `org/repo` or `org/repo:TAG` stands for.

    `file` names a GGUF file of that repository, in place of the tag.
    """
    text = os.fspath(model)
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (Path's own raises for an unknown user)
    if text and file is None and path.exists():
        # The folder holds the configuration and the vocabulary.
        return path.parent if path.name == "model.safetensors" else path

    name = _ADDRESS.fullmatch(text)
    if not name and (file or ":" in text or path.suffix not in {".gguf", ".safetensors"}):
        name = _NAME.fullmatch(text)
    if not name or not isinstance(model, str):
        fault = "a file is chosen only from a hub repository" if file else "no such file or folder"
        raise FileNotFoundError(f"{text or 'an empty name'}: {fault}")

    from qmill._hub.download import fetch  # The hub's client is slow to import.

    tag = file or name["tag"]
    return fetch(name["repo"], None if tag == "latest" else tag, offline, token)
