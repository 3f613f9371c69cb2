"""Reads a command line by the tables in arguments.py and llama_flags.py.

argparse only lays out the help. As a parser it would read `-ngl` as `-n gl`, and refuse a value
that starts with a dash.
"""

import argparse
import dataclasses
import re
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import qmill
from qmill._cli.arguments import COMMANDS, reconcile
from qmill._cli.flags import Command, Flag, Repeat, UsageError
from qmill._cli.llama_flags import SWITCH_VALUES, LlamaFlag, find_llama_flag
from qmill._engine import LoadOptions, Sampling

_FLAG = re.compile(r"(?P<name>--?[A-Za-z][\w-]*)(=(?P<value>.*))?", re.ASCII | re.DOTALL)
_HELP = ("-h", "--help", "--usage")
_GROUPS: dict[str, Any] = {"load": LoadOptions, "sampling": Sampling}


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Gives `command`, each flag's `dest`, and the dataclasses `load` and `sampling`."""
    name = argv[0] if argv else ""
    if name in _HELP:
        _print_overview()
        raise SystemExit
    if name == "--version":
        print("qmill", qmill.__version__)
        raise SystemExit
    if name not in COMMANDS:
        raise UsageError(f"start with a command: {', '.join(COMMANDS)} (see `qmill --help`)")

    try:
        typed = _given_values(name, argv[1:])
        given = {dest: value for dest, value in typed.items() if value is not None}
        reconcile(given)
    except UsageError as error:
        raise UsageError(f"{error} (see `qmill {name} --help`)") from None
    values = {flag.dest: _default(flag) for flag in COMMANDS[name].flags} | given
    load = LoadOptions(**_take_group(values, "load"))
    sampling = Sampling().overridden(_take_group(values, "sampling"))
    return argparse.Namespace(command=name, load=load, sampling=sampling, **values)


def _take_group(values: dict[str, Any], group: str) -> dict[str, Any]:
    dests = [dest for dest in values if dest.startswith(f"{group}.")]
    return {dest.partition(".")[2]: values.pop(dest) for dest in dests}


def _given_values(name: str, words: Sequence[str]) -> dict[str, Any]:
    command = COMMANDS[name]
    values: dict[str, Any] = {}
    typed_as: dict[str, str] = {}
    bare = []
    for flag, spelling, text in _uses(name, deque(words)):
        if flag is None:
            bare.append(text)
            continue
        value = _read(flag, spelling, text)
        if flag.dest in values and flag.repeat is Repeat.EXTEND:
            value = values[flag.dest] + value
        elif flag.dest in values and values[flag.dest] != value:
            both = f"{spelling} differs from the {typed_as[flag.dest]} before it"
            if flag.repeat is Repeat.REFUSE:
                raise UsageError(f"{both}, and qmill takes only one {flag.value}")
            warnings.warn(f"{both}, so the last one holds", stacklevel=1)
        values[flag.dest], typed_as[flag.dest] = value, spelling

    unfilled = [dest for dest in command.positionals if dest not in values]
    if len(bare) > len(unfilled):
        raise UsageError(f"unexpected argument {bare[len(unfilled)]!r}")
    values |= zip(unfilled, bare, strict=False)
    for flag in command.flags:
        if flag.dest in command.required and flag.dest not in values:
            raise UsageError(f"{flag.names.split()[0]} {flag.value} is required")
    return values


def _uses(name: str, words: deque[str]) -> Iterator[tuple[Flag | None, str, str]]:
    """Yields each flag with its spelling and value. A bare argument has no flag."""
    flags = {spelling: flag for flag in COMMANDS[name].flags for spelling in flag.names.split()}
    while words:
        word = words.popleft()
        if word == "--":
            yield from ((None, "", rest) for rest in words)
            return
        if not (match := _FLAG.fullmatch(word)):
            yield None, "", word
            continue
        spelling, attached = match["name"].replace("_", "-"), match["value"]
        if spelling in _HELP:
            _print_help(name, COMMANDS[name])
            raise SystemExit
        if flag := flags.get(spelling):
            if not flag.value and attached is not None:
                raise UsageError(f"{spelling} takes no value")
            yield flag, spelling, _value(spelling, attached, words) if flag.value else ""
        elif llama_flag := find_llama_flag(spelling, name):
            _accept(llama_flag, spelling, attached, words)
        else:
            raise UsageError(_unknown(spelling, name))


def _value(spelling: str, attached: str | None, words: deque[str]) -> str:
    if attached is None and not words:
        raise UsageError(f"{spelling} needs a value")
    return words.popleft() if attached is None else attached


def _read(flag: Flag, spelling: str, text: str) -> Any:
    try:
        return flag.read(text) if flag.value else flag.const
    except ValueError as error:
        raise UsageError(f"{spelling} {text}: {error}") from None


def _accept(flag: LlamaFlag, spelling: str, attached: str | None, words: deque[str]) -> None:
    """Takes the flag's value from `words`, and raises unless qmill does what they ask."""
    if flag.accepts is None:
        raise UsageError(f"{spelling} is not supported: {flag.advice}")
    if not flag.accepts:
        text = attached or ""
    elif attached is None and not (words and re.fullmatch(SWITCH_VALUES, words[0])):
        is_switch = re.fullmatch(flag.accepts, "") or not words or _FLAG.fullmatch(words[0])
        text = "" if is_switch else words.popleft()
    else:
        text = _value(spelling, attached, words)
    if not re.fullmatch(flag.accepts, text):
        advice = flag.advice or ("it needs a value" if flag.accepts else "it takes no value")
        raise UsageError(f"{f'{spelling} {text}'.strip()} is not supported: {advice}")


def _unknown(spelling: str, name: str) -> str:
    owners = [
        f"`qmill {other}`"
        for other, command in COMMANDS.items()
        if any(spelling in flag.names.split() for flag in command.flags)
    ]
    if owners:
        return f"{spelling} is a flag of {' and '.join(owners)}, not of `qmill {name}`"
    hint = "; if it is the prompt, put -p before it" if name == "run" else ""
    return f"unknown flag {spelling}{hint}"


def _default(flag: Flag) -> Any:
    group, _, name = flag.dest.partition(".")
    if name and flag.default is None:
        (field,) = (field for field in dataclasses.fields(_GROUPS[group]) if field.name == name)
        factory = field.default_factory
        return field.default if factory is dataclasses.MISSING else factory()
    return flag.default if flag.value else bool(flag.default)


def _print_overview() -> None:
    parser = argparse.ArgumentParser(prog="qmill", description="Run quantized language models.")
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(metavar="COMMAND")
    for name, command in COMMANDS.items():
        commands.add_parser(name, help=command.purpose)
    parser.print_help()


def _print_help(name: str, command: Command) -> None:
    bare = [dest.upper() for dest in command.positionals]
    parser = argparse.ArgumentParser(
        usage=" ".join([f"qmill {name}", bare[0], *(f"[{word}]" for word in bare[1:]), "[FLAGS]"]),
        description=f"{command.purpose.capitalize()}.",
        epilog="Other flags of llama.cpp are accepted where qmill already does what they ask.",
    )
    for heading, flags in command.sections.items():
        section = parser.add_argument_group(heading)
        for flag in flags:
            default = _default(flag)
            shown = ",".join(map(str, default)) if isinstance(default, list) else default
            text = f"{flag.help} (default: {shown})" if default else flag.help
            kind: Any = {"metavar": flag.value} if flag.value else {"action": "store_true"}
            section.add_argument(*flag.names.split(), help=text.replace("%", "%%"), **kind)
    parser.print_help()
