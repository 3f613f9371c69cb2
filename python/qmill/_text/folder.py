"""The tokenizer of a Hugging Face folder."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from qmill._text.files import read_text
from qmill._text.tokenizer import Tokenizer

_TOKEN_NAMES = ("bos_token", "eos_token", "unk_token", "pad_token")


def tokenizer_of_folder(folder: Path) -> Tokenizer:
    backend = _read_backend(folder / "tokenizer.json")
    config = _read_json(folder / "special_tokens_map.json")
    config |= _read_json(folder / "tokenizer_config.json")

    names = {}
    for name in _TOKEN_NAMES:
        token = config.get(name)
        text = token.get("content") if isinstance(token, dict) else token
        if isinstance(text, str):
            names[name] = text

    stop_ids = _stop_ids(folder / "config.json") | _stop_ids(folder / "generation_config.json")
    if "eos_token" in names and (eos := backend.token_to_id(names["eos_token"])) is not None:
        stop_ids.add(eos)

    # The post-processor says what a text starts with, unless the configuration overrules it.
    probe = backend.encode("a")
    bos = probe.ids[0] if probe.special_tokens_mask[:1] == [1] else None
    if config.get("add_bos_token") is False:
        bos = None
    elif config.get("add_bos_token") and "bos_token" in names:
        bos = backend.token_to_id(names["bos_token"])

    return Tokenizer(backend, bos, frozenset(stop_ids), _chat_template(folder, config), names)


def _read_backend(path: Path) -> tokenizers.Tokenizer:
    if not path.exists():
        raise FileNotFoundError(f"{path.parent} has no {path.name}, so it cannot work on text")
    text = read_text(path)
    if text.startswith("version https://git-lfs"):
        raise OSError(f"{path} is a Git LFS pointer: run `git lfs pull` to get the file")
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise OSError(f"{path} is not a tokenizer: {error}") from error
    # These are left over from training, and would silently change a prompt.
    backend.no_truncation()
    backend.no_padding()
    return backend


def _read_json(path: Path) -> dict[str, Any]:
    """An absent file counts as empty."""
    if not path.exists():
        return {}
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise OSError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise OSError(f"{path} must hold a JSON object")
    return value


def _stop_ids(path: Path) -> set[int]:
    value = _read_json(path).get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(token, int) for token in ids):
        raise OSError(
            f"{path}: eos_token_id is {value!r}, and must be an integer or a list of them"
        )
    return set(ids)


def _chat_template(folder: Path, config: dict[str, Any]) -> str | None:
    if (file := folder / "chat_template.jinja").exists():
        return read_text(file)
    template = config.get("chat_template")
    if isinstance(template, list):
        named = {entry.get("name"): entry for entry in template if isinstance(entry, dict)}
        template = named.get("default", {}).get("template", template)
    if template is not None and not isinstance(template, str):
        raise OSError(f"{folder / 'tokenizer_config.json'}: chat_template has no default template")
    return template or None
