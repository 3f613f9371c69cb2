"""Rotary position embedding."""

from collections.abc import Mapping, Sequence
from typing import Any

from qmill._frameworks import Tensor, export_strided, framework_of
from qmill._native import ffi, library, resolve_device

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
    llama3, yarn or longrope, that type's settings, and perhaps an `attention_factor`. Dynamic
    scaling and LongRoPE depend on `length`, that of the sequences to come.

    `pairing` is "halves" (NeoX) or "adjacent" (GPT-J). With `sections`, three counts of pairs that
    add up to `width // 2`, a token may have three positions (mRoPE).
    """

    def __init__(
        self,
        width: int,
        base: float = 10000.0,
        scaling: Mapping[str, Any] | None = None,
        *,
        length: int = 0,
        pairing: str = "halves",
        sections: Sequence[int] | None = None,
        device: object = "auto",
    ) -> None:
        if pairing not in ("halves", "adjacent"):
            raise ValueError(f"Rope: unknown pairing {pairing!r}: use halves or adjacent")
        if sections is not None and (len(sections) != 3 or sum(sections) != width // 2):
            raise ValueError(
                f"Rope: sections is {sections}, not three counts of {width // 2} pairs"
            )
        given = {key: value for key, value in (scaling or {}).items() if value is not None}
        attention_factor = given.pop("attention_factor", None)
        kind, settings = _completed(given)
        factors = []
        if kind == "longrope":
            short, long = settings.pop("short_factor"), settings.pop("long_factor")
            factors = long if length > settings[_CONTEXT] else short
        frequencies, amplitude = library().make_rope(
            width,
            float(base),
            kind,
            {key: float(value) for key, value in (*settings.items(), ("length", length))},
            [float(factor) for factor in factors],
            ffi().device(resolve_device(device)),
        )
        amplitude = amplitude if attention_factor is None else float(attention_factor)
        self._arguments = [frequencies, pairing == "adjacent", amplitude, *(sections or (0, 0))[:2]]

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        """Rotates `x` [tokens, heads, head_dim] to int32 `positions` [tokens] or [tokens, 3]."""
        framework = framework_of("Rope: x", x)
        y = framework.empty(x, x.shape, None)
        source = export_strided("Rope: x", x)
        library().rotate(source, y, export_strided("Rope: positions", positions), self._arguments)
        return framework.result(x, y)


def _completed(given: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """A scaling's type, and all its settings."""
    kind = given.pop("rope_type", given.pop("type", "default"))
    if kind not in _SETTINGS:
        raise ValueError(f"Rope: unknown rope_type {kind!r}: use {', '.join(_SETTINGS)}")
    if unknown := given.keys() - _SETTINGS[kind].keys():
        raise ValueError(f"Rope: {kind} scaling has no setting {min(unknown)!r}")
    settings = _SETTINGS[kind] | given
    if missing := [key for key, value in settings.items() if value is None]:
        raise ValueError(f"Rope: {kind} scaling needs {' and '.join(missing)}")
    return kind, settings


def rope_arguments(op: str, rope: Rope | None) -> list[object]:
    if rope is not None and not isinstance(rope, Rope):
        raise ValueError(f"{op}: rope is a {type(rope).__name__}, and must be a qmill.Rope")
    return [] if rope is None else rope._arguments
