"""Renders chat templates in the processes of `sandbox.py`, which are started when first needed."""

import atexit
import contextlib
import errno
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path

from qmill._printable import printable

MAX_SECONDS = 5.0
"""Of CPU time, for one rendering."""
MAX_BYTES = 1 << 28
_MAX_PROCESSES = 4


class TemplateError(ValueError):
    """The template is malformed, or refuses this conversation."""


class _Sandbox:
    def __init__(self) -> None:
        program = Path(__file__).with_name("sandbox.py")
        self.process = subprocess.Popen(
            [sys.executable, "-S", program, str(MAX_SECONDS), str(MAX_BYTES)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
            start_new_session=True,  # Ctrl-C is not meant for it. It ends when its input does.
        )

    def ask(self, request: bytes) -> bytes:
        assert self.process.stdin
        assert self.process.stdout
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(request)
            self.process.stdin.flush()
        reply: bytes = self.process.stdout.readline()
        if reply.endswith(b"\n"):
            return reply
        status = self.process.wait()
        reason = {
            -signal.SIGPROF: f"it ran for over {MAX_SECONDS:g} seconds",
            errno.ENOMEM: f"it needs over {MAX_BYTES >> 20} MiB of memory",
        }.get(status, f"its process ended with status {status}")
        raise ValueError(f"the model's chat template failed: {reason}")

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self.process:
            self.process.kill()


class _Pool:
    def __init__(self) -> None:
        self._idle: list[_Sandbox] = []
        self._turns = threading.Semaphore(_MAX_PROCESSES)

    def ask(self, request: bytes) -> bytes:
        with self._turns:
            sandbox = self._take()
            try:
                reply = sandbox.ask(request)
            except BaseException:  # After Ctrl-C too, its reply would go to the next request.
                sandbox.close()
                raise
            self._idle.append(sandbox)
            return reply

    def reset(self) -> None:
        """Lets the idle processes go. In a forked child, that leaves the parent's running."""
        while self._idle:
            self._idle.pop().close()
        self._turns = threading.Semaphore(_MAX_PROCESSES)

    def _take(self) -> _Sandbox:
        with contextlib.suppress(IndexError):
            while (sandbox := self._idle.pop()).process.poll() is not None:
                sandbox.close()
            return sandbox
        return _Sandbox()


_pool = _Pool()
atexit.register(_pool.reset)
os.register_at_fork(after_in_child=_pool.reset)


def render(source: str, variables: Mapping[str, object]) -> str:
    """`variables` are JSON values. Past a limit it raises a plain `ValueError`."""
    text, error = json.loads(_pool.ask(json.dumps([source, variables]).encode() + b"\n"))
    if text is None:
        raise TemplateError(f"the model's chat template failed: {printable(error)}")
    return str(text)
