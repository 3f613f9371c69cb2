"""`qmill run`: answers one prompt."""

import argparse

from qmill._cli.flags import UsageError
from qmill._cli.generation import Speaker
from qmill._cli.prompts import system_messages, whole_prompt


def main(args: argparse.Namespace) -> None:
    system = system_messages(args)
    if system and args.raw:
        raise UsageError("a raw prompt has no system prompt: drop -sys or --raw")
    text = whole_prompt(args)
    speaker = Speaker(args)
    if system and speaker.tokenizer.chat_template is None:
        raise ValueError(f"{args.model} has no chat template, and so no system prompt: drop -sys")
    if speaker.template_args and (args.raw or speaker.tokenizer.chat_template is None):
        name = min(speaker.template_args)
        raise ValueError(f"no chat template is applied, so {name} cannot be set: drop the flag")
    messages = [*system, {"role": "user", "content": text}]
    prompt = speaker.tokenizer.encode_prompt(
        messages if system else text, args.raw, variables=speaker.template_args
    )
    speaker.load()
    speaker.answer(prompt)
