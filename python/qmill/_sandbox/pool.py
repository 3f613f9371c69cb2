"""A few processes of `worker.py`, which are started when first needed."""

import atexit
import contextlib
import errno
import json
import os
import signal
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_MAX_PROCESSES = 4


class LimitError(ValueError):
    """The work ended its process."""


class _Worker:
    def __init__(self, program: Path, max_seconds: float, max_bytes: int) -> None:
        self._reasons = {
            -signal.SIGPROF: f"it ran for over {max_seconds:g} seconds",
            errno.ENOMEM: f"it needs over {max_bytes >> 20} MiB of memory",
        }
        worker = Path(__file__).with_name("worker.py")
        self.process = subprocess.Popen(
            [sys.executable, "-S", worker, program, str(max_seconds), str(max_bytes)],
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
        raise LimitError(self._reasons.get(status, f"its process ended with status {status}"))

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self.process:
            self.process.kill()


@dataclass
class Sandbox:
    """`program` is a file with a function `answer`. It starts quickly if it imports no qmill.

    One call may take `max_seconds` of CPU time, and a process may grow by `max_bytes`.
    """

    program: Path
    max_seconds: float
    max_bytes: int

    def __post_init__(self) -> None:
        self._idle: list[_Worker] = []
        self._turns = threading.Semaphore(_MAX_PROCESSES)
        atexit.register(self.reset)
        os.register_at_fork(after_in_child=self.reset)

    def ask(self, *arguments: object) -> Any:
        """The result of `answer`. It and the arguments are JSON values."""
        request = json.dumps(arguments).encode() + b"\n"
        with self._turns:
            worker = self._take()
            try:
                reply = worker.ask(request)
            except BaseException:  # After Ctrl-C too, its reply would go to the next request.
                worker.close()
                raise
            self._idle.append(worker)
        return json.loads(reply)

    def reset(self) -> None:
        """Lets the idle processes go. In a forked child, that leaves the parent's running."""
        while self._idle:
            self._idle.pop().close()
        self._turns = threading.Semaphore(_MAX_PROCESSES)

    def _take(self) -> _Worker:
        with contextlib.suppress(IndexError):
            while (worker := self._idle.pop()).process.poll() is not None:
                worker.close()
            return worker
        return _Worker(self.program, self.max_seconds, self.max_bytes)
