"""The tokenizer of a Hugging Face folder."""

from pathlib import Path
from typing import Any

import tokenizers

from qmill._printable import printable
from qmill._text.files import read_model_file, read_settings
from qmill._text.tokenizer import Tokenizer

_MAX_VOCABULARY_BYTES = 1 << 27
_TOKEN_NAMES = ("bos_token", "eos_token", "unk_token", "pad_token")


def tokenizer_of_folder(folder: Path) -> Tokenizer:
    backend = _read_backend(folder / "tokenizer.json")
    config = read_settings(folder / "special_tokens_map.json")
    config |= read_settings(folder / "tokenizer_config.json")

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
        if bos is None:
            raise OSError(f"{folder}: bos_token {names['bos_token']!r} is not in tokenizer.json")

    return Tokenizer(backend, bos, frozenset(stop_ids), _chat_template(folder, config), names)


def _read_backend(path: Path) -> tokenizers.Tokenizer:
    text = read_model_file(path, _MAX_VOCABULARY_BYTES)
    if text is None:
        raise FileNotFoundError(f"{path.parent} has no {path.name}, so it cannot work on text")
    try:
        backend = tokenizers.Tokenizer.from_str(text)
        backend.encode("a")  # Some faults show only now.
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise OSError(f"{path} is not a tokenizer: {printable(error)}") from None
    # These are left over from training, and would silently change a prompt.
    backend.no_truncation()
    backend.no_padding()
    return backend


def _stop_ids(path: Path) -> set[int]:
    value = read_settings(path).get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token) is int for token in ids):
        raise OSError(
            f"{path}: eos_token_id is {value!r}, and must be an integer or a list of them"
        )
    return set(ids)


def _chat_template(folder: Path, config: dict[str, Any]) -> str | None:
    if text := read_model_file(folder / "chat_template.jinja"):
        return text
    template = config.get("chat_template")
    if isinstance(template, list):
        named = {str(entry.get("name")): entry for entry in template if isinstance(entry, dict)}
        template = named.get("default", {}).get("template", template)
    if template is not None and not isinstance(template, str):
        raise OSError(f"{folder / 'tokenizer_config.json'}: chat_template has no default template")
    return template or None
