"""What `run` and `chat` share: a model that writes its answers to stdout."""

import argparse
import contextlib
import sys

from qmill._chat import Chat, Content, Event, Query, Reasoning
from qmill._cli.prompts import json_schema, template_args
from qmill._cli.terminal import find_model, load, note
from qmill._engine import Update
from qmill._printable import printable
from qmill._text import load_tokenizer
from qmill._text.tokenizer import Prompt


class Speaker:
    def __init__(self, args: argparse.Namespace) -> None:
        """Does what is quick, so that a mistake shows before the weights load."""
        self._args = args
        self._keep = args.keep if args.context_shift else None
        self._schema = json_schema(args)
        self.template_args = template_args(args)
        self._path = find_model(args)
        self.tokenizer = load_tokenizer(self._path)
        self.last_answer = ""
        """What `answer` wrote, also when it was interrupted."""

    def load(self) -> None:
        self.engine = load(self._path, self._args.load)
        self._chat = Chat(self.tokenizer, self.engine.vocab_size, self.engine.stop_ids)

    def answer(self, prompt: Prompt) -> None:
        args = self._args
        if self._keep == -1:  # It stands for the first prompt.
            self._keep = len(prompt.ids)
        query = Query(
            prompt,
            json_schema=self._schema,
            template_args=self.template_args,
            split_reasoning=False,
            stop=args.stop or (),
            max_tokens=None if args.n_predict < 0 else args.n_predict,
            sampling=args.sampling,
            ignore_eos=bool(args.ignore_eos),
            keep=self._keep,
        )
        [reply] = self._chat.prepare(query)
        updates = self.engine.stream(reply.request)
        drawn, reasoning = 0, False
        try:
            with contextlib.closing(updates):
                for update in updates:
                    drawn += len(update.tokens)
                    for event in reply.add(update):
                        reasoning = _show(event, after_reasoning=reasoning)
                    if reply.finish_reason:
                        break
        finally:
            self.last_answer = reply.text
            print(file=sys.stderr if reasoning else sys.stdout, flush=True)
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
        if last.drafted_tokens:
            report += f", {last.accepted_tokens} of {last.drafted_tokens} drafts accepted"
        if last.finish == "context":
            report += f"; stopped because the context of {self.engine.context} is full"
        note(report)


def _show(event: Event, after_reasoning: bool) -> bool:
    """Content goes to stdout, and reasoning to stderr. Returns whether it was reasoning."""
    assert isinstance(event, Content | Reasoning)
    is_reasoning = isinstance(event, Reasoning)
    if after_reasoning and not is_reasoning:
        print(file=sys.stderr, flush=True)
    stream = sys.stderr if is_reasoning else sys.stdout
    # A vocabulary can spell any escape sequence.
    stream.write(printable(event.text, keep="\r\n\t") if stream.isatty() else event.text)
    stream.flush()
    return is_reasoning
