"""Times the engine's steps where `qmill bench` cannot: uneven batches, and sampling's options.

python bench/engine.py model.gguf
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

import numpy as np

from qmill._engine import Engine, LoadOptions, Request, Sampling
from qmill._native import keep_torch_out

TOKENS = 128
SHORT = 100
REPETITIONS = 3


def time_steps(engine: Engine, depths: list[int], **options: Any) -> tuple[float, float]:
    """Milliseconds for a step that decodes at these depths, and for the host to schedule it."""
    random = np.random.default_rng(len(depths))
    prompts = [random.integers(engine.vocab_size, size=depth) for depth in depths]
    steps, scheduling = [], []
    for _ in range(1 + REPETITIONS):  # The first fills the prefix cache, and captures the graphs.
        before = engine.stats()
        client = engine.client()
        ids = client.submit(Request(p, TOKENS, ignore_eos=True, **options) for p in prompts)
        ends = [update for update in client.updates(ids) if update.finish]
        for update in ends:
            update.raise_if_failed()
        after = engine.stats()
        # The request that starts last has no prompt beside its steps.
        steps.append(min(update.answer_seconds for update in ends) / (TOKENS - 1))
        seconds = after.scheduling_seconds - before.scheduling_seconds
        scheduling.append(seconds / (after.steps - before.steps))
    return 1e3 * statistics.median(steps[1:]), 1e3 * statistics.median(scheduling[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--depth", type=int, default=32768, help="of the long sequence")
    args = parser.parse_args()
    keep_torch_out()
    context = args.depth + TOKENS
    options = LoadOptions(context=context, sequences=256, cache_tokens=2 * context + 256 * 256)
    engine = Engine(args.model, options)

    extras: dict[str, dict[str, Any]] = {
        "": {},
        ", penalties": {"sampling": Sampling(repetition_penalty=1.1, frequency_penalty=0.1)},
        ", 5 log-probabilities": {"logprobs": 5},
        ", a mask": {"mask": lambda last, bits: None},
    }
    cases = {
        "1 long": ([args.depth], {}),
        "1 long beside 8 short": ([args.depth] + 8 * [SHORT], {}),
        "256 short": (256 * [SHORT], {}),
    } | {
        f"{n} short{name}": (n * [SHORT], extra) for n in (1, 64) for name, extra in extras.items()
    }
    print("| Sequences | Step, ms | Scheduling, ms |\n|---|---|---|")
    for name, (depths, extra) in cases.items():
        step, scheduling = time_steps(engine, depths, **extra)
        print(f"| {name} | {step:.3f} | {scheduling:.3f} |", flush=True)


if __name__ == "__main__":
    main()
