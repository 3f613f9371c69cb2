"""A language model with its tokenizer."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from qmill._engine import (
    DEFAULT_CHUNK,
    DEFAULT_KEEP,
    Engine,
    LoadOptions,
    Logprobs,
    Sampling,
    Update,
)
from qmill._engine.request import token_array
from qmill._hub import locate
from qmill._progress import delayed_progress

if TYPE_CHECKING:
    from qmill._chat import Chat, Reply, ToolCall

AnyPrompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | npt.NDArray[np.integer[Any]]


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]
    """They include the token that ended the answer."""
    finish_reason: str
    """"stop", "tool_calls", "length" for `max_tokens` or a full context, or "error"."""
    prompt_tokens: int
    cached_tokens: int
    """Of the prompt's tokens, those that were not computed again."""
    logprobs: list[Logprobs] | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    error: str | None = None
    """Why this prompt failed, if it did. The others of its batch go on."""
    drafted_tokens: int = 0
    """The tokens that speculative decoding guessed."""
    accepted_tokens: int = 0
    """The drafted tokens that entered the answer."""

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.to_dict() for call in self.tool_calls]
        return message


class Model:
    """A model from a GGUF file, a Hugging Face folder, or a hub name such as `org/repo:Q4_K_M`.

    `quant` quantizes an unquantized checkpoint while it loads. `lora` is an adapter's PEFT folder
    or GGUF file. `context` is the most tokens in a sequence; by default it is the model's own, cut
    to what fits in memory. `chunk` is the most prompt tokens that one step takes. `sequences` is
    the most answers that are computed at once, and `threads` counts on the CPU.

    A GPU keeps the last `gpu_layers` layers, counting the head as one, and leaves the experts of
    the first `cpu_expert_layers` to the CPU. `tensor_split` spreads the layers over the GPUs in
    these proportions, and `device` may list which, as in "cuda:0,cuda:2". With none of these, other
    GPUs and then the CPU take what does not fit.

    `activations` is "f16", or "native" or "int8" for 8-bit products with many tokens on Hopper.
    "auto" takes "native" for a checkpoint that states 8-bit activations, and otherwise "f16".

    `spec_type` chooses what drafts tokens for speculative decoding: "none", "ngram-simple",
    "draft-simple" or "draft-mtp". "auto" takes `draft_model` if that is given, and otherwise the
    model's own MTP layer if it has one. `max_drafts` is the most tokens to draft at once.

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
        *,
        activations: str = "auto",
        gpu_layers: int | None = None,
        cpu_expert_layers: int | None = None,
        tensor_split: Sequence[float] | None = None,
        spec_type: str = "auto",
        draft_model: str | os.PathLike[str] | None = None,
        max_drafts: int | None = None,
    ) -> None:
        from qmill._text import load_optional_tokenizer

        options = LoadOptions(
            device=device,
            quant=quant,
            lora=lora,
            kv_type=kv_type,
            context=context,
            chunk=chunk,
            sequences=sequences,
            threads=threads,
            activations=activations,
            gpu_layers=gpu_layers,
            cpu_expert_layers=cpu_expert_layers,
            tensor_split=tensor_split,
            spec_type=spec_type,
            max_drafts=max_drafts,
        )
        files = locate(path)  # Only now, so that a wrong option shows before a download.
        if draft_model is not None:
            options = replace(options, draft_model=locate(draft_model))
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

    @property
    def acceptance(self) -> float | None:
        """The share of all drafted tokens that were accepted, or None if there were none."""
        stats = self._engine.stats()
        return stats.accepted_tokens / stats.drafted_tokens if stats.drafted_tokens else None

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
        - `json_schema`: the answer is JSON that fits it, and any reasoning is left out.
        - `chat_template_kwargs`: variables for the template, such as `enable_thinking`.
        - `raw`: a string is text to continue, as it always is for a model without a chat template.
        - `context_shift`: a full context keeps its first `keep` tokens, drops the older half of the
          rest, and goes on.
        """
        fields = {"max_tokens": max_tokens, "split_reasoning": False}
        reply = self._prepare(prompt, temperature, fields, **options)
        return _pieces(self._engine.stream(reply.request), reply, self.context)

    def complete(
        self,
        prompts: Iterable[AnyPrompt],
        max_tokens: int | None = 64,
        temperature: float = 0,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str = "auto",
        parallel_tool_calls: bool = True,
        logprobs: int | None = None,
        progress: bool = True,
        **options: Any,
    ) -> list[Completion]:
        """Answers all the prompts in shared steps. The options are those of `generate`.

        `tools` are in OpenAI's form, and `tool_choice` is "auto", "none", "required" or the name
        of one. A result has the model's reasoning and its calls apart from its text.

        With `logprobs`, each token comes with its log-probability and that many of the likeliest
        tokens. With `progress`, a batch that takes long shows a bar on a terminal.
        """
        from qmill._chat import Tool

        if isinstance(prompts, str | Mapping):
            raise ValueError("prompts must be a list of prompts")
        is_name = tool_choice not in ("auto", "none", "required")
        fields = {
            "tools": [Tool.from_dict(tool) for tool in tools or ()],
            "tool_name" if is_name else "tool_choice": tool_choice,
            "parallel_calls": parallel_tool_calls,
            "max_tokens": max_tokens,
            "logprobs": logprobs,
        }
        replies = [self._prepare(prompt, temperature, fields, **options) for prompt in prompts]
        errors: dict[Reply, str] = {}
        with (
            self._engine.client() as client,
            delayed_progress("Answering", len(replies), progress) as advance,
        ):
            ids = client.submit(reply.request for reply in replies)
            by_id = dict(zip(ids, replies, strict=True))
            for update in client.updates(ids):
                reply = by_id[update.request]
                if update.finish == "error" and not reply.finish_reason:
                    errors[reply] = update.error
                else:
                    reply.add(update)
                if update.finish:
                    advance()
                elif reply.finish_reason:
                    client.cancel(update.request)
        if errors:
            first = next(iter(errors.values()))
            warnings.warn(f"{len(errors)} of {len(replies)} prompts failed: {first}", stacklevel=2)
        return [
            Completion(
                reply.text,
                reply.token_ids,
                reply.finish_reason or "error",
                reply.prompt_tokens,
                reply.cached_tokens,
                None if logprobs is None else reply.logprobs,
                reply.reasoning,
                reply.tool_calls,
                errors.get(reply),
                reply.drafted_tokens,
                reply.accepted_tokens,
            )
            for reply in replies
        ]

    @functools.cached_property
    def _chat(self) -> Chat:
        from qmill._chat import Chat

        return Chat(self._get_tokenizer(), self._engine.vocab_size, self._engine.stop_ids)

    def _prepare(
        self,
        prompt: Any,
        temperature: float,
        fields: Mapping[str, Any],
        /,
        *,
        stop: str | Sequence[str] | None = None,
        json_schema: Mapping[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        ignore_eos: bool = False,
        raw: bool = False,
        context_shift: bool = False,
        keep: int = DEFAULT_KEEP,
        **sampling: Any,
    ) -> Reply:
        """`fields` are further ones of the `Query`."""
        from qmill._chat import Query

        query = Query(
            self._as_query_prompt(prompt, raw),
            stop=[stop] if isinstance(stop, str) else list(stop or ()),
            json_schema=json_schema,
            template_args=chat_template_kwargs or {},
            sampling=Sampling(temperature, **sampling),
            ignore_eos=ignore_eos,
            keep=keep if context_shift else None,
            **fields,
        )
        return self._chat.prepare(query)[0]

    def _as_query_prompt(
        self, prompt: Any, raw: bool
    ) -> str | list[int] | Sequence[Mapping[str, Any]]:
        from qmill._text.messages import checked

        listed = (
            isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], int | np.integer)
        )
        if listed or isinstance(prompt, np.ndarray | range):
            return list(token_array(prompt, self._engine.vocab_size).tolist())
        if isinstance(prompt, str):
            is_message = not raw and self._get_tokenizer().chat_template is not None
            return [{"role": "user", "content": prompt}] if is_message else prompt
        if raw:
            raise ValueError("a raw prompt must be a string")
        return checked(prompt)


def _pieces(updates: Generator[Update, None, None], reply: Reply, context: int) -> Iterator[str]:
    from qmill._chat import Content

    with contextlib.closing(updates):
        for update in updates:
            events = reply.add(update)
            if reply.finish_reason:
                updates.close()  # Now, since the caller may never ask for more.
            if update.finish == "context":
                warnings.warn(
                    f"the answer ends because the context of {context} is full", stacklevel=2
                )
            yield from (event.text for event in events if isinstance(event, Content))
