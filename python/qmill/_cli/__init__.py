"""The `qmill` command."""

import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from qmill._cli.arguments import parse
from qmill._cli.terminal import print_error
from qmill._native import keep_torch_out


def main(argv: Sequence[str] | None = None) -> int:
    for name in ("stdin", "stdout"):
        if (stream := getattr(sys, name)) is None:  # The caller has closed it.
            setattr(sys, name, io.StringIO())
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8")
    try:
        args = parse(argv)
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
    except MemoryError:
        print_error("out of host memory")
        return 1
    except (ValueError, RuntimeError, OSError) as error:
        print_error(error)
        return 1
    return 0
