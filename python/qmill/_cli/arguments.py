"""The command line. Flags are spelled as in llama.cpp."""

import argparse
import importlib.metadata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from qmill._cli.terminal import print_error
from qmill._engine import DEFAULT_CHUNK, DEFAULT_KEEP, KV_TYPES, Sampling


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a later flag shares it.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        print_error(f"{message} (see `{self.prog} --help`)")
        raise SystemExit(2)


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print("qmill", importlib.metadata.version("qmill"))
        parser.exit()


def _at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be {least} or more, not {text}")
        return int(text)

    return integer


def _list_of(least: int) -> Callable[[str], list[int]]:
    def integer_list(text: str) -> list[int]:
        return [_at_least(least)(part) for part in text.split(",")]

    return integer_list


def _add_shared(parser: argparse.ArgumentParser) -> None:
    model = parser.add_mutually_exclusive_group(required=True)
    model.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a GGUF file, a Hugging Face folder, or a hub name (org/repo, org/repo:Q4_K_M)",
    )
    model.add_argument("-m", "--model", "-hf", dest="named", metavar="MODEL", help="the same")
    add = parser.add_argument_group("loading").add_argument
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)")
    add("--quant", metavar="TYPE", help="quantize an unquantized model: Q8_0, Q4_0, ...")
    add("--lora", metavar="PATH", help="the folder of a PEFT LoRA adapter")
    add("--kv-type", default="f16", choices=KV_TYPES, help="how the cache is stored (f16)")
    add("-t", "--threads", type=_at_least(0), default=0, help="CPU threads (default: all cores)")
    add(
        "--chunk",
        type=_at_least(1),
        default=DEFAULT_CHUNK,
        help="the most prompt tokens in one step (default: %(default)s)",
    )


def _add_generation(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("generation").add_argument
    add("-n", "--n-predict", type=_at_least(-1), default=-1, metavar="N", help="the most tokens")
    add("-c", "--ctx-size", type=_at_least(0), default=0, metavar="CTX", help="context length")
    default = "(default: %(default)s)"
    add("--context-shift", action="store_true", help="drop old tokens when the context is full")
    add(
        "--keep",
        type=_at_least(0),
        default=DEFAULT_KEEP,
        metavar="N",
        help=f"but not the first N {default}",
    )
    add("--temp", type=float, default=Sampling.temperature, help=f"0 is greedy {default}")
    add("--top-k", type=_at_least(0), default=Sampling.top_k, help=f"0 keeps all {default}")
    add("--top-p", type=float, default=Sampling.top_p, help=f"1 keeps all {default}")
    add("--min-p", type=float, default=Sampling.min_p, help=f"0 keeps all {default}")
    add("-s", "--seed", type=_at_least(-1), default=-1, help="(default: random)")


def _add_bench(parser: argparse.ArgumentParser) -> None:
    def add_list(*flags: str, least: int, default: str, help: str) -> None:
        text = f"{help} (default: {default})"
        parser.add_argument(*flags, type=_list_of(least), default=default, metavar="N,N", help=text)

    add_list("-p", "--n-prompt", least=0, default="512,2048", help="prompt lengths; 0 omits")
    add_list("-n", "--n-gen", least=0, default="128", help="tokens to generate; 0 omits")
    add_list("-d", "--n-depth", least=0, default="0", help="tokens already in the cache")
    add_list("--parallel", least=1, default="1", help="sequences in each step")
    parser.add_argument("-r", "--repetitions", type=_at_least(1), default=5, help="(default: 5)")
    parser.add_argument("-o", "--output", choices=("md", "json"), default="md")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="qmill", description="Run quantized language models.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=purpose, description=f"{purpose.capitalize()}.")
        _add_shared(subparser)
        return subparser

    run = command("run", "answer one prompt")
    run.add_argument("-p", "--prompt", required=True, metavar="TEXT")
    run.add_argument("--raw", action="store_true", help="continue the text, with no chat template")
    _add_generation(run)

    chat = command("chat", "hold a conversation")
    chat.add_argument("-sys", "--system-prompt", metavar="TEXT")
    _add_generation(chat)

    _add_bench(command("bench", "measure prefill and decode speed"))

    perplexity = command("perplexity", "score a text as llama-perplexity does")
    perplexity.add_argument("-f", "--file", type=Path, required=True, metavar="TEXT_FILE")
    perplexity.add_argument(
        "-c", "--ctx-size", type=_at_least(4), default=512, metavar="CTX", help="(default: 512)"
    )
    perplexity.add_argument("--chunks", type=_at_least(1), metavar="N", help="stop after N chunks")

    command("inspect", "show a model's settings and tensors")

    args = parser.parse_args(argv)
    if args.model is None:
        args.model = args.named
    return args
