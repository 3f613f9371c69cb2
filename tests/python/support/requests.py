"""Runs requests on token ids to their ends."""

import dataclasses

from qmill._engine import Request, Sampling

GREEDY = Sampling(temperature=0)


def run(engine, requests):
    """Submits them at once, and gives all of each one's updates as one."""
    client = engine.client()
    results = dict.fromkeys(client.submit(requests))
    for update in client.updates(results):
        update.raise_if_failed()
        if before := results[update.request]:
            lists = ("tokens", "logprobs", "prompt_logprobs")
            joined = {name: getattr(before, name) + getattr(update, name) for name in lists}
            results[update.request] = dataclasses.replace(update, **joined)
        else:
            results[update.request] = update
    return list(results.values())


def tokens_of(engine, prompt, max_tokens, sampling=GREEDY, **options):
    return run(engine, [Request(prompt, max_tokens, sampling, **options)])[0].tokens


def forced(text, prompt_tokens, **options):
    """A request that is made to continue `text`, and gives its log-probabilities on the way."""
    rest = iter(text[prompt_tokens:])

    def mask(_, bits):
        bits[:] = 0
        word, bit = divmod(next(rest), 32)
        bits.view("u4")[word] = 1 << bit

    count = len(text) - prompt_tokens
    return Request(text[:prompt_tokens], count, ignore_eos=True, logprobs=20, mask=mask, **options)
