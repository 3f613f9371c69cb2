"""The C++ engine, which works on token ids."""

import contextlib
import math
import numbers
import os
import secrets
import sys
import threading
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import numpy.typing as npt

from qmill._native import ffi, library, resolve_device

DEFAULT_KEEP = 4
"""The tokens that a context shift keeps: models park their spare attention on the first few."""
KV_TYPES = ("f16", "bf16", "int8", "fp8", "nvfp4")
DEFAULT_CHUNK = 2048

# Python sees Ctrl-C only between steps, and a whole chunk can take a CPU minutes.
_CPU_STEP_TOKENS = 256
_INT32_MAX = 2**31 - 1

Batch = Sequence[Sequence[int]]
"""Token ids for sequences 0, 1 and so on. No ids stand for the sequence's own last sample."""


def _count(name: str, value: object, least: int, most: int = _INT32_MAX) -> int:
    if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise ValueError(f"{name} is {value!r}, and must be a whole number from {least} to {most}")
    return int(value)


@dataclass(frozen=True)
class Sampling:
    """The defaults are llama.cpp's. Without a seed, each generation draws its own."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    seed: int | None = None

    def __post_init__(self) -> None:
        _count("top_k", self.top_k, 0)
        if self.seed is not None:
            _count("seed", self.seed, 0, 2**63 - 1)
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature is {self.temperature}, and must be 0 or more")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p is {self.top_p}, and must be above 0 and at most 1")
        if not 0 <= self.min_p <= 1:
            raise ValueError(f"min_p is {self.min_p}, and must be from 0 to 1")


@dataclass(frozen=True)
class LoadOptions:
    device: str = "auto"
    quant: str | None = None
    lora: str | os.PathLike[str] | None = None
    kv_type: str = "f16"
    context: int | None = None
    chunk: int = DEFAULT_CHUNK
    sequences: int = 1
    threads: int = 0

    def __post_init__(self) -> None:
        if self.lora is not None and not os.fspath(self.lora):
            raise ValueError("lora is empty, and must be an adapter's folder")
        if self.kv_type not in KV_TYPES:
            raise ValueError(f"unknown KV cache type {self.kv_type!r}: use {', '.join(KV_TYPES)}")
        if self.context is not None:
            _count("context", self.context, 1)
        _count("chunk", self.chunk, 1)
        _count("sequences", self.sequences, 1)
        _count("threads", self.threads, 0, 4096)


class Engine:
    """A loaded model. `logits` and `generate` use sequence 0, and each ends the one before it."""

    def __init__(
        self,
        path: Path,
        options: LoadOptions,
        progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> None:
        self.device = resolve_device(options.device)
        self._library = library()
        self._model = self._library.model_load(
            os.fsencode(path),
            ffi().device(self.device),
            options.quant,
            os.path.expanduser(os.fsencode(options.lora or "")),  # noqa: PTH111
            options.kv_type,
            options.context or 0,
            options.chunk,
            options.sequences,
            options.threads,
            progress,
        )
        info = self._library.model_info(self._model)
        self.vocab_size: int = info["vocab_size"]
        self.context: int = info["context"]
        self.recurrent: bool = info["recurrent"]
        self.parameters: int = info["parameters"]
        self.weight_bytes: int = info["weight_bytes"]
        self.cache_bytes: int = info["cache_bytes"]
        self._step_tokens: int = info["chunk"]
        if self.device == "cpu":
            self._step_tokens = min(self._step_tokens, _CPU_STEP_TOKENS)

        self._lock = threading.Lock()  # The library runs without the GIL.
        self._owner = object()  # Stands for the call that sequence 0 now belongs to.
        self._held: list[int] = []  # Sequence 0 is known to start with these.

    def submit(self, batch: Batch) -> None:
        """Starts a step, which appends `batch` and samples a token for each of its sequences."""
        self._library.model_submit(self._model, batch)

    def collect(self) -> list[int]:
        """Waits for the oldest step that was submitted, and returns its samples."""
        return list(self._library.model_collect(self._model))

    def truncate(self, sequence: int, length: int) -> None:
        self._library.model_truncate(self._model, sequence, length)

    def last_logits(self, batch: Batch) -> npt.NDArray[np.float32]:
        """Appends `batch`, and returns the logits after each of its sequences."""
        out = np.empty((len(batch), self.vocab_size), np.float32)
        self._library.model_logits(self._model, batch, False, out)
        return out

    def logits(self, ids: npt.ArrayLike, first: int = 0) -> npt.NDArray[np.float32]:
        """The logits after each of `ids[first:]`, from an empty state."""
        tokens = self.checked(ids)
        out = np.empty((len(tokens) - first, self.vocab_size), np.float32)
        with self._lock:
            self._take_over(keep=0)
            for _, piece in self._steps(tokens[:first]):
                self.last_logits([piece])
            for start, piece in self._steps(tokens[first:]):
                rows = out[start : start + len(piece)]
                self._library.model_logits(self._model, [piece], True, rows)
        return out

    def generate(
        self,
        ids: npt.ArrayLike,
        max_tokens: int | None,
        sampling: Sampling,
        stop: Container[int] = (),
        reuse: bool = False,
        sinks: int | None = None,
    ) -> Iterator[int]:
        """Yields tokens up to one in `stop`, `max_tokens` or the context's end.

        With `reuse`, what the prompt shares with the last generation is not computed again, which
        may change the rounding. With `sinks`, a full context keeps that many tokens at its start,
        drops the older half of the rest, and goes on.
        """
        prompt = self.checked(ids)
        if not prompt:
            raise ValueError("the prompt is empty")
        count = self.context - len(prompt) + 1  # The last token is never fed back.
        if sinks is not None:
            if self.recurrent:
                raise ValueError(
                    "a recurrent model needs no context shift: give it a longer context"
                )
            if not 0 <= sinks <= self.context - 2:
                raise ValueError(
                    f"cannot keep {sinks} tokens and shift a context of {self.context}"
                )
            count = sys.maxsize
        if max_tokens is not None:
            count = min(count, _count("max_tokens", max_tokens, 0))
        return self._generate(prompt, count, sampling, stop, reuse, sinks)

    def checked(self, ids: npt.ArrayLike) -> list[int]:
        array = np.asarray(ids)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise ValueError(
                f"ids is {array.dtype} {list(array.shape)}, and must be a list of integers"
            )
        if (outside := array[(array < 0) | (array >= self.vocab_size)]).size:
            raise ValueError(
                f"token id {outside[0]} is outside the vocabulary of {self.vocab_size}"
            )
        if array.size > self.context:
            raise ValueError(
                f"the prompt has {array.size} tokens, and the context holds {self.context}"
            )
        return list(array.tolist())

    def _generate(
        self,
        prompt: list[int],
        count: int,
        sampling: Sampling,
        stop: Container[int],
        reuse: bool,
        sinks: int | None,
    ) -> Iterator[int]:
        if count == 0:
            return
        with self._lock:
            keep = _common_length(self._held, prompt[:-1]) if reuse else 0
            if self.recurrent and keep != self._library.model_length(self._model, 0):
                keep = 0  # Its state cannot be rewound.
            owner = self._take_over(keep)
            self._set_sampling(sampling)
            for start, piece in self._steps(prompt[keep:]):
                if start:
                    self.collect()
                self.submit([piece])
            self._held = prompt.copy()

        shifted = False
        for remaining in reversed(range(count)):
            with self._lock:
                if self._owner is not owner:
                    raise RuntimeError("this generation was ended by a later use of its model")
                if remaining and sinks is not None and self._make_room(sinks):
                    shifted = True
                # The next step is in flight while the caller handles this token.
                if remaining:
                    self.submit([()])
                (token,) = self.collect()
                if remaining and not shifted:
                    self._held.append(token)
            if token in stop:
                return
            yield token

    def _make_room(self, sinks: int) -> bool:
        """Shifts sequence 0 if it fills the context, and tells whether it did."""
        if self._library.model_length(self._model, 0) < self.context:
            return False
        del self._held[sinks:]  # First, so that it stays true whatever interrupts the shift.
        self._library.model_discard(self._model, 0, sinks, (self.context - sinks) // 2)
        return True

    def _take_over(self, keep: int) -> object:
        """Drops what an abandoned generation left in flight, and keeps `keep` tokens."""
        self._owner = object()
        del self._held[keep:]
        for _ in range(self._library.model_pending(self._model)):
            with contextlib.suppress(RuntimeError):  # Nobody waits for that step any more.
                self.collect()
        self.truncate(0, keep)
        return self._owner

    def _set_sampling(self, s: Sampling) -> None:
        seed = secrets.randbits(63) if s.seed is None else s.seed
        self._library.model_set_sampling(
            self._model, 0, s.top_k, s.top_p, s.min_p, s.temperature, seed
        )

    def _steps(self, tokens: list[int]) -> Iterator[tuple[int, list[int]]]:
        for start in range(0, len(tokens), self._step_tokens):
            yield start, tokens[start : start + self._step_tokens]


def _common_length(a: Sequence[int], b: Sequence[int]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((i for i, (x, y) in pairs if x != y), min(len(a), len(b)))
