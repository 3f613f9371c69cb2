"""Which of a repository's files make up the model that a tag names."""

import fnmatch
import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

_SETTINGS = (
    "config.json",
    "generation_config.json",
    "quantize_config.json",
    "quant_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    *TOKENIZER_FILES,
    *TEMPLATE_FILES,
    "additional_chat_templates/*.jinja",
)
_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")
_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
# What lies beside a model: a vision projector, a draft head, or an importance matrix. A name that
# also holds a quantized type is a model made with such a matrix.
_COMPANION = re.compile(r"mmproj|mtp-|eagle3-|dflash-|dspark-|^(?!.*[Qq]\d_).*imatrix")


def choose_files(repo: str, files: Collection[str], tag: str | None) -> list[str]:
    """A folder's settings and then its weights, or the parts of a GGUF file in order."""
    if tag is None and "config.json" in files:
        shards = sorted(f for f in fnmatch.filter(files, "model*.safetensors") if "/" not in f)
        settings = [f for pattern in _SETTINGS for f in fnmatch.filter(files, pattern)]
        if WEIGHTS_FILE in files:  # The reader prefers it to an index.
            return [*settings, WEIGHTS_FILE]
        if INDEX_FILE in files and shards:
            return [*settings, INDEX_FILE, *shards]

    models = gguf_models(files)
    if not models:
        wanted = (
            f"{tag} GGUF file (quantize at load instead)" if tag else "safetensors or GGUF model"
        )
        raise FileNotFoundError(f"{repo} has no {wanted}")
    if name := choose_gguf(models, tag):
        return models[name]
    wanted = f"{tag} file" if tag else "GGUF file that is a language model"
    raise FileNotFoundError(f"{repo} has no {wanted}; it has {', '.join(models)}")


def gguf_models(files: Iterable[str]) -> dict[str, list[str]]:
    """The parts of each GGUF model that has them all, by its name without a part's number."""
    splits: dict[tuple[str, int], list[str]] = {}
    for file in sorted(files):
        if file.endswith(".gguf"):
            count = int(part[1]) if (part := _PART.search(file)) else 0
            splits.setdefault((_PART.sub("", file), count), []).append(file)
    return {name: parts for (name, count), parts in splits.items() if len(parts) >= count}


def choose_gguf(names: Collection[str], tag: str | None) -> str | None:
    """As in llama.cpp, a tag is a word of the file's name, in either case, or all of that name."""
    if tag is not None and (whole := _PART.sub("", tag)) in names:
        return whole
    models = sorted(name for name in names if not _COMPANION.search(PurePosixPath(name).name))
    for word in [tag] if tag else _DEFAULT_TAGS:
        start = r"(^|[-._/])" + re.escape(_PART.sub("", word).removesuffix(".gguf"))
        for end in (r"\.gguf$", "[-.]"):
            if matches := [name for name in models if re.search(start + end, name, re.IGNORECASE)]:
                return min(matches, key=len)
    return models[0] if models and tag is None else None
