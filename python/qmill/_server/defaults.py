"""The sampling that a request gets where it sets none."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qmill._checkpoint import read_checkpoint
from qmill._engine import PENALTIES, Sampling
from qmill._text.files import read_settings

_GGUF_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
    "penalty_window": "penalty_last_n",
}
_SHOWN = ("temperature", "top_k", "top_p", "min_p")


def default_sampling(path: Path, flags: Mapping[str, Any]) -> tuple[Sampling, str]:
    """Flags override what the checkpoint recommends. The text says where each value is from."""
    recommended = _of_folder(path) if path.is_dir() else _of_gguf(path)
    recommended = {name: value for name, value in recommended.items() if name not in flags}
    try:
        sampling = Sampling().overridden(recommended)
    except (ValueError, TypeError) as error:
        raise OSError(f"{path} recommends impossible sampling: {error}") from None
    sampling = sampling.overridden(flags)

    rest = {name: getattr(sampling, name) for name in _SHOWN if name not in {*flags, *recommended}}
    sources = {"from flags": flags, "from the checkpoint": recommended, "by default": rest}
    return sampling, "; ".join(
        ", ".join(f"{name} {_shown(value)}" for name, value in values.items()) + f" {source}"
        for source, values in sources.items()
        if values
    )


def _shown(value: object) -> object:
    return round(value, 6) if isinstance(value, float) else value  # GGUF holds 32-bit floats.


def _of_folder(folder: Path) -> dict[str, Any]:
    config = read_settings(folder / "generation_config.json")
    values = {name: config[name] for name in (*_SHOWN, *PENALTIES) if config.get(name) is not None}
    return values | ({"temperature": 0.0} if config.get("do_sample") is False else {})


def _of_gguf(path: Path) -> dict[str, Any]:
    metadata = read_checkpoint(path).metadata
    keys = {name: f"general.sampling.{key}" for name, key in _GGUF_KEYS.items()}
    return {name: metadata[key] for name, key in keys.items() if key in metadata}
