"""A language model with its tokenizer."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from qmill._engine import (
    DEFAULT_CHUNK,
    DEFAULT_KEEP,
    Answer,
    Engine,
    LoadOptions,
    Logprobs,
    Request,
    Sampling,
    Update,
)
from qmill._engine.request import token_array
from qmill._hub import locate
from qmill._progress import delayed_progress

if TYPE_CHECKING:
    from qmill._text.tokenizer import Prompt

AnyPrompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | npt.NDArray[np.integer[Any]]


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]
    """They include the token that ended the answer."""
    finish_reason: str
    """"stop" for a stop token or string, and "length" for `max_tokens` or a full context."""
    prompt_tokens: int
    cached_tokens: int
    """Of the prompt's tokens, those that were not computed again."""
    logprobs: list[Logprobs] | None = None


class Model:
    """A model from a GGUF file, a Hugging Face folder, or a hub name such as `org/repo:Q4_K_M`.

    `quant` quantizes an unquantized checkpoint while it loads. `lora` is the folder of a PEFT
    adapter. `context` is the most tokens in a sequence; by default it is the model's own, cut to
    what fits in memory. `chunk` is the most prompt tokens that one step takes. `sequences` is the
    most answers that are computed at once, and `threads` counts on the CPU.

    Any number of threads may share a model, and their requests then share its steps.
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
        sequences: int | None = None,
        threads: int | None = None,
    ) -> None:
        from qmill._text import load_optional_tokenizer

        options = LoadOptions(device, quant, lora, kv_type, context, chunk, sequences, threads)
        files = locate(path)
        self._engine = Engine(files, options)
        self._get_tokenizer = load_optional_tokenizer(files)

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the model's memory now. An answer that is still open raises RuntimeError."""
        self._engine.close()

    @property
    def device(self) -> str:
        return self._engine.device

    @property
    def context(self) -> int:
        return self._engine.context

    def tokenize(self, text: str) -> list[int]:
        """The ids that `text` has as a raw prompt, after the model's BOS if it uses one."""
        return self._get_tokenizer().encode(text)

    def detokenize(self, ids: npt.ArrayLike) -> str:
        """The text of `ids`, without special tokens."""
        return self._get_tokenizer().decode(token_array(ids, self._engine.vocab_size).tolist())

    def logits(self, ids: npt.ArrayLike) -> npt.NDArray[np.float32]:
        """The logits after each token, [len(ids), vocab], from an empty state."""
        return self._engine.logits(ids)

    def generate(
        self,
        prompt: AnyPrompt,
        max_tokens: int | None = None,
        temperature: float = Sampling.temperature,
        **options: Any,
    ) -> Iterator[str]:
        """Yields the answer in pieces, until the model stops, `max_tokens` or the context's end.

        `prompt` is a user's message, a conversation of `{"role": ..., "content": ...}`, or token
        ids. The options are:

        - `top_k`, `top_p`, `min_p`, `seed`, `logit_bias`, `repetition_penalty`, `presence_penalty`,
          `frequency_penalty` and `penalty_window`, which choose the tokens.
        - `stop`: a string, or several, before which the answer ends. `ignore_eos`: goes on past the
          model's stop tokens.
        - `raw`: a string is text to continue, as it always is for a model without a chat template.
        - `context_shift`: a full context keeps its first `keep` tokens, drops the older half of the
          rest, and goes on.
        """
        request, answer = self._prepare(prompt, max_tokens, temperature, None, **options)
        return _pieces(self._engine.stream(request), answer, self.context)

    def complete(
        self,
        prompts: Iterable[AnyPrompt],
        max_tokens: int | None = 64,
        temperature: float = 0,
        *,
        logprobs: int | None = None,
        progress: bool = True,
        **options: Any,
    ) -> list[Completion]:
        """Answers all the prompts in shared steps. The options are those of `generate`.

        With `logprobs`, each token comes with its log-probability and that many of the likeliest
        tokens. With `progress`, a batch that takes long shows a bar on a terminal.
        """
        if isinstance(prompts, str | Mapping):
            raise ValueError("prompts must be a list of prompts")
        prepared = [self._prepare(p, max_tokens, temperature, logprobs, **options) for p in prompts]
        with (
            self._engine.client() as client,
            delayed_progress("Answering", len(prepared), progress) as advance,
        ):
            ids = client.submit(request for request, _ in prepared)
            answers = dict(zip(ids, (answer for _, answer in prepared), strict=True))
            for update in client.updates(ids):
                answer = answers[update.request]
                answer.add(update)
                if update.finish:
                    advance()
                elif answer.finish_reason:
                    client.cancel(update.request)
        return [
            Completion(
                a.text,
                a.token_ids,
                str(a.finish_reason),
                a.prompt_tokens,
                a.cached_tokens,
                None if logprobs is None else a.logprobs,
            )
            for a in answers.values()
        ]

    def _prepare(
        self,
        prompt: AnyPrompt,
        max_tokens: int | None,
        temperature: float,
        logprobs: int | None,
        /,
        *,
        stop: str | Sequence[str] | None = None,
        ignore_eos: bool = False,
        raw: bool = False,
        context_shift: bool = False,
        keep: int = DEFAULT_KEEP,
        **sampling: Any,
    ) -> tuple[Request, Answer]:
        encoded = self._encode(prompt, raw)
        request = Request(
            encoded.ids,
            max_tokens,
            Sampling(temperature, **sampling),
            ignore_eos,
            keep=keep if context_shift else None,
            logprobs=logprobs,
        )
        return request, Answer(self._get_tokenizer(), encoded, stop)

    def _encode(self, prompt: Any, raw: bool) -> Prompt:
        from qmill._text.tokenizer import Prompt

        if isinstance(prompt, list | tuple) and not prompt:
            raise ValueError("the prompt is empty")
        listed = isinstance(prompt, list | tuple) and isinstance(prompt[0], int | np.integer)
        if listed or isinstance(prompt, np.ndarray | range):
            return Prompt(token_array(prompt, self._engine.vocab_size).tolist(), mid_text=True)
        return self._get_tokenizer().encode_prompt(prompt, raw)


def _pieces(updates: Generator[Update, None, None], answer: Answer, context: int) -> Iterator[str]:
    with contextlib.closing(updates):
        for update in updates:
            piece = answer.add(update)
            if answer.finish_reason:
                updates.close()  # Now, since the caller may never ask for more.
            if update.finish == "context":
                warnings.warn(
                    f"the answer ends because the context of {context} is full", stacklevel=2
                )
            if piece:
                yield piece
