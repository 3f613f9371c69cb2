"""The text that the user gives `run` and `chat`: in arguments, in files and through a pipe."""

import argparse
import codecs
import json
import os
import re
import select
import sys
from pathlib import Path
from typing import Any, TextIO

from qmill._cli.flags import UsageError
from qmill._cli.terminal import note

MOST_CHARACTERS = 1 << 23
"""Of one file or pipe. That is some two million tokens, and it bounds an endless pipe."""

_QUIET_SECONDS = 2
_ESCAPES = re.compile(rb"""\\([nrt'"\\]|x[0-9a-fA-F]{2})""")


def read_text(stream: TextIO, name: object, line: bool = False) -> str:
    """The rest of `stream`, or with `line` its next line."""
    try:
        text = (stream.readline if line else stream.read)(MOST_CHARACTERS + 1)
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8: {error.reason}") from None
    if "\0" in text:  # UTF-16 without a byte order mark decodes, wrongly.
        raise ValueError(f"{name} holds zero bytes, so it is not text in UTF-8")
    if len(text) > MOST_CHARACTERS:
        raise ValueError(f"{name} has over {MOST_CHARACTERS} characters, the limit for a prompt")
    return text


def template_args(args: argparse.Namespace) -> dict[str, Any]:
    """The variables that the flags give the chat template."""
    variables: dict[str, Any] = dict(args.template_args or {})
    if args.reasoning != "auto":
        variables["enable_thinking"] = args.reasoning == "on"
    if args.reasoning_effort:
        variables["reasoning_effort"] = args.reasoning_effort
    return variables


def system_messages(args: argparse.Namespace) -> list[dict[str, str]]:
    text = _joined(_file(args.system_file), _argument(args.system_prompt, args.escape))
    return [{"role": "system", "content": text}] if text else []


def given_prompt(args: argparse.Namespace) -> str:
    """The text of -f, and then that of -p."""
    return _joined(_file(args.file), _argument(args.prompt, args.escape))


def whole_prompt(args: argparse.Namespace) -> str:
    """The piped text, and then `given_prompt`."""
    given = given_prompt(args)
    piped = "" if sys.stdin.isatty() or _is_stdin(args.file) else _piped()
    if not piped and not given and args.prompt is None:
        raise UsageError("give a prompt: as an argument, with -p or -f, or through a pipe")
    return _joined(piped, given)


def json_schema(args: argparse.Namespace) -> dict[str, Any] | None:
    """The schema of -j or -jf."""
    if args.json_schema is None and args.json_schema_file is None:
        return None
    if args.json_schema is not None and args.json_schema_file is not None:
        raise UsageError("give the schema with --json-schema or in a file, not both")
    try:
        schema = json.loads(args.json_schema or _file(args.json_schema_file))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"the schema is not JSON: {error}") from None
    if not isinstance(schema, dict):
        raise UsageError("the schema must be a JSON object")
    return schema


def _joined(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def _argument(text: str | None, escape: bool) -> str:
    if not text or not escape:
        return text or ""
    # \xNN stands for a byte, so several may make one character.
    unescaped = _ESCAPES.sub(
        lambda match: codecs.decode(match[0], "unicode_escape").encode("latin-1"), os.fsencode(text)
    )
    return os.fsdecode(unescaped)


def _file(path: Path | None) -> str:
    if path is None:
        return ""
    with path.open(encoding="utf-8-sig") as stream:
        return read_text(stream, path).removesuffix("\n")


def _is_stdin(path: Path | None) -> bool:
    return path is not None and os.path.samestat(path.stat(), os.fstat(sys.stdin.fileno()))


def _piped() -> str:
    # A slow writer looks the same as an inherited pipe that nobody will write to.
    if not select.select([sys.stdin], [], [], _QUIET_SECONDS)[0]:
        note("Waiting for the text on stdin. If there is none, run qmill with </dev/null.")
    return read_text(sys.stdin, "the input").removesuffix("\n")
