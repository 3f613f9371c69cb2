"""The tokenizer of a Hugging Face folder."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from qmill._printable import printable
from qmill._text.files import read_model_file, read_settings
from qmill._text.markers import TAG_SHAPE
from qmill._text.stop_ids import read_stop_ids
from qmill._text.tokenizer import Tokenizer

_MAX_VOCABULARY_BYTES = 1 << 27
_MAX_MISSING_IDS = 1 << 16
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

_AddedTokens = dict[int, dict[str, Any]]


def tokenizer_of_folder(folder: Path) -> Tokenizer:
    config = read_settings(folder / "special_tokens_map.json")
    config |= read_settings(folder / "tokenizer_config.json")
    backend = _read_backend(folder / "tokenizer.json", _stated_tokens(folder, config))
    names = {
        name: text
        for name, token in config.items()
        if name.endswith("_token") and (text := _text_of(token))
    }
    _add_named_tokens(backend, [*names.values(), *_extra_special_tokens(config)])

    # The post-processor says what a text starts with, unless the configuration overrules it.
    probe = backend.encode("a")
    bos = probe.ids[0] if probe.special_tokens_mask[:1] == [1] else None
    add_bos = config.get("add_bos_token")
    if str(read_settings(folder / "config.json").get("model_type")).startswith("gemma4"):
        add_bos = True  # It was trained with BOS, which many of its folders leave to the template.
    if add_bos is False:
        bos = None
    elif add_bos and "bos_token" in names:
        bos = backend.token_to_id(names["bos_token"])
        if bos is None:
            raise OSError(f"{folder}: bos_token {names['bos_token']!r} is not in tokenizer.json")

    templates = _chat_templates(folder, config)
    return Tokenizer(
        backend,
        bos_id=bos,
        stop_ids=read_stop_ids(folder),
        chat_template=templates.get("default"),
        token_names=names,
        tool_template=templates.get("tool_use"),
    )


def _text_of(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _stated_tokens(folder: Path, config: dict[str, Any]) -> _AddedTokens:
    """The added tokens that the files beside tokenizer.json state."""
    listed = config.get("added_tokens_decoder")
    name = "added_tokens.json" if listed is None else "tokenizer_config.json"
    if listed is None:
        older = read_settings(folder / name)
        listed = {str(index): {"content": text} for text, index in older.items()}
    if not isinstance(listed, dict) or not all(
        index.isdecimal() and isinstance(token, dict) and isinstance(token.get("content"), str)
        for index, token in listed.items()
    ):
        raise OSError(f"{folder / name} must give each added token an id and a text")
    return {int(index): token for index, token in listed.items()}


def _read_backend(path: Path, stated: _AddedTokens) -> tokenizers.Tokenizer:
    text = read_model_file(path, _MAX_VOCABULARY_BYTES)
    if text is None:
        raise FileNotFoundError(f"{path.parent} has no {path.name}, so it cannot work on text")
    try:
        backend = tokenizers.Tokenizer.from_str(text)
        if changes := _differences(backend, stated):
            backend = tokenizers.Tokenizer.from_str(_with_tokens(text, backend, changes))
        backend.encode("a")  # Some faults show only now.
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise OSError(f"{path} is not a tokenizer: {printable(error)}") from None
    # These are left over from training, and would silently change a prompt.
    backend.no_truncation()
    backend.no_padding()
    return backend


def _differences(backend: tokenizers.Tokenizer, stated: _AddedTokens) -> _AddedTokens:
    """The entries that tokenizer.json lacks. A token that it gives another id keeps that id."""
    added = backend.get_added_tokens_decoder()
    changes = {}
    for index, token in stated.items():
        if backend.token_to_id(token["content"]) in (None, index):
            old = {key: getattr(added.get(index), key, None) for key in ("content", *_FLAGS)}
            same = old["content"] == token["content"]
            new = {key: token.get(key, same and value) for key, value in old.items()}
            if new != old:
                changes[index] = new
    return changes


def _with_tokens(text: str, backend: tokenizers.Tokenizer, changes: _AddedTokens) -> str:
    saved = json.loads(text)
    vocabulary = saved["model"]["vocab"]
    for index, token in changes.items():  # Fine-tuners rename tokens that were kept in reserve.
        if isinstance(vocabulary, dict) and (name := backend.model.id_to_token(index)):
            vocabulary[token["content"]] = vocabulary.pop(name)

    # `tokenizers` numbers new tokens one after another, so any gap must be filled.
    new_ids = range(len(vocabulary), max(changes) + 1)
    if len(new_ids) > len(changes) + _MAX_MISSING_IDS:
        raise ValueError(f"the added token {max(changes)} lies far past its vocabulary")
    filler = dict.fromkeys(_FLAGS, False) | {"special": True}
    added = {index: filler | {"content": f"<|missing {index}|>"} for index in new_ids}
    added |= {token["id"]: token for token in saved.get("added_tokens", [])} | changes
    saved["added_tokens"] = [added[index] | {"id": index} for index in sorted(added)]
    return json.dumps(saved)


def _extra_special_tokens(config: dict[str, Any]) -> list[str]:
    tokens: list[object] = []
    for key in ("additional_special_tokens", "extra_special_tokens"):
        listed = config.get(key)
        if isinstance(listed, list | dict):
            tokens += listed.values() if isinstance(listed, dict) else listed
    return list(filter(None, map(_text_of, tokens)))


def _add_named_tokens(backend: tokenizers.Tokenizer, texts: list[str]) -> None:
    """A tag that the configuration names as special is matched whole, as in transformers."""
    added = backend.get_added_tokens_decoder()
    known = {text: index for text in texts if (index := backend.token_to_id(text)) is not None}
    unmatched = [text for text, index in known.items() if index not in added]
    if tags := list(filter(TAG_SHAPE.fullmatch, unmatched)):
        backend.add_special_tokens(tags)


def _chat_templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    """By name. As in transformers, a file of its own overrules the configuration."""
    source = folder / "tokenizer_config.json"
    stated = read_model_file(folder / "chat_template.jinja") or config.get("chat_template")
    if not stated:  # Models that also take images keep it here.
        source = folder / "chat_template.json"
        stated = read_settings(source).get("chat_template")
        if not stated and source.exists():
            raise OSError(f"{source} has no chat_template")
    if not stated:
        return {}

    if isinstance(stated, list):
        stated = {str(e.get("name")): e.get("template") for e in stated if isinstance(e, dict)}
    templates = stated if isinstance(stated, dict) else {"default": stated}
    if for_tools := read_model_file(folder / "additional_chat_templates/tool_use.jinja"):
        templates["tool_use"] = for_tools
    if not isinstance(templates.get("default"), str):
        raise OSError(f"{source}: chat_template has no default template")
    return {name: text for name, text in templates.items() if isinstance(text, str)}
