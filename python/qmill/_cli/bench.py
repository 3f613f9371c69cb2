"""`qmill bench`: prefill and decode speed, with llama-bench's tests and field names."""

import argparse
import itertools
import json
import statistics
import time
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from qmill._cli.terminal import describe, find_model, load, note, progress_bar
from qmill._engine import Batch, Engine


@dataclass(frozen=True)
class _Test:
    """Either `n_prompt` or `n_gen` is zero. The counts are for each sequence."""

    n_prompt: int
    n_gen: int
    n_depth: int
    n_parallel: int

    @property
    def name(self) -> str:
        name = f"pp{self.n_prompt}" if self.n_prompt else f"tg{self.n_gen}"
        return f"{name} @ d{self.n_depth}" if self.n_depth else name


def _tests(args: argparse.Namespace) -> list[_Test]:
    lengths = [(n, 0) for n in args.n_prompt if n] + [(0, n) for n in args.n_gen if n]
    if not lengths:
        raise ValueError("-p 0 and -n 0 leave nothing to measure")
    return [
        _Test(prompt, generated, depth, parallel)
        for depth, parallel, (prompt, generated) in itertools.product(
            args.n_depth, args.parallel, lengths
        )
    ]


def _seconds(engine: Engine, steps: list[Batch]) -> float:
    """Runs `steps` as generation does, each submitted before the one before it is collected."""
    start = time.perf_counter()
    engine.submit(steps[0])
    for step in steps[1:]:
        engine.submit(step)
        engine.collect()
    engine.collect()
    return time.perf_counter() - start


def _speeds(engine: Engine, test: _Test, repetitions: int) -> list[float]:
    """Tokens a second over all sequences, for each repetition after one that warms up."""
    random = np.random.default_rng(0)

    def random_steps(count: int, tokens: int) -> list[Batch]:
        return list(
            random.integers(engine.vocab_size, size=(count, test.n_parallel, tokens)).tolist()
        )

    def rewind(length: int) -> None:
        for sequence in range(test.n_parallel):
            engine.truncate(sequence, length)

    speeds = []
    for repetition in range(1 + repetitions):
        if test.n_depth and (repetition == 0 or engine.recurrent):
            _seconds(engine, random_steps(1, test.n_depth))
        steps = random_steps(1, test.n_prompt) if test.n_prompt else random_steps(test.n_gen, 1)
        speeds.append(test.n_parallel * (test.n_prompt + test.n_gen) / _seconds(engine, steps))
        rewind(0 if engine.recurrent else test.n_depth)
    rewind(0)
    return speeds[1:]


def _markdown(tests: list[_Test], rows: list[dict[str, Any]]) -> str:
    lines = [
        f"| {'test':<18} | sequences | {'tokens/s':>20} |",
        f"| {'-' * 18} | --------: | {'-' * 19}: |",
    ]
    for test, row in zip(tests, rows, strict=True):
        speed = f"{row['avg_ts']:.2f} ± {row['stddev_ts']:.2f}"
        lines.append(f"| {test.name:<18} | {test.n_parallel:>9} | {speed:>20} |")
    return "\n".join(lines)


def main(args: argparse.Namespace) -> None:
    tests = _tests(args)
    context = max(test.n_depth + test.n_prompt + test.n_gen for test in tests)
    options = replace(args.load, context=context, sequences=max(args.parallel))
    engine = load(find_model(args), options)
    note(describe(engine))

    rows = []
    with progress_bar() as bar:
        for test in bar.track(tests, description="Measuring"):
            speeds = _speeds(engine, test, args.repetitions)
            rows.append(
                {
                    "model": args.model,
                    "device": engine.device,
                    "model_n_params": engine.parameters,
                    "weight_bytes": engine.weight_bytes,
                    **asdict(test),
                    "avg_ts": statistics.fmean(speeds),
                    "stddev_ts": statistics.stdev(speeds) if len(speeds) > 1 else 0.0,
                    "samples_ts": speeds,
                }
            )
    print(json.dumps(rows, indent=2) if args.output == "json" else _markdown(tests, rows))
