"""A language model with its tokenizer."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from qmill._engine import DEFAULT_CHUNK, DEFAULT_KEEP, Engine, LoadOptions, Sampling
from qmill._hub import locate

if TYPE_CHECKING:
    from qmill._text import Tokenizer


class Model:
    """A model from a GGUF file, a Hugging Face folder, or a hub name such as `org/repo:Q4_K_M`.

    `quant` quantizes an unquantized checkpoint while it loads. `lora` is the folder of a PEFT
    adapter. `context` is the most tokens in a sequence; by default it is the model's own, cut to
    what fits in memory. `chunk` is the most prompt tokens that one step takes.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        device: str = "auto",
        quant: str | None = None,
        lora: str | os.PathLike[str] | None = None,
        kv_type: str = "f16",
        context: int | None = None,
        chunk: int = DEFAULT_CHUNK,
    ) -> None:
        from qmill._text import load_optional_tokenizer

        options = LoadOptions(device, quant, lora, kv_type, context, chunk)
        files = locate(path)
        self._engine = Engine(files, options)
        self._get_tokenizer = load_optional_tokenizer(files)

    @property
    def device(self) -> str:
        return self._engine.device

    @property
    def context(self) -> int:
        return self._engine.context

    def logits(self, ids: npt.ArrayLike) -> npt.NDArray[np.float32]:
        """The logits after each token, [len(ids), vocab], from an empty state."""
        return self._engine.logits(ids)

    def generate(
        self,
        prompt: str | Sequence[Mapping[str, str]],
        max_tokens: int | None = None,
        temperature: float = Sampling.temperature,
        *,
        top_k: int = Sampling.top_k,
        top_p: float = Sampling.top_p,
        min_p: float = Sampling.min_p,
        seed: int | None = None,
        raw: bool = False,
        context_shift: bool = False,
        keep: int = DEFAULT_KEEP,
    ) -> Iterator[str]:
        """Yields the answer in pieces, until the model stops, `max_tokens` or the context's end.

        `prompt` is a user's message, or a conversation of `{"role": ..., "content": ...}`. With
        `raw`, or if the model has no chat template, it is text for the model to continue.

        With `context_shift`, a full context keeps its first `keep` tokens, drops the older half of
        the rest, and goes on.
        """
        sampling = Sampling(temperature, top_k, top_p, min_p, seed)
        tokenizer = self._tokenizer
        encoded = tokenizer.encode_prompt(prompt, raw)
        tokens = self._engine.generate(
            encoded.ids,
            max_tokens,
            sampling,
            tokenizer.stop_ids,
            sinks=keep if context_shift else None,
        )
        return tokenizer.stream(tokens, mid_text=encoded.mid_text)

    @property
    def _tokenizer(self) -> Tokenizer:
        return self._get_tokenizer()
