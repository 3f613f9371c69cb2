"""`qmill chat`: a conversation, one message a line."""

import argparse
import bisect
import contextlib
import importlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from qmill._cli.generation import Speaker
from qmill._cli.prompts import given_prompt, read_text, system_messages
from qmill._cli.terminal import describe, note, print_error
from qmill._text.tokenizer import Prompt, Tokenizer

_Messages = list[dict[str, str]]


def _lines(first: str, interactive: bool) -> Iterator[str]:
    if first:
        yield first
    if not interactive:
        while line := read_text(sys.stdin, "the input", line=True):
            yield line.removesuffix("\n")
        return
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # Gives `input` editing and history.
    with contextlib.suppress(EOFError):
        while True:
            yield input("\n> ")
    print()


def fit_turns(
    tokenizer: Tokenizer,
    system: _Messages,
    turns: _Messages,
    context: int,
    variables: Mapping[str, Any] | None = None,
) -> tuple[_Messages, Prompt]:
    """The latest of `turns` that fit the context, and their prompt.

    Dropping a turn makes the rest be computed again, so it frees half of the context at once.
    """

    def prompt_from(start: int) -> Prompt:
        return tokenizer.encode_prompt([*system, *turns[start:]], raw=False, variables=variables)

    if len((whole := prompt_from(0)).ids) < context:
        return turns, whole
    questions = range(0, len(turns) - 1, 2)  # The last one stays, whatever its length.
    start = 2 * bisect.bisect(
        questions, False, key=lambda i: len(prompt_from(i).ids) <= context / 2
    )
    return turns[start:], prompt_from(start)


def _answer(speaker: Speaker, system: _Messages, turns: _Messages, shift: bool) -> None:
    """Answers the last of `turns`, from which it may first remove the oldest."""
    context = speaker.engine.context
    room = context if shift else sys.maxsize
    kept, prompt = fit_turns(speaker.tokenizer, system, turns, room, speaker.template_args)
    if len(prompt.ids) > context:
        advice = (
            "raise -c" if len(kept) == 1 else "raise -c, or drop old turns with --context-shift"
        )
        raise ValueError(
            f"the prompt has {len(prompt.ids)} tokens, and the context holds {context}: {advice}"
        )
    if dropped := len(turns) - len(kept):
        note(f"The context is full, so the oldest {dropped} messages are dropped.")
        del turns[:dropped]
    speaker.answer(prompt)


def main(args: argparse.Namespace) -> None:
    system, first = system_messages(args), given_prompt(args)
    speaker = Speaker(args)
    if speaker.tokenizer.chat_template is None:
        raise ValueError(f"{args.model} has no chat template: use `qmill run`")
    speaker.load()
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if interactive:
        note(describe(speaker.engine))
        note("Ctrl-C stops an answer, /clear forgets the conversation, /exit or Ctrl-D leaves.")

    history: _Messages = []
    for text in _lines(first, interactive):
        if text.strip() == "/exit":
            return
        if text.strip() == "/clear":
            history = []
        elif text.strip():
            turns = [*history, {"role": "user", "content": text}]
            speaker.last_answer = ""  # Ctrl-C may come before the model has started on this one.
            try:
                _answer(speaker, system, turns, args.context_shift)
            except KeyboardInterrupt:
                if not interactive:
                    raise
            except ValueError as error:
                if not interactive:
                    raise
                print_error(f"{error} (/clear forgets the conversation)")
                continue
            history = [*turns, {"role": "assistant", "content": speaker.last_answer}]
