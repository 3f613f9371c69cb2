"""`qmill run`: answers one prompt."""

import argparse

from qmill._cli.generation import Speaker


def main(args: argparse.Namespace) -> None:
    speaker = Speaker(args)
    prompt = speaker.tokenizer.encode_prompt(args.prompt, args.raw)
    speaker.load()
    speaker.answer(prompt)
