"""`qmill bench`: prefill and decode speed, with llama-bench's tests and field names."""

import argparse
import itertools
import json
import statistics
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt

from qmill._cli.terminal import describe, find_model, load, note
from qmill._engine import Engine, Request, Sampling, Stats, Update
from qmill._progress import progress_bar

_PAGE_TOKENS = 64


@dataclass(frozen=True)
class _Test:
    """Either `n_prompt` or `n_gen` is zero. The counts are for each sequence."""

    n_prompt: int
    n_gen: int
    n_depth: int
    n_parallel: int

    @property
    def depth(self) -> int:
        """The prefix cache holds the depth, in whole pages."""
        return _whole_pages(self.n_depth)

    @property
    def length(self) -> int:
        return self.depth + self.n_prompt + self.n_gen

    @property
    def name(self) -> str:
        name = f"pp{self.n_prompt}" if self.n_prompt else f"tg{self.n_gen}"
        return f"{name} @ d{self.n_depth}" if self.n_depth else name


def _whole_pages(tokens: int) -> int:
    return -(-tokens // _PAGE_TOKENS) * _PAGE_TOKENS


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


def _run(engine: Engine, prompts: npt.NDArray[np.int64], tokens: int) -> list[Update]:
    """Answers the prompts at once, and returns each one's last update."""
    # Greedy sequences of a random model fall into step, and would then share their experts.
    temperature = Sampling.temperature if len(prompts) > 1 else 0
    client = engine.client()
    requests = (
        Request(prompt, tokens, Sampling(temperature, seed=seed), ignore_eos=True)
        for seed, prompt in enumerate(prompts)
    )
    ends = [update for update in client.updates(client.submit(requests)) if update.finish]
    for update in ends:
        update.raise_if_failed()
    return ends


def _speeds(
    engine: Engine, test: _Test, repetitions: int, random: np.random.Generator
) -> list[float]:
    """Tokens a second over all sequences, for each repetition after one that warms up."""
    depths = random.integers(engine.vocab_size, size=(test.n_parallel, test.depth))

    def prompts(tokens: int) -> npt.NDArray[np.int64]:
        return np.hstack([depths, random.integers(engine.vocab_size, size=(len(depths), tokens))])

    speeds = []
    for _ in range(1 + repetitions):
        if test.depth:
            _run(engine, prompts(1), 1)  # After the first time, the cache mostly has it.
        ends = _run(engine, prompts(test.n_prompt or 1), test.n_gen or 1)
        if any(update.cached_tokens != test.depth for update in ends):
            raise RuntimeError(f"the cache cannot hold the depth of {test.name} for every sequence")
        seconds = max(update.prompt_seconds + update.answer_seconds for update in ends)
        speeds.append(test.n_parallel * (test.n_prompt + test.n_gen) / seconds)
    return speeds[1:]


def _acceptance(before: Stats, after: Stats) -> dict[str, Any]:
    """`tokens_per_round` counts the token that follows the accepted drafts."""
    rounds = after.drafted_rows - before.drafted_rows
    accepted = after.accepted_tokens - before.accepted_tokens
    return {
        "draft_n": after.drafted_tokens - before.drafted_tokens,
        "draft_n_accepted": accepted,
        "tokens_per_round": 1 + accepted / rounds if rounds else None,
    }


def _markdown(tests: list[_Test], rows: list[dict[str, Any]]) -> str:
    lines = [
        f"| {'test':<18} | sequences | {'tokens/s':>20} |",
        f"| {'-' * 18} | --------: | {'-' * 19}: |",
    ]
    for test, row in zip(tests, rows, strict=True):
        speed = f"{row['avg_ts']:.2f} ± {row['stddev_ts']:.2f}"
        lines.append(f"| {test.name:<18} | {test.n_parallel:>9} | {speed:>20} |")
    if any(row.get("draft_n") for row in rows):
        cells = [
            f"{row['draft_n_accepted'] / row['draft_n']:.0%}, {row['tokens_per_round']:.2f} a round"
            if row["draft_n"]
            else ""
            for row in rows
        ]
        title = "synthetic acceptance" if rows[0]["spec_synth_len"] else "acceptance"
        column = [title, "-" * 19 + ":", *cells]
        lines = [f"{line} {cell:>20} |" for line, cell in zip(lines, column, strict=True)]
    return "\n".join(lines)


def main(args: argparse.Namespace) -> None:
    tests = _tests(args)
    context = max(test.length for test in tests)
    path = find_model(args)
    options = replace(
        args.load,
        context=context,
        sequences=max(args.parallel),
        cache_tokens=max(args.parallel) * _whole_pages(context),
    )
    engine = load(path, options)
    note(describe(engine))

    rows = []
    random = np.random.default_rng(0)
    with progress_bar() as bar:
        for test in bar.track(tests, description="Measuring"):
            before = engine.stats()
            speeds = _speeds(engine, test, args.repetitions, random)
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
            if engine.max_drafts:
                rows[-1] |= {
                    "spec_type": engine.spec_type,
                    "spec_synth_len": options.synthetic_length,
                    **_acceptance(before, engine.stats()),
                }
    print(json.dumps(rows, indent=2) if args.output == "json" else _markdown(tests, rows))
