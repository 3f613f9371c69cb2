"""`qmill perplexity`: scores the second half of each chunk of a text, as llama-perplexity does."""

import argparse

import numpy as np
import numpy.typing as npt

from qmill._cli.terminal import find_model, load, note, progress_bar
from qmill._engine import Engine
from qmill._text import load_tokenizer
from qmill._text.files import read_text


def _losses(engine: Engine, chunk: list[int]) -> npt.NDArray[np.float64]:
    """Minus the log-probability of each token after the middle one, given those before it."""
    first = len(chunk) // 2
    logits = engine.logits(chunk[:-1], first)
    logits -= logits.max(axis=1, keepdims=True)
    chosen = logits[np.arange(len(logits)), engine.checked(chunk[first + 1 :])]
    totals = np.exp(logits, out=logits).sum(axis=1, dtype=np.float64)
    return np.asarray(np.log(totals) - chosen)


def main(args: argparse.Namespace) -> None:
    length = args.load.context
    text = read_text(args.file).removesuffix("\n")
    path = find_model(args)
    tokenizer = load_tokenizer(path)
    ids = tokenizer.encode(text, special=False)
    if len(ids) < length:
        raise ValueError(f"{args.file} has {len(ids)} tokens, and a chunk needs {length}: lower -c")

    chunks = [ids[start : start + length] for start in range(0, len(ids) - length + 1, length)]
    chunks = chunks[: args.chunks]
    if tokenizer.bos_id is not None:
        for chunk in chunks:
            chunk[0] = tokenizer.bos_id

    engine = load(path, args.load)
    with progress_bar() as bar:
        losses = np.concatenate(
            [_losses(engine, chunk) for chunk in bar.track(chunks, description="Scoring")]
        )
    if not np.isfinite(losses).all():
        raise RuntimeError("the model's logits are not finite")

    perplexity = np.exp(losses.mean())
    error = perplexity * losses.std() / np.sqrt(max(len(losses) - 1, 1))
    note(f"{engine.device}: scored {len(losses)} tokens in {len(chunks)} chunks of {length}")
    print(f"PPL = {perplexity:.4f} +/- {error:.4f}")
