"""Times a running server through OpenAI's completions API, so it also times other engines.

    qmill serve model.gguf -np 64 -c 16384 &
    python bench/serving.py one busy agents schema

Prompts are random token ids, and answers have a fixed length, so the weights may be random too.
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import statistics
import time
from dataclasses import dataclass, field

import aiohttp


@dataclass(frozen=True)
class Workload:
    """Each client sends its requests one after another."""

    clients: int
    requests: int
    prompt: int
    answer: int
    preamble: int = 0
    """Tokens that start every prompt. With them, a client also keeps its earlier prompts."""
    schema: dict | None = None


# No answer of the length below completes it, so it constrains every token.
RECORDS = {
    "type": "array",
    "minItems": 200,
    "items": {
        "type": "object",
        "properties": {"name": {"type": "string"}, "count": {"type": "integer"}},
        "required": ["name", "count"],
        "additionalProperties": False,
    },
}
WORKLOADS = {
    "one": Workload(clients=1, requests=4, prompt=512, answer=256),
    "schema": Workload(clients=1, requests=4, prompt=512, answer=256, schema=RECORDS),
    "busy": Workload(clients=64, requests=4, prompt=1024, answer=256),
    "agents": Workload(clients=8, requests=8, prompt=624, answer=128, preamble=8192),
}
ORDINARY_TOKENS = range(300, 1000)  # Vocabularies keep their special tokens at either end.


@dataclass
class Timings:
    """In seconds."""

    first_tokens: list[float] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)
    tokens: int = 0


def random_tokens(count: int) -> list[int]:
    # Unseeded, so that a second run does not find its prompts in the cache.
    return random.choices(ORDINARY_TOKENS, k=count)


async def time_request(http: aiohttp.ClientSession, body: dict, timings: Timings) -> None:
    sent, arrivals, usage = time.perf_counter(), [], {}
    async with http.post("v1/completions", json=body) as response:
        if not response.ok:
            raise SystemExit(f"the server answered {response.status}: {await response.text()}")
        async for line in response.content:
            if line.startswith(b"data:") and b"[DONE]" not in line[:12]:
                chunk = json.loads(line[5:])
                usage = chunk.get("usage") or usage
                if any(choice["text"] for choice in chunk.get("choices", ())):
                    arrivals.append(time.perf_counter())
    if usage.get("completion_tokens") != body["max_tokens"] or not arrivals:
        raise SystemExit(f"the server did not stream {body['max_tokens']} tokens of text: {usage}")
    timings.first_tokens.append(arrivals[0] - sent)
    timings.gaps += [later - earlier for earlier, later in itertools.pairwise(arrivals)]
    timings.tokens += body["max_tokens"]


async def time_workload(http: aiohttp.ClientSession, model: str, workload: Workload) -> list[float]:
    """The figures of one row."""
    settings = {
        "model": model,
        "max_tokens": workload.answer,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if workload.schema:
        named = {"name": "records", "schema": workload.schema}
        settings["response_format"] = {"type": "json_schema", "json_schema": named}
    preamble, timings = random_tokens(workload.preamble), Timings()

    async def client() -> None:
        history = preamble
        for _ in range(workload.requests):
            prompt = history + random_tokens(workload.prompt)
            await time_request(http, settings | {"prompt": prompt}, timings)
            history = prompt if workload.preamble else []

    warm_up = {"prompt": random_tokens(workload.prompt), "max_tokens": 8}
    await time_request(http, settings | warm_up, Timings())
    start = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(workload.clients)))
    rate = timings.tokens / (time.perf_counter() - start)
    return [rate, *median_and_tail_ms(timings.first_tokens), *median_and_tail_ms(timings.gaps)]


def median_and_tail_ms(seconds: list[float]) -> tuple[float, float]:
    percentiles = statistics.quantiles(seconds, n=100, method="inclusive")
    return 1000 * percentiles[49], 1000 * percentiles[98]


async def main(url: str, names: list[str]) -> None:
    key = os.environ.get("OPENAI_API_KEY")
    async with aiohttp.ClientSession(
        url.rstrip("/") + "/",
        headers={"Authorization": f"Bearer {key}"} if key else None,
        timeout=aiohttp.ClientTimeout(),
    ) as http:
        async with http.get("v1/models", raise_for_status=True) as response:
            model = (await response.json())["data"][0]["id"]
        print(f"{model}\n")
        print("| Workload | Tokens/s | First token, ms | Its p99 | Gap, ms | Its p99 |")
        print("|---|---|---|---|---|---|")
        for name in names:
            figures = await time_workload(http, model, WORKLOADS[name])
            print(f"| {name} | {' | '.join(f'{x:,.1f}' for x in figures)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--url", default="http://127.0.0.1:9931", help="(default: %(default)s)")
    args = parser.parse_args()
    asyncio.run(main(args.url, args.workloads))
