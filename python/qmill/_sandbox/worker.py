"""Calls a program's `answer` for each line of JSON that it reads, and writes the result as one."""

import errno
import json
import resource
import runpy
import signal
import sys
from pathlib import Path


def _limit_growth(max_bytes: int) -> None:
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    if soft == resource.RLIM_INFINITY or soft > size + max_bytes:
        resource.setrlimit(resource.RLIMIT_AS, (size + max_bytes, hard))


def _serve(program: str, max_seconds: float, max_bytes: int) -> None:
    answer = runpy.run_path(program)["answer"]
    _limit_growth(max_bytes)
    for request in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, max_seconds)  # Its signal ends the process.
        sys.stdout.write(json.dumps(answer(*json.loads(request))) + "\n")
        sys.stdout.flush()


if __name__ == "__main__":
    try:
        _serve(sys.argv[1], float(sys.argv[2]), int(sys.argv[3]))
    except MemoryError:
        sys.exit(errno.ENOMEM)
