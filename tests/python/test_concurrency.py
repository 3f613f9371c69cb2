"""Ops beside other work on one GPU: other graphs, other streams, and the caller's own kernels."""

from functools import partial

import numpy as np
import pytest
import torch

import qmill
from support.blocks import random_blocks

pytestmark = pytest.mark.gpu

CALLS = 20


def randn(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.float16)


def weight(format, rows, cols, seed=0):
    blocks = random_blocks(np.random.default_rng(seed), format, rows, cols)
    return qmill.Weight.from_gguf(blocks, format, "cuda")


def split_product(tokens, path="auto"):
    w = weight("Q4_K", 1024, 8192)
    assert "split" in qmill.describe_matmul(randn(tokens, 8192), w, path=path)
    return partial(qmill.matmul, w=w, path=path, out_dtype=torch.float32), (tokens, 8192)


def adapted_product():
    lora = weight("F16", 32, 2048), weight("F16", 4096, 32)
    w = weight("Q4_K", 4096, 2048)
    return partial(qmill.matmul, w=w, lora=lora, out_dtype=torch.float32), (1, 2048)


def attention(queries, keys):
    k, v = randn(2, 1, keys, 1, 128)
    return partial(qmill.attention, k=k, v=v), (1, queries, 8, 128)


def scan():
    decay, (gate_x, gate_a) = randn(1024) - 5, randn(2, 1, 4096, 1024)
    return (
        lambda x: qmill.rg_lru(x, decay, gate_x, gate_a, torch.empty(1, 1024, device="cuda")),
        gate_x.shape,
    )


# Each gives an op whose blocks signal each other, and the shape of its input.
SIGNALLING = {
    "stream-k": partial(split_product, 48),
    "stream-k in clusters": partial(split_product, 512),
    "stream-k with int8": partial(split_product, 48, "int8"),
    "adapter": adapted_product,
    "decode": partial(attention, 1, 4096),
    "relay": partial(attention, 2400, 2048),
    "scan": scan,
}


@pytest.mark.parametrize("name", SIGNALLING)
def test_two_graphs_and_eager_calls_on_their_capture_stream_run_at_once(name):
    torch.manual_seed(0)
    op, shape = SIGNALLING[name]()
    inputs = randn(3, CALLS, *shape)

    def run(index):
        return torch.stack([op(x) for x in inputs[index]])

    alone = [run(index) for index in range(3)]
    graphs, results = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()], []
    for index, graph in enumerate(graphs):
        with torch.cuda.graph(graph):
            capture_stream = torch.cuda.current_stream()
            results.append(run(index))

    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    for _ in range(20):
        for result in results:
            result.zero_()
        torch.cuda.synchronize()
        for stream, graph in zip(streams, graphs, strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(200_000)  # So that the host has enqueued both when they start.
                graph.replay()
        with torch.cuda.stream(capture_stream):
            eager = run(2)
        torch.cuda.synchronize()
        assert all(map(torch.equal, [*results, eager], alone))


@pytest.mark.parametrize("tokens", [1, 48])
@pytest.mark.parametrize("captured", [False, True])
def test_a_product_waits_for_the_kernel_that_writes_its_weight(tokens, captured):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("kernels overlap from compute capability 9.0 on")
    from support.late_copy import late_copy

    w, source = weight("Q4_K", 256, 2048), weight("Q4_K", 256, 2048, seed=1)
    x = randn(tokens, 2048)
    expected = qmill.matmul(x, source)

    def run():
        w._tensor.zero_()
        late_copy(w._tensor, source._tensor)
        return qmill.matmul(x, w)

    run()  # The first call compiles and loads the kernels.
    if captured:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = run()
        graph.replay()
    else:
        y = run()
    assert torch.equal(y, expected)
