"""What the benchmarks share: the timer, the check of a result, and the report."""

import argparse
import json
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

ROTATED_BYTES = 400_000_000
"""Calls cycle through this much input, eight times an H100's L2, so that the cache cannot help."""

_SAMPLES = 9
_REPLAY_MICROSECONDS = 2000
_REST_SECONDS = 0.05
_SUSTAINED_TURNS = 3
_TURN_SECONDS = 0.2
"""The clock settles in the first half of a turn, which does not count."""

Calls = Sequence[Callable[[], object]]
Row = dict[str, str | int | float | None]


@dataclass(frozen=True)
class Timing:
    """Microseconds a call."""

    median: float
    spread: float
    """Between the slowest and the fastest sample."""

    @staticmethod
    def of(samples: Sequence[float]) -> "Timing":
        return Timing(statistics.median(samples), max(samples) - min(samples))


def copies_to_rotate(input_bytes: int) -> int:
    return max(2, min(ROTATED_BYTES // input_bytes, 256))


class _Graph:
    """Makes `calls` back to back. They differ only in their inputs."""

    def __init__(self, calls: Calls) -> None:
        calls[0]()  # Whatever a first call sets up stays out of the graph.
        torch.cuda.synchronize()
        self._calls = len(calls)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            self._graph.capture_begin()
            for call in calls:
                call()
            self._graph.capture_end()
        self._replays = 1
        self._replays = max(1, round(_REPLAY_MICROSECONDS / self._calls / self.time()))

    def time(self) -> float:
        """Microseconds a call."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._graph.replay()  # Keeps the GPU busy while the timed replays are enqueued.
        start.record()
        for _ in range(self._replays):
            self._graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1000 / self._replays / self._calls


def time_calls(calls: Calls) -> Timing:
    graph = _Graph(calls)
    time.sleep(_REST_SECONDS)  # Else a case runs at the lower clock that the one before left.
    return Timing.of([graph.time() for _ in range(_SAMPLES)])


def time_in_turn(cases: Mapping[str, Calls]) -> dict[str, Timing]:
    """For cases that draw enough power to lower the clock. Each sample starts from rest."""
    graphs = {name: _Graph(calls) for name, calls in cases.items()}
    samples: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(_SAMPLES):
        for name, graph in graphs.items():
            time.sleep(_REST_SECONDS / 4)
            samples[name].append(graph.time())
    return {name: Timing.of(times) for name, times in samples.items()}


def time_sustained(cases: Mapping[str, Calls]) -> dict[str, Timing]:
    """The cases take turns without rest. Each is timed at the clock that its own power allows."""
    graphs = {name: _Graph(calls) for name, calls in cases.items()}
    samples: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(_SUSTAINED_TURNS):
        for name, graph in graphs.items():
            turn, end = [], time.perf_counter() + _TURN_SECONDS
            while time.perf_counter() < end:
                turn.append(graph.time())
            samples[name].append(statistics.fmean(turn[len(turn) // 2 :]))
    return {name: Timing.of(times) for name, times in samples.items()}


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
