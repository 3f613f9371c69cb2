"""Rotary position embedding."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from qmill._frameworks import Tensor, export_input, framework_of, torch_view
from qmill._native import ffi, kernels, library, resolve_device
from qmill._ops.tracing import traceable
from qmill._options import integer, real
from qmill._records import records

_CONTEXT = "original_max_position_embeddings"

_SETTINGS: dict[str, dict[str, float | None]] = {
    "default": {},
    "linear": {"factor": None},
    "dynamic": {"factor": None, _CONTEXT: None},
    "llama3": {"factor": None, _CONTEXT: None, "low_freq_factor": 1, "high_freq_factor": 4},
    "longrope": {"factor": None, _CONTEXT: None, "short_factor": None, "long_factor": None},
    "yarn": {
        "factor": None,
        _CONTEXT: None,
        "beta_fast": 32,
        "beta_slow": 1,
        "truncate": True,
        "mscale": 0,
        "mscale_all_dim": 0,
    },
}
"""Each scaling's settings and their defaults. Those without one are required."""


class Rope:
    """Turns pair m of a head's first `width` channels by `base ** (-2 * m / width)` a position.

    `scaling` has the keys of a Hugging Face `rope_scaling`: a `rope_type` of linear, dynamic,
    llama3, yarn or longrope, that type's settings, and perhaps an `attention_factor`, which
    replaces the amplitude, or an `attn_factor`, which multiplies it. Dynamic scaling and LongRoPE
    depend on `length`, that of the sequences to come. `pair_factors` divide each pair's frequency
    further, as GGUF's `rope_freqs.weight` does.

    `pairing` is "halves" (NeoX) or "adjacent" (GPT-J). With `sections`, three counts of pairs that
    add up to `width // 2`, a token may have three positions (mRoPE). With `hadamard` the
    rotated channels then pass through a Hadamard transform, which keeps the scores and makes keys
    quantize better.
    """

    _record: object
    _FIELD_TYPES: ClassVar = {
        "frequencies": "Tensor",
        "adjacent": "bool",
        "amplitude": "float",
        "first_section": "int",
        "second_section": "int",
        "hadamard": "bool",
    }

    def __init__(
        self,
        width: int,
        base: float = 10000.0,
        scaling: Mapping[str, Any] | None = None,
        *,
        length: int = 0,
        pair_factors: Sequence[float] | None = None,
        pairing: str = "halves",
        sections: Sequence[int] | None = None,
        hadamard: bool = False,
        device: object = "auto",
    ) -> None:
        if pairing not in ("halves", "adjacent"):
            raise ValueError(f"Rope: unknown pairing {pairing!r}: use halves or adjacent")
        width, length = integer("Rope: width", width), integer("Rope: length", length)
        counts = _section_counts(sections, width // 2)
        if not isinstance(scaling, Mapping | None):
            raise ValueError(f"Rope: scaling is {scaling!r}, and must be a mapping")
        given = {key: value for key, value in (scaling or {}).items() if value is not None}
        attention_factor = given.pop("attention_factor", None)
        attn_factor = real("Rope: attn_factor", given.pop("attn_factor", 1))
        kind, settings, factors = _completed(given, length)
        if pair_factors is not None:
            if kind == "longrope":
                raise ValueError("Rope: pair_factors would replace longrope's own lists")
            factors = pair_factors
        divisors = [real("Rope: a factor", factor) for factor in np.ravel(factors)]
        if width and not divisors and (pair_factors is not None or kind == "longrope"):
            raise ValueError(f"Rope: there are 0 factors for {width // 2} pairs")
        frequencies, amplitude = library().make_rope(
            width,
            real("Rope: base", base),
            kind,
            settings,
            divisors,
            ffi().device(resolve_device(device)),
        )
        amplitude *= attn_factor
        if attention_factor is not None:
            amplitude = real("Rope: attention_factor", attention_factor)
        scalars = (pairing == "adjacent", amplitude, *counts[:2], bool(hadamard))
        self._record = ffi().Array(self._over(frequencies, *scalars)._record)
        self._fields = (torch_view(frequencies), *scalars)

    @classmethod
    def _over(cls, *fields: Any) -> "Rope":
        """From another's `_fields`, which are those of its `_record` as Torch sees them."""
        rope = cls.__new__(cls)
        rope._fields = fields
        rope._record = records.Rope(**dict(zip(cls._FIELD_TYPES, fields, strict=True)))
        return rope

    @traceable("rotate")
    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        """Rotates `x` [tokens, heads, head_dim] to int32 `positions` [tokens] or [tokens, 3]."""
        framework = framework_of("Rope: x", x)
        y = framework.empty(x, x.shape, None)
        source = export_input("Rope: x", x)
        kernels().rotate(source, y, export_input("Rope: positions", positions), self._record)
        return framework.result(x, y)


def _section_counts(sections: Sequence[int] | None, pairs: int) -> list[int]:
    if sections is None:
        return [0, 0, 0]
    counts = [integer("Rope: a section", count) for count in np.ravel(sections)]
    if len(counts) != 3 or sum(counts) != pairs or min(counts) < 0:
        raise ValueError(f"Rope: sections is {sections}, not three counts of {pairs} pairs")
    return counts


def _completed(given: dict[str, Any], length: int) -> tuple[str, dict[str, float], Any]:
    """A scaling's type, all its settings, and any divisor of each pair's frequency."""
    kind = str(given.pop("rope_type", given.pop("type", "default")))
    if kind not in _SETTINGS:
        raise ValueError(f"Rope: unknown rope_type {kind!r}: use {', '.join(_SETTINGS)}")
    if unknown := given.keys() - _SETTINGS[kind].keys():
        raise ValueError(f"Rope: {kind} scaling has no setting {min(unknown)!r}")
    settings: dict[str, Any] = _SETTINGS[kind] | given
    if missing := [key for key, value in settings.items() if value is None]:
        raise ValueError(f"Rope: {kind} scaling needs {' and '.join(missing)}")
    short, long = settings.pop("short_factor", []), settings.pop("long_factor", [])
    numbers = {"length": float(length)} | {
        key: float(bool(value)) if key == "truncate" else real(f"Rope: {key}", value)
        for key, value in settings.items()
    }
    return kind, numbers, long if length > numbers.get(_CONTEXT, 0) else short


def rope_record(op: str, rope: Rope | None) -> object:
    if rope is not None and not isinstance(rope, Rope):
        raise ValueError(f"{op}: rope is a {type(rope).__name__}, and must be a qmill.Rope")
    return None if rope is None else rope._record
