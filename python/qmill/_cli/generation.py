"""What `run` and `chat` share: a model that writes its answers to stdout."""

import argparse
import sys
import time
from collections.abc import Iterator

from qmill._cli.terminal import find_model, load, note
from qmill._printable import printable
from qmill._text import load_tokenizer
from qmill._text.tokenizer import Prompt


class Speaker:
    def __init__(self, args: argparse.Namespace) -> None:
        """Does what is quick, so that a mistake shows before the weights load."""
        self._sampling = args.sampling
        self._max_tokens = None if args.n_predict < 0 else args.n_predict
        self._sinks = args.keep if args.context_shift else None
        self._options = args.load
        self._path = find_model(args)
        self.tokenizer = load_tokenizer(self._path)
        self.last_answer = ""
        """What `answer` wrote, also when it was interrupted."""

    def load(self) -> None:
        self.engine = load(self._path, self._options)

    def answer(self, prompt: Prompt) -> None:
        if self._sinks == -1:  # It stands for the first prompt.
            self._sinks = len(prompt.ids)
        tokens = self.engine.generate(
            prompt.ids,
            self._max_tokens,
            self._sampling,
            self.tokenizer.stop_ids,
            reuse=True,
            sinks=self._sinks,
        )
        times = [time.perf_counter()]

        def timed() -> Iterator[int]:
            for token in tokens:
                times.append(time.perf_counter())
                yield token

        on_terminal = sys.stdout.isatty()  # A vocabulary can spell any escape sequence.
        self.last_answer = ""
        try:
            for piece in self.tokenizer.stream(timed(), prompt.mid_text):
                self.last_answer += piece
                sys.stdout.write(printable(piece, keep="\r\n\t") if on_terminal else piece)
                sys.stdout.flush()
        finally:
            print(flush=True)
        self._report(len(prompt.ids), times)

    def _report(self, prompt_tokens: int, times: list[float]) -> None:
        """`times` holds the start, then when each token came."""
        count = len(times) - 1
        report = f"{self.engine.device}: {prompt_tokens} prompt tokens"
        if count:
            report += f" in {times[1] - times[0]:.2f} s"
        report += f", {count} generated"
        if count > 1:
            report += f" at {(count - 1) / (times[-1] - times[1]):.1f} tokens/s"
        if self._sinks is None and prompt_tokens + count > self.engine.context:
            report += f"; stopped because the context of {self.engine.context} is full"
        note(report)
