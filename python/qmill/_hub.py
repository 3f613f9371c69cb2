"""Finds a model: on disk, or on the Hugging Face hub through its shared cache."""

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(:(?P<tag>[\w.-]+))?", re.ASCII)
_PART = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")
_DEFAULT_TAG = "Q4_K_M"
_FOLDER_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "model*.safetensors",
    "model.safetensors.index.json",
]


def locate(model: str | os.PathLike[str]) -> Path:
    """The GGUF file or folder that a path, `org/repo` or `org/repo:Q4_K_M` stands for."""
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (Path's own raises for an unknown user)
    if os.fspath(model) and path.exists():
        # The folder holds the configuration and the vocabulary.
        return path.parent if path.name == "model.safetensors" else path
    name = _HUB_NAME.fullmatch(model) if isinstance(model, str) else None
    if not name or path.suffix in {".gguf", ".safetensors"}:
        raise FileNotFoundError(f"{os.fspath(model) or 'an empty name'}: no such file or folder")
    return _download(name["repo"], name["tag"])


def choose_files(repo: str, files: Sequence[str], tag: str | None) -> list[str]:
    """Which of a repository's files make up the model."""
    folder = [f for f in files if "/" not in f and any(fnmatchcase(f, p) for p in _FOLDER_FILES)]
    if tag is None and "config.json" in folder and any(f.endswith(".safetensors") for f in folder):
        return folder

    models: dict[str, list[str]] = {}
    for file in sorted(files):
        if file.endswith(".gguf") and "mmproj" not in file:
            models.setdefault(_PART.sub("", file), []).append(file)
    if not models:
        wanted = (
            f"{tag} GGUF file (quantize at load instead)" if tag else "safetensors or GGUF model"
        )
        raise FileNotFoundError(f"{repo} has no {wanted}")
    if tag is None and len(models) == 1:
        return next(iter(models.values()))

    tag = tag or _DEFAULT_TAG
    ending = re.compile(rf"(^|[-._/]){re.escape(tag.removesuffix('.gguf'))}\.gguf$", re.IGNORECASE)
    matches = [name for name in models if ending.search(name)]
    if not matches:
        raise FileNotFoundError(f"{repo} has no {tag} file; it has {', '.join(models)}")
    return models[min(matches, key=len)]


def _download(repo: str, tag: str | None) -> Path:
    import huggingface_hub as hub

    try:
        listing = hub.list_repo_files(repo)
    except Exception as error:  # Its HTTP client, whose errors these are, changes by version.
        folder = _cached_snapshot(repo)
        if folder is None:
            raise FileNotFoundError(f"{repo} is not a file or folder, {_reason(error)}") from error
        cached = [file.relative_to(folder).as_posix() for file in folder.rglob("*")]
        files = choose_files(f"the hub cannot be reached, and the cached {repo}", cached, tag)
    else:
        files = choose_files(repo, listing, tag)
        try:
            folder = Path(hub.snapshot_download(repo, allow_patterns=files))
        except Exception as error:
            raise OSError(f"cannot download {repo}: {_first_line(error)}") from error
    return folder / files[0] if files[0].endswith(".gguf") else folder


def _cached_snapshot(repo: str) -> Path | None:
    import huggingface_hub as hub

    try:
        # Asking for no file finds the snapshot, however few of them it holds.
        return Path(hub.snapshot_download(repo, allow_patterns=[], local_files_only=True))
    except (OSError, ValueError):
        return None


def _reason(error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in {401, 403, 404}:
        return f"and the hub has no such model, or needs `hf auth login` for it (HTTP {status})"
    return f"and the hub cannot be reached: {_first_line(error)}"


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
