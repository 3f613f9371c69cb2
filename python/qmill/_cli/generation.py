"""What `run` and `chat` share: a model that writes its answers to stdout."""

import argparse
import contextlib
import sys

from qmill._cli.terminal import find_model, load, note
from qmill._engine import Answer, Request, Update
from qmill._printable import printable
from qmill._text import load_tokenizer
from qmill._text.tokenizer import Prompt


class Speaker:
    def __init__(self, args: argparse.Namespace) -> None:
        """Does what is quick, so that a mistake shows before the weights load."""
        self._args = args
        self._keep = args.keep if args.context_shift else None
        self._path = find_model(args)
        self.tokenizer = load_tokenizer(self._path)
        self.last_answer = ""
        """What `answer` wrote, also when it was interrupted."""

    def load(self) -> None:
        self.engine = load(self._path, self._args.load)

    def answer(self, prompt: Prompt) -> None:
        args = self._args
        if self._keep == -1:  # It stands for the first prompt.
            self._keep = len(prompt.ids)
        max_tokens = None if args.n_predict < 0 else args.n_predict
        answer = Answer(self.tokenizer, prompt, args.stop)
        updates = self.engine.stream(
            Request(prompt.ids, max_tokens, args.sampling, bool(args.ignore_eos), keep=self._keep)
        )
        on_terminal = sys.stdout.isatty()  # A vocabulary can spell any escape sequence.
        self.last_answer = ""
        drawn = 0
        try:
            with contextlib.closing(updates):
                for update in updates:
                    drawn += len(update.tokens)
                    piece = answer.add(update)
                    self.last_answer += piece
                    sys.stdout.write(printable(piece, keep="\r\n\t") if on_terminal else piece)
                    sys.stdout.flush()
                    if answer.finish_reason:
                        break
        finally:
            print(flush=True)
        self._report(len(prompt.ids), drawn, update)

    def _report(self, prompt_tokens: int, drawn: int, last: Update) -> None:
        report = f"{self.engine.device}: {prompt_tokens} prompt tokens"
        if last.cached_tokens:
            report += f" ({last.cached_tokens} cached)"
        if drawn:
            report += f" in {last.prompt_seconds:.2f} s"
        report += f", {drawn - (last.finish == 'stop')} generated"
        if last.answer_seconds:
            report += f" at {(drawn - 1) / last.answer_seconds:.1f} tokens/s"
        if last.finish == "context":
            report += f"; stopped because the context of {self.engine.context} is full"
        note(report)
