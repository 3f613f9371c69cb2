"""What the benchmarks share: the timer, the check of a result, and the report."""

import argparse
import json
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

ROTATED_BYTES = 400_000_000
"""Calls cycle through this much input, eight times an H100's L2, so that the cache cannot help."""

_REPLAYS = 9
_REPLAY_MICROSECONDS = 2000
_REST_SECONDS = 0.05

Row = dict[str, str | int | float | None]


@dataclass(frozen=True)
class Timing:
    """Microseconds a call."""

    median: float
    spread: float
    """Between the slowest and the fastest replay."""


def copies_to_rotate(input_bytes: int) -> int:
    return max(2, min(ROTATED_BYTES // input_bytes, 256))


def time_calls(calls: Sequence[Callable[[], object]]) -> Timing:
    """Replays a CUDA graph that makes `calls` back to back. They differ only in their inputs."""
    calls[0]()  # Whatever a first call sets up stays out of the graph.
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()

    def replay(count: int) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # Keeps the GPU busy while the timed replays are enqueued.
        start.record()
        for _ in range(count):
            graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1000 / count

    time.sleep(_REST_SECONDS)  # Else a case runs at the lower clock that the one before left.
    count = max(1, round(_REPLAY_MICROSECONDS / replay(1)))
    times = [replay(count) / len(calls) for _ in range(_REPLAYS)]
    return Timing(statistics.median(times), max(times) - min(times))


def check(case: str, result: torch.Tensor, reference: torch.Tensor, tolerance: float) -> None:
    """Stops the benchmark unless each row is within `tolerance` in relative Euclidean norm."""
    errors = (result.float() - reference.float()).norm(dim=-1) / reference.float().norm(dim=-1)
    if not (error := float(errors.max())) <= tolerance:
        raise SystemExit(f"{case}: the result is off by {error:.3g}, more than {tolerance:.3g}")


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    return parser


class Report:
    """Prints rows as a Markdown table while they come, and keeps them for a JSON file."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._rows: list[Row] = []
        self._setting = {
            "gpu": torch.cuda.get_device_name(),
            "driver": _output_of(
                "nvidia-smi", "--query-gpu=driver_version", "--format=noheader,csv"
            ),
            "torch": str(torch.__version__),
            "commit": _output_of("git", "rev-parse", "--short", "HEAD"),
        }
        print(", ".join(f"{name} {value}" for name, value in self._setting.items() if value))

    def add(self, row: Row) -> None:
        if not self._rows or self._rows[-1].keys() != row.keys():
            print(f"\n| {' | '.join(row)} |\n{'|---' * len(row)}|")
        print(f"| {' | '.join(map(_cell, row.values()))} |", flush=True)
        self._rows.append(row)
        if self._path:
            self._path.write_text(json.dumps({**self._setting, "rows": self._rows}, indent=1))


def _cell(value: str | int | float | None) -> str:
    if isinstance(value, float):
        return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
    return "-" if value is None else str(value)


def _output_of(*command: str) -> str:
    """The first line that `command` prints, or nothing if it cannot run."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError:
        return ""
    return done.stdout.partition("\n")[0]
