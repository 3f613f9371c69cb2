"""`qmill perplexity`: scores the second half of each chunk of a text, as llama-perplexity does."""

import argparse
import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

from qmill._cli.terminal import find_model, load, note
from qmill._engine import Engine, Request
from qmill._progress import progress_bar
from qmill._text import load_tokenizer
from qmill._text.files import read_blocks


def _losses(engine: Engine, chunk: npt.NDArray[np.int32]) -> list[float]:
    """Minus the log-probability of each token after the middle one, given those before it."""
    request = Request(
        chunk, 0, prompt_output="logprobs", scored_from=len(chunk) // 2, use_cache=False
    )
    losses = []
    for update in engine.stream(request):
        update.raise_if_failed()
        losses += [-entry.logprob for entry in update.prompt_logprobs]
    return losses


def _without_last_line_end(blocks: Iterator[str]) -> Iterator[str]:
    block = next(blocks, "")
    for following in blocks:
        yield block
        block = following
    yield block.removesuffix("\n")


def main(args: argparse.Namespace) -> None:
    length = args.load.context
    text = _without_last_line_end(read_blocks(args.file))
    first_block = next(text)  # A missing file shows before the model is downloaded.
    path = find_model(args)
    tokenizer = load_tokenizer(path)
    tokens = tokenizer.encode_blocks(itertools.chain([first_block], text), special=False)
    ids = np.fromiter(itertools.islice(tokens, args.chunks and args.chunks * length), np.int32)
    if len(ids) < length:
        raise ValueError(f"{args.file} has {len(ids)} tokens, and a chunk needs {length}: lower -c")

    chunks = ids[: len(ids) // length * length].reshape(-1, length)
    if tokenizer.bos_id is not None:
        chunks[:, 0] = tokenizer.bos_id

    engine = load(path, dataclasses.replace(args.load, sequences=1, spec_type="none"))
    with progress_bar() as bar:
        losses = np.concatenate(
            [_losses(engine, chunk) for chunk in bar.track(chunks, description="Scoring")]
        )

    perplexity = np.exp(losses.mean())
    error = perplexity * losses.std() / np.sqrt(max(len(losses) - 1, 1))
    note(f"{engine.device}: scored {len(losses)} tokens in {len(chunks)} chunks of {length}")
    print(f"PPL = {perplexity:.4f} +/- {error:.4f}")
