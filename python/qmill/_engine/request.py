"""What goes to the engine and what comes back. include/qmill/engine.h describes the fields."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import numpy.typing as npt

from qmill._engine.options import Sampling, whole_number
from qmill._native import OutOfMemoryError
from qmill._records import records

Mask = Callable[[int | None, npt.NDArray[np.int32]], None]
"""Is given the token drawn last, and clears the bit of each token that may not come next."""

_PROMPT_OUTPUTS = (None, "logprobs", "logits")


def token_array(ids: npt.ArrayLike, vocab_size: int) -> npt.NDArray[np.int32]:
    array = np.asarray(ids)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(
            f"ids is {array.dtype} {list(array.shape)}, and must be a list of integers"
        )
    if (outside := array[(array < 0) | (array >= vocab_size)]).size:
        raise ValueError(f"token id {outside[0]} is outside the vocabulary of {vocab_size}")
    return array.astype(np.int32)


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int] | npt.NDArray[np.integer[Any]]
    max_tokens: int | None = None
    sampling: Sampling = field(default_factory=Sampling)
    ignore_eos: bool = False
    stop_ids: Sequence[int] = ()
    keep: int | None = None
    logprobs: int | None = None
    prompt_output: Literal["logprobs", "logits"] | None = None
    scored_from: int = 0
    mask: Mask | None = None
    use_cache: bool = True
    cache_partition: int = 0

    def to_record(self, vocab_size: int) -> Any:
        fields = vars(self) | vars(self.sampling)
        del fields["sampling"]
        for name in ("max_tokens", "keep", "logprobs", "scored_from"):
            if fields[name] is not None:
                fields[name] = whole_number(
                    name, fields[name], 0, 2**63 - 1 if name == "max_tokens" else 2**31 - 1
                )
        fields["prompt"] = token_array(self.prompt, vocab_size)
        fields["stop_ids"] = token_array(self.stop_ids, vocab_size) if self.stop_ids else None
        fields["prompt_output"] = _PROMPT_OUTPUTS.index(self.prompt_output)
        bias = self.sampling.logit_bias
        fields["logit_bias"] = np.array(list(bias.items()), np.float64) if bias else None
        if self.sampling.seed is None:
            fields["seed"] = secrets.randbits(63)
        if self.mask is not None:
            fields["mask_bits"] = np.empty(-(-vocab_size // 32), np.int32)
            fields["mask"] = _filler(self.mask, fields["mask_bits"])
        return records.Request(**fields)


def _filler(mask: Mask, bits: npt.NDArray[np.int32]) -> Callable[[int | None], str | None]:
    def fill(last: int | None) -> str | None:
        bits.fill(-1)
        try:
            mask(last, bits)
        except Exception as error:  # It becomes the request's error.
            return str(error) or type(error).__name__
        return None

    return fill


class Logprobs(NamedTuple):
    """A token's log-probability, and the likeliest tokens at its place with theirs."""

    logprob: float
    top: list[tuple[int, float]]


@dataclass(slots=True)
class Update:
    request: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    cached_tokens: int = 0
    finish: Literal["stop", "length", "context", "cancelled", "error"] | None = None
    error: str = ""
    prompt_seconds: float = 0
    answer_seconds: float = 0
    logit_count: int = 0
    out_of_memory: bool = False
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Update":
        update = cls(*fields)
        for entries in (update.logprobs, update.prompt_logprobs):
            entries[:] = [Logprobs(own, [(i, p) for i, p in top]) for own, top in entries]
        return update

    def raise_if_failed(self) -> None:
        if self.out_of_memory:
            raise OutOfMemoryError(self.error)
        if self.finish in ("error", "cancelled"):
            raise RuntimeError(self.error or "the request was cancelled, or its model was closed")
