"""A request's tokens as text, up to a stop string."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from qmill._engine.request import Logprobs, Update

if TYPE_CHECKING:
    from qmill._text.tokenizer import Prompt, Tokenizer


class Answer:
    def __init__(
        self, tokenizer: Tokenizer, prompt: Prompt, stop: str | Sequence[str] | None = ()
    ) -> None:
        self._stop = [stop] if isinstance(stop, str) else list(stop or ())
        if not all(isinstance(text, str) and text for text in self._stop):
            raise ValueError("stop must be a string or a list of strings, none of them empty")
        self._decoder = tokenizer.decoder(prompt.mid_text)
        self._pieces: list[str] = []
        self._held = ""
        self.prompt_tokens = len(prompt.ids)
        self.cached_tokens = 0
        self.token_ids: list[int] = []
        self.logprobs: list[Logprobs] = []
        self.finish_reason: Literal["stop", "length"] | None = None
        """When a stop string sets it, the request is still running."""

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def add(self, update: Update) -> str:
        """Returns the new text. What may turn out to start a stop string is held back."""
        if self.finish_reason:
            return ""
        update.raise_if_failed()
        self.cached_tokens = update.cached_tokens
        piece = ""
        for count, token in enumerate(update.tokens, 1):
            self.token_ids.append(token)
            self.logprobs += update.logprobs[count - 1 : count]
            if update.finish != "stop" or count < len(update.tokens):
                piece += self._release(self._decoder.step(token))
            if self.finish_reason:
                break
        else:
            if update.finish:
                piece += self._release(self._decoder.finish()) + self._held
                self.finish_reason = self.finish_reason or (
                    "stop" if update.finish == "stop" else "length"
                )
        self._pieces.append(piece)
        return piece

    def _release(self, text: str) -> str:
        text, self._held = self._held + text, ""
        if starts := [start for stop in self._stop if (start := text.find(stop)) >= 0]:
            self.finish_reason = "stop"
            return text[: min(starts)]
        for start in range(len(text) if self._stop else 0):
            if any(stop.startswith(text[start:]) for stop in self._stop):
                text, self._held = text[:start], text[start:]
                break
        return text
