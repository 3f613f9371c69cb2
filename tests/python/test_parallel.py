"""Layers split over several processes, against one process."""

import itertools
import multiprocessing

import numpy as np
import pytest
import torch
import torch.distributed as dist

from qmill.torch import ColumnParallelLinear, Linear, RowParallelLinear, ulysses_attention
from support.attention import plain_attention
from support.blocks import random_blocks

HIDDEN, WIDTH = 64, 7 * 32  # No group of processes divides seven blocks evenly.


def check_linear_layers(device):
    rng = np.random.default_rng(0)
    up = random_blocks(rng, "Q8_0", WIDTH, HIDDEN), "Q8_0", torch.randn(WIDTH)
    down = random_blocks(rng, "Q4_0", HIDDEN, WIDTH), "Q4_0", torch.randn(HIDDEN)
    x = torch.randn(2, 3, HIDDEN).to(device)
    middle = Linear.from_gguf(*up, device)(x)

    # Only the order of float32 sums may differ.
    close = {"rtol": 1e-4, "atol": 1e-4}
    gathered = ColumnParallelLinear(*up, device=device, gather_output=True)
    torch.testing.assert_close(gathered(x), middle, **close)
    first = ColumnParallelLinear(*up, device=device, multiple_of=32)
    second = RowParallelLinear(*down, device=device)
    assert first.features == second.features
    torch.testing.assert_close(first(x), middle[..., first.features], **close)
    whole = Linear.from_gguf(*down, device)(middle)
    torch.testing.assert_close(second(middle[..., second.features]), whole, **close)

    with pytest.raises(ValueError, match="runs of 48 inputs"):
        RowParallelLinear(*down, multiple_of=48)


def check_attention(device, rank, ranks):
    for lengths, kv_heads in itertools.product([[6] * ranks, [9, 4, 0, 1][:ranks]], [4, 2, 1]):
        q, k, v = (
            torch.randn(2, sum(lengths), *head).to(device)
            for head in [(8, 32), (kv_heads, 32), (kv_heads, 20)]
        )
        own = [x.split(lengths, 1)[rank] for x in (q, k, v)]
        given = None if len(set(lengths)) == 1 else lengths
        for causal in (False, True):
            expected = plain_attention(q.double(), k.double(), v.double(), causal, scale=0.3)
            torch.testing.assert_close(
                ulysses_attention(*own, causal, scale=0.3, lengths=given),
                expected.float().split(lengths, 1)[rank],
            )

    none = torch.randn(2, 0, 4, 8, device=device)
    assert ulysses_attention(none, none, none).shape == none.shape

    x = torch.randn(1, 2, 4, 8, device=device, requires_grad=True)
    out = ulysses_attention(x, x, x)
    with pytest.raises(RuntimeError, match="ulysses_attention has no gradient"):
        out.sum().backward()
    with pytest.raises(ValueError, match="have 4, 3 and 3 heads"):
        ulysses_attention(x, x[:, :, :3], x[:, :, :3])
    if ranks > 1:
        with pytest.raises(ValueError, match="cannot split 3 and 3 heads"):
            ulysses_attention(*[x[:, :, :3]] * 3)


def as_rank(backend, store, rank, ranks):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group(backend, store.as_uri(), rank=rank, world_size=ranks)
    try:
        device = "cuda" if backend == "nccl" else "cpu"
        check_linear_layers(device)
        check_attention(device, rank, ranks)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("backend", "ranks"), [("gloo", 2), ("gloo", 4), pytest.param("nccl", 1, marks=pytest.mark.gpu)]
)
def test_split_layers_equal_whole_ones(tmp_path, monkeypatch, backend, ranks):
    for library in ("GLOO", "NCCL"):
        monkeypatch.setenv(f"{library}_SOCKET_IFNAME", "lo")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["qmill.torch"])
    arguments = [(backend, tmp_path / "store", rank, ranks) for rank in range(ranks)]
    with context.Pool(ranks) as pool:
        pool.starmap_async(as_rank, arguments, chunksize=1).get(300)
