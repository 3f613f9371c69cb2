"""The `qmill` command."""

import importlib
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from qmill._cli.flags import UsageError
from qmill._cli.parser import parse
from qmill._cli.terminal import print_error, print_warning
from qmill._native import keep_torch_out


def main(argv: Sequence[str] | None = None) -> int:
    for name, encoding in (("stdin", "utf-8-sig"), ("stdout", "utf-8")):
        if (stream := getattr(sys, name)) is None:  # The caller has closed it.
            setattr(sys, name, Path(os.devnull).open("r+", encoding=encoding))  # noqa: SIM115
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=encoding, newline=None)
    warnings.showwarning = print_warning
    try:
        args = parse(sys.argv[1:] if argv is None else argv)
        keep_torch_out()
        importlib.import_module(f"qmill._cli.{args.command}").main(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has gone. Python flushes again as it exits, so give that somewhere to go.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except UsageError as error:
        print_error(error)
        return 2
    except MemoryError:
        print_error("out of host memory")
        return 1
    except (ValueError, RuntimeError, OSError) as error:
        print_error(error)
        return 1
    return 0
