"""Mixed and ill-behaved clients against a cache that is too small for them.

QMILL_SOAK_REQUESTS sets how many requests there are.
"""

import asyncio
import collections
import json
import os
import random

import aiohttp

from support.servers import serve_command, wait_until

REQUESTS = int(os.environ.get("QMILL_SOAK_REQUESTS", "600"))
CLIENTS = 24
SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
ODD_VALUES = [None, True, -1, 0, 2**63, 1e300, "", "x", [], [[]], [{}], {}, {"type": 1}]


def random_request(rng):
    text = "the mill " * rng.choice([1, 10, 30, 200]) + str(rng.randrange(50))
    messages = [{"role": "user", "content": text}]
    tokens = rng.choice([1, 4, 24])
    path, body = rng.choice(
        [
            ("/v1/chat/completions", {"messages": messages, "n": rng.choice([1, 2])}),
            ("/v1/chat/completions", {"messages": messages, "json_schema": SCHEMA}),
            ("/v1/completions", {"prompt": text, "echo": True, "logprobs": 2, "stop": ["e"]}),
            ("/v1/completions", {"prompt": [[5, 6], [7] * 50], "logit_bias": {"5": 9}}),
            ("/v1/responses", {"input": messages, "max_output_tokens": tokens}),
            ("/v1/messages", {"messages": messages, "system": "Be brief."}),
        ]
    )
    limit = {} if path == "/v1/responses" else {"max_tokens": tokens}
    return path, body | limit | {"stream": rng.random() < 0.6, "top_k": 5, "seed": 1}


def spoiled(rng, value):
    if isinstance(value, dict | list) and value and rng.random() < 0.8:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = spoiled(rng, value[key])
        return value
    return rng.choice(ODD_VALUES)


async def one_request(http, rng):
    path, body = random_request(rng)
    manner = rng.choice(["plain", "plain", "slow", "leaves", "spoiled", "cut"])
    data = json.dumps(spoiled(rng, body) if manner == "spoiled" else body)
    if manner == "cut":
        data = data[: rng.randrange(len(data))]

    async def exchange():
        async with http.post(path, data=data) as response:
            received = b""
            async for piece in response.content.iter_chunked(512):
                received += piece
                await asyncio.sleep(0.005 if manner == "slow" else 0)
        if response.content_type == "text/event-stream":
            last = received.rstrip().rsplit(b"\n\n", 1)[-1]
            endings = (b"[DONE]", b"message_stop", b"response.completed", b"response.incomplete")
            assert any(ending in last for ending in endings), (data, last)
        else:
            assert bool(json.loads(received).get("error")) == (response.status != 200)
        assert response.status in {200, 400, 503}, (data, received)
        if response.status == 503:
            await asyncio.sleep(0.05)
        return response.status

    try:
        return await asyncio.wait_for(exchange(), rng.random() / 10 if manner == "leaves" else 120)
    except asyncio.TimeoutError:
        assert manner == "leaves", f"this request is stuck: {data}"
        return "left"


async def load(url, seeds):
    outcomes, seeds = collections.Counter(), iter(seeds)
    async with aiohttp.ClientSession(url) as http:

        async def client():
            for seed in seeds:
                outcomes.update([await one_request(http, random.Random(seed))])

        await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return outcomes


def test_no_request_fails_or_sticks_and_memory_stays_level(tiny_gguf, tmp_path, device):
    flags = ["--device", device, "-np", "8", "-c", "256", "--cache-tokens", "512"]
    gauges = ("qmill_requests_running", "qmill_requests_waiting", "qmill_cache_usage_ratio")
    outcomes, memory = collections.Counter(), []
    with serve_command(tmp_path, tiny_gguf, *flags, "--max-queue", "14") as server:
        for half in range(2):
            outcomes += asyncio.run(load(server.url, range(half, REQUESTS, 2)))
            wait_until(lambda: not any(map(server.metric, gauges)))
            memory.append(server.metric("process_resident_memory_bytes") / 2**20)
        print(dict(outcomes), memory, server.metric("qmill_preemptions_total"))
    assert {200, 400, "left"} <= outcomes.keys()
    assert memory[1] < memory[0] + 16
    assert server.process.returncode == 0
    assert "failed with" not in server.log.read_text()
    assert "Traceback" not in server.log.read_text()
