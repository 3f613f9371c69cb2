"""How a model is loaded, and how its tokens are chosen. The library takes each field by name."""

import math
import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

DEFAULT_KEEP = 4
"""The tokens that a context shift keeps: models park their spare attention on the first few."""
KV_TYPES = ("f16", "bf16", "int8", "fp8", "nvfp4")
ACTIVATION_TYPES = ("f16", "native", "int8")
"""In the order of the library's `Precision`."""
DEFAULT_CHUNK = 2048
PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
SPEC_TYPES = ("auto", "none", "ngram-simple", "draft-simple", "draft-mtp")
"""llama.cpp's names for the drafters, in the order of the library's `DrafterType`."""

_MOST_PENALTY = 1e6


def whole_number(name: str, value: object, least: int, most: int = 2**31 - 1) -> int:
    if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise ValueError(f"{name} is {value!r}, and must be a whole number from {least} to {most}")
    return int(value)


def _number(name: str, value: object, least: float, most: float) -> None:
    if not isinstance(value, numbers.Real) or not least <= float(value) <= most:
        raise ValueError(f"{name} is {value!r}, and must be from {least:g} to {most:g}")


@dataclass(frozen=True)
class Sampling:
    """The defaults are llama.cpp's. Without a seed, each request draws its own."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    seed: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    penalty_window: int = 0
    """If positive, the penalties count only the last so many tokens."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        whole_number("top_k", self.top_k, 0)
        if self.seed is not None:
            whole_number("seed", self.seed, 0, 2**63 - 1)
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature is {self.temperature}, and must be 0 or more")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p is {self.top_p}, and must be above 0 and at most 1")
        _number("min_p", self.min_p, 0, 1)
        _number("repetition_penalty", self.repetition_penalty, 1 / _MOST_PENALTY, _MOST_PENALTY)
        _number("presence_penalty", self.presence_penalty, -_MOST_PENALTY, _MOST_PENALTY)
        _number("frequency_penalty", self.frequency_penalty, -_MOST_PENALTY, _MOST_PENALTY)
        whole_number("penalty_window", self.penalty_window, 0)
        for token, bias in self.logit_bias.items():
            whole_number("a token of logit_bias", token, 0)
            _number(f"logit_bias[{token}]", bias, -math.inf, _MOST_PENALTY)

    def overridden(self, values: Mapping[str, Any]) -> "Sampling":
        """Reads each setting's special values as llama.cpp does."""
        values = dict(values)
        if values.get("top_k") == -1:
            values["top_k"] = 0
        if values.get("top_p") == 0:  # It leaves the likeliest token.
            values |= {"top_p": 1.0, "top_k": 1}
        if values.get("penalty_window") == 0:
            values |= {name: getattr(Sampling, name) for name in PENALTIES}
        elif values.get("penalty_window") == -1:
            values["penalty_window"] = 0
        return replace(self, **values)


@dataclass(frozen=True)
class LoadOptions:
    device: str = "auto"
    quant: str | None = None
    lora: str | os.PathLike[str] | None = None
    kv_type: str = "f16"
    context: int | None = None
    chunk: int = DEFAULT_CHUNK
    sequences: int | None = None
    """The most requests that run at once. With a number, each gets its whole context as far as
    memory allows. Without, they share a modest pool."""
    threads: int | None = None
    cache_tokens: int | None = None
    """Sets the size of that pool."""
    fill_memory: bool = False
    """In place of a modest pool, takes what fits."""
    activations: str = "auto"
    gpu_layers: int | None = None
    cpu_expert_layers: int | None = None
    tensor_split: Sequence[float] | None = None
    spec_type: str = "auto"
    """These are the fields of `Speculation` in include/qmill/model.h."""
    draft_model: str | os.PathLike[str] | None = None
    max_drafts: int | None = None
    fixed_drafts: bool = False
    synthetic_length: float | None = None

    def __post_init__(self) -> None:
        if self.lora is not None and not os.fspath(self.lora):
            raise ValueError("lora is empty, and must be an adapter's folder or GGUF file")
        if self.kv_type not in KV_TYPES:
            raise ValueError(f"unknown KV cache type {self.kv_type!r}: use {', '.join(KV_TYPES)}")
        if self.activations not in (choices := ("auto", *ACTIVATION_TYPES)):
            raise ValueError(
                f"activations is {self.activations!r}, and must be {' or '.join(choices)}"
            )
        whole_number("chunk", self.chunk, 1)
        for name in ("context", "sequences", "cache_tokens", "gpu_layers"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), 1)
        if self.tensor_split is not None and (
            not len(self.tensor_split)
            or not all(isinstance(share, numbers.Real) for share in self.tensor_split)
        ):
            raise ValueError(
                f"tensor_split is {self.tensor_split!r}, and must be numbers, such as (3, 1)"
            )
        if self.threads is not None:
            whole_number("threads", self.threads, 0, 4096)
        if self.spec_type not in SPEC_TYPES:
            raise ValueError(f"unknown spec_type {self.spec_type!r}: use {', '.join(SPEC_TYPES)}")
        for name in ("max_drafts", "cpu_expert_layers"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), 0)
