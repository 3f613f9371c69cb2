"""`qmill chat`: a conversation, one message a line."""

import argparse
import contextlib
import importlib
import sys
from collections.abc import Iterator

from qmill._cli.generation import Speaker
from qmill._cli.terminal import describe, note, print_error


def _lines(interactive: bool) -> Iterator[str]:
    if not interactive:
        yield from sys.stdin
        return
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # Gives `input` editing and history.
    with contextlib.suppress(EOFError):
        while True:
            yield input("\n> ")
    print()


def _messages(interactive: bool) -> Iterator[str]:
    try:
        for line in _lines(interactive):
            if "\0" in line:  # UTF-16 without a byte order mark decodes, wrongly.
                raise ValueError("the input holds zero bytes, so it is not text in UTF-8")
            yield line.removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}").rstrip("\r\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"the input is not UTF-8: {error.reason}") from None


def main(args: argparse.Namespace) -> None:
    speaker = Speaker(args)
    if speaker.tokenizer.chat_template is None:
        raise ValueError(f"{args.model} has no chat template: use `qmill run`")
    speaker.load()
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if interactive:
        note(describe(speaker.engine))
        note("Ctrl-C stops an answer, /clear forgets the conversation, /exit or Ctrl-D leaves.")

    opening = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    history = opening
    for text in _messages(interactive):
        if text.strip() == "/exit":
            return
        if text.strip() == "/clear":
            history = opening
        elif text.strip():
            messages = [*history, {"role": "user", "content": text}]
            try:
                speaker.answer(speaker.tokenizer.encode_prompt(messages, raw=False))
            except KeyboardInterrupt:
                if not interactive:
                    raise
            except ValueError as error:
                if not interactive:
                    raise
                print_error(f"{error} (/clear forgets the conversation)")
                continue
            history = [*messages, {"role": "assistant", "content": speaker.last_answer}]
