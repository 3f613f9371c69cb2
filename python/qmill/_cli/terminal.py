"""What the commands share: messages and progress on stderr, and loading a model."""

import argparse
import dataclasses
import sys
from pathlib import Path

from rich.console import Console

from qmill._engine import Engine, LoadOptions
from qmill._hub import locate
from qmill._printable import printable
from qmill._progress import progress_bar


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def note(text: str) -> None:
    console(stderr=True).print(text, style="dim", soft_wrap=True)


def print_error(error: object) -> None:
    if isinstance(error, OSError) and error.filename is not None:
        error = f"{error.filename}: {error.strerror}"
    print(f"qmill: error: {printable(error)}", file=sys.stderr)


def print_warning(message: Warning | str, *_: object, **__: object) -> None:
    """Stands in for `warnings.showwarning`."""
    print(f"qmill: warning: {printable(message)}", file=sys.stderr)


def size(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def find_model(args: argparse.Namespace) -> Path:
    """Also finds the draft model, and puts its path in `args.load`."""
    path = locate(args.model, args.hub_file, offline=args.offline, token=args.hub_token)
    if args.load.draft_model is not None:
        draft = locate(args.load.draft_model, offline=args.offline, token=args.hub_token)
        args.load = dataclasses.replace(args.load, draft_model=draft)
    return path


def load(path: Path, options: LoadOptions) -> Engine:
    with progress_bar(of_bytes=True) as bar:
        task = bar.add_task("Loading", total=None)
        return Engine(
            path, options, lambda done, total: bar.update(task, completed=done, total=total)
        )


def describe(engine: Engine) -> str:
    drafts = (
        f", up to {engine.max_drafts} drafts by {engine.spec_type}" if engine.max_drafts else ""
    )
    placement = f"; {engine.placement}" if engine.placement else ""
    return (
        f"{engine.device}: {size(engine.weight_bytes)} of weights, "
        f"{size(engine.cache_bytes)} of cache, context {engine.context}{drafts}{placement}"
    )
