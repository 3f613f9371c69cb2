"""What docs/attention.md composes from several ops, against float64. Unused memory holds NaN."""

import math

import pytest
import torch

import qmill
from support.attention import (
    frequencies,
    indices,
    plain_attention,
    plain_weights,
    rotated,
    slots_of,
)
from support.blocks import row_error

HEADS, KV_HEADS, DIM = 6, 2, 32
ROW = [HEADS, KV_HEADS, KV_HEADS]
FLOAT32 = 1e-5
"""A few dozen roundings to float32, on values of about 1."""
FLOAT16 = 4 * 2**-11
"""For `row_error`: a cache's keys and values, and a GPU's queries and weights, are each rounded."""


@pytest.fixture(autouse=True)
def _on_device(device):
    torch.manual_seed(0)
    with torch.device(device):
        yield


def nans(*shape, dtype=torch.float32):
    return torch.full(shape, torch.nan, dtype=dtype)


def ints(values):
    return indices(values, torch.get_default_device())


def poisoned_cache(pages, device):
    cache = qmill.KvCache(pages, KV_HEADS, DIM, device=device)
    cache.write(ints(range(64 * pages)), *nans(2, 64 * pages, KV_HEADS, DIM))
    return cache


def padding_rows(lengths, tokens):
    """`convert`'s rows, for sequences that lie end to end."""
    real = torch.arange(tokens) < torch.tensor(lengths)[:, None]
    return torch.where(real, real.flatten().cumsum(0).view_as(real) - 1, -1).int()


def turned(x, positions):
    return rotated(x, (torch.as_tensor(positions)[:, None] * frequencies(DIM)).cpu()).to(x.device)


def attended(q, k, v, **options):
    """For one sequence."""
    return plain_attention(*(x.double()[None] for x in (q, k, v)), **options)[0]


def assert_near(ours, expected, atol=FLOAT32):
    torch.testing.assert_close(ours.double(), expected, rtol=0, atol=atol)


def assert_rows_near(ours, expected, tolerance=FLOAT16):
    assert row_error(ours.flatten(1).double().cpu(), expected.flatten(1).cpu()) < tolerance


def test_a_whole_block_with_adapters_and_a_linear_cache(device):
    """No projection is as wide as the residual, and each adapter has its own rank."""
    batch, hidden, capacity = 2, 96, 20

    def layer(rows, cols, rank):
        shapes = [(rows, cols), (rank, cols), (rows, rank)]
        w, a, b = (
            qmill.Weight.quantize(torch.randn(shape) / shape[1] ** 0.5, format, device)
            for shape, format in zip(shapes, ["Q4_0", "F16", "F16"], strict=True)
        )
        exact = [torch.tensor(m.to_numpy()).double() for m in (w, a, b)]
        return w, (a, b), exact[0] + exact[2] @ exact[1]

    projections = [layer(heads * DIM, hidden, r) for heads, r in zip(ROW, [8, 4, 16], strict=True)]
    output, output_lora, exact_output = layer(hidden, HEADS * DIM, 8)
    norm, rope = torch.rand(hidden) + 0.5, qmill.Rope(DIM, device=device)
    caches = nans(2, batch, KV_HEADS, capacity, DIM)
    given = torch.randn(batch, 12, hidden)

    residual = given.clone()
    for past, end in [(0, 7), (7, 8), (8, 12)]:
        x = residual[:, past:end].contiguous()
        q, k, v = (
            qmill.matmul(x, w, norm_weight=norm, norm_eps=0.1, lora=lora).unflatten(2, (-1, DIM))
            for w, lora, _ in projections
        )
        positions = ints(range(past, end)).repeat(batch)
        q, k = (rope(part.flatten(0, 1), positions).view_as(part) for part in (q, k))
        for part, cache in zip((k, v), caches, strict=True):
            qmill.convert(part, cache.transpose(1, 2)[:, past:end])
        out = qmill.attention(q, *caches.transpose(2, 3), True, key_lengths=ints([end] * batch))
        qmill.matmul(out.flatten(2), output, lora=output_lora, out=x, accumulate=True)
        residual[:, past:end] = x

    assert caches[..., 12:, :].isnan().all()
    for x, ours in zip(given.double(), residual, strict=True):
        normed = x * norm / (x.square().mean(1, keepdim=True) + 0.1).sqrt()
        q, k, v = ((normed @ w.T).unflatten(1, (-1, DIM)) for *_, w in projections)
        out = attended(turned(q, range(12)), turned(k, range(12)), v, causal=True)
        # Each of four products may round its input to 8 bits, by 4 / 127 / 12^0.5 at most.
        assert_rows_near(ours - x, out.flatten(1) @ exact_output.T, 4**0.5 * 0.01)


def test_sequences_of_different_lengths_append_to_a_linear_cache():
    capacity, lengths = 9, [4, 0, 9]
    cache = nans(2, 3, capacity, KV_HEADS, DIM)
    history = torch.randn(2, 3, capacity + 1, KV_HEADS, DIM)
    for b, length in enumerate(lengths):
        cache[:, b, :length] = history[:, b, :length]
    new = history[:, range(3), lengths]
    rows = ints([[b * capacity + n if n < capacity else -1] for b, n in enumerate(lengths)])
    for part, half in zip(new, cache, strict=True):
        qmill.convert(part[:, None], half.flatten(0, 1), rows=rows)

    q, now = torch.randn(3, 1, HEADS, DIM), [5, 1, 9]
    out = qmill.attention(q, *cache, key_lengths=ints(now))
    for b, length in enumerate(now):
        assert cache[:, b, length:].isnan().all()
        assert_near(out[b], attended(q[b], *history[:, b, :length]))


@pytest.mark.parametrize("widths", [(20, 20, 7), (20, 7)])
def test_packed_heads_whose_values_have_another_size_are_read_in_place(widths):
    packed = nans(2, 50, 3, sum(widths) + 3)
    packed[..., 3:] = torch.randn(2, 50, 3, sum(widths))
    q, k, v = [torch.randn(2, 9, 3, 20), *packed[..., 3:].split(widths, 3)][-3:]
    assert_near(qmill.attention(q, k, v), plain_attention(q.double(), k.double(), v.double()))


def test_a_mask_of_fractions_is_a_mask_and_a_bias():
    x, m = torch.randn(2, 3, 5, 40), 1 - torch.rand(2, 1, 5, 40) / 5000
    m[torch.rand_like(m) < 0.3] = 0
    m[1, 0, 2] = 0
    bias, slopes = -10000 * (1 - m), torch.tensor([0.5, 0.25, 0.125])
    options = {"scale": 0.6, "soft_cap": 1.5, "alibi_slopes": slopes, "mask": m != 0, "bias": bias}
    assert_near(qmill.softmax(x, **options), plain_weights(x.double(), **options).nan_to_num())


@pytest.mark.parametrize("per_head", [False, True])
def test_block_sparsity_takes_the_place_of_softmaxs_mask(per_head):
    x, heads, length = nans(1, 3, 50, 50), torch.arange(3)[:, None, None], 41
    x[..., :length, :length] = torch.randn(3, length, length)
    block = torch.arange(length) // 3
    mask = (block[:, None] - block < 2) | ((block + heads * (7 // 3) * per_head + 1) % 7 == 0)
    expected = torch.zeros_like(x, dtype=torch.float64)
    expected[..., :length, :length] = plain_weights(
        x[..., :length, :length].double(), True, mask=mask
    )
    lengths = {"query_lengths": ints([length]), "key_lengths": ints([length])}
    blocks = qmill.BlockSparsity(3, 2, 7, per_head)
    assert_near(qmill.softmax(x, True, block_sparsity=blocks, **lengths), expected)


def test_an_explicit_relative_bias_is_a_corner_of_its_table():
    x, table = torch.randn(2, 3, 9, 9), nans(3, 16, 16, dtype=torch.float16)
    corner = table[:, :9, :9].normal_()
    assert_near(qmill.softmax(x, bias=corner), (x.double() + corner).softmax(-1))
    exact = x.double() + corner
    assert_near(qmill.convert(x, x, bias=corner), exact)


@pytest.mark.parametrize("bidirectional", [True, False])
def test_a_bucketed_relative_bias_follows_the_past_length(bidirectional):
    def bucket(r):
        n, base, a = (16, 16 * (r > 0), abs(r)) if bidirectional else (32, 0, max(-r, 0))
        e = n // 2
        far = e + int((n - e) * math.log(max(a, e) / e) / math.log(128 / e) + 1e-9)
        return base + (a if a < e else min(n - 1, far))

    x, table = torch.randn(1, 2, 20, 1100), torch.randn(2, 32).half()
    buckets = torch.tensor([[bucket(j - i) for j in range(1100)] for i in range(1080, 1100)])
    ours = qmill.softmax(x, relative_bias=table[:, qmill.t5_buckets(32, 128, bidirectional)])
    assert_near(ours, (x.double() + table[:, buckets]).softmax(-1))


def test_packed_rows_get_a_bias_and_their_tasks_gain_and_become_padded_heads():
    rows, tasks = padding_rows([3, 0, 2], 4), [1, 0, 2]
    k, bias, gains = torch.randn(6, 2, 7), torch.randn(2, 7), torch.randn(3, 2, 7)
    k[5] = torch.nan
    gain, out = gains[tasks][:, None], nans(3, 2, 4, 7)
    qmill.convert(k, out.transpose(1, 2), bias=bias, gain=gain, rows=rows)
    expected = ((k.double()[rows] + bias) * gain).masked_fill((rows < 0)[..., None, None], 0)
    assert_near(out.transpose(1, 2), expected)


def test_int8_rows_are_scaled_biased_rotated_and_split(device):
    rows, positions = padding_rows([3, 2], 4), [0, 1, 2, 0, 1]
    fused = torch.randint(-128, 128, (5, sum(ROW), DIM), dtype=torch.int8)
    scales, bias = torch.rand(3) / 64, torch.randn(sum(ROW), DIM)
    rope = qmill.Rope(DIM, device=device)
    for c, (codes, own_bias) in enumerate(zip(fused.split(ROW, 1), bias.split(ROW), strict=True)):
        x = qmill.convert(codes, nans(*codes.shape), scale=scales[c : c + 1], bias=own_bias)
        expected = codes.double() * scales[c] + own_bias
        if c < 2:
            x, expected = rope(x, ints(positions)), turned(expected, positions)
        out = qmill.convert(x, nans(2, ROW[c], 4, DIM).transpose(1, 2), rows=rows)
        assert_near(out, expected[rows] * (rows >= 0)[..., None, None])


def test_padded_heads_become_packed_int8_rows():
    rows, x = padding_rows([3, 0, 2], 4), torch.randn(3, 2, 4, 7).transpose(1, 2)
    x[rows < 0] = torch.nan
    out = torch.empty(5, 2, 7, dtype=torch.int8)
    qmill.convert(x, out, scale=torch.tensor([128.0]), rows=rows)
    assert torch.equal(out.double(), (x[rows >= 0].double() * 128).round().clamp(-128, 127))


def vision_positions(t, start, length):
    return torch.where(t <= start, t, (t - length + 1).clamp(min=start + 1))


@pytest.mark.parametrize("kind", ["draft tree", "delta", "vision span"])
def test_positions_turn_tokens_while_slots_and_logn_follow_their_index(device, kind):
    t = torch.arange(11)
    mask = torch.ones(11, 11, dtype=torch.bool)
    if kind == "draft tree":  # Tokens 8 and 9 are children of 7, and 10 is a child of 9.
        positions = torch.tensor([*range(8), 8, 8, 9])
        mask[9:, 8] = False
    else:
        positions = t - 3 if kind == "delta" else vision_positions(t, 2, 5)
    logn = (torch.log(t + 1.0) / math.log(4)).clamp(min=1)
    qkv, cache = torch.randn(11, sum(ROW), DIM), poisoned_cache(2, device)
    options = {"rope": qmill.Rope(DIM, device=device), "query_factors": logn}
    chunks = [
        cache.self_attention(
            qkv[past:end].flatten(1),
            ints([[1]]),
            ints([end]),
            ints([0, end - past]),
            positions=positions[past:end].int(),
            mask=mask[past:end, :end],
            **options,
        )
        for past, end in [(0, 7), (7, 11)]
    ]
    q, k, v = qkv.split(ROW, 1)
    q, k = turned(q, positions) * logn[:, None, None], turned(k, positions)
    assert_rows_near(torch.cat(chunks), attended(q, k, v, causal=True, mask=mask))
    assert_rows_near(cache.read(ints(range(64, 75)))[0], k)


@pytest.mark.parametrize("chunk", [1, 50])
def test_a_ring_of_pages_serves_a_window_with_sinks(device, chunk):
    length, window, sinks = 500, 100, 4
    ring = -(-(window + chunk) // 64) + 1
    cache, rope = poisoned_cache(1 + ring, device), qmill.Rope(DIM, device=device)
    table = ints([[0, *(1 + page % ring for page in range(length // 64))]])
    qkv, rules = torch.randn(length, sum(ROW), DIM), {"window": window, "sink_tokens": sinks}
    chunks = [
        cache.self_attention(
            part.flatten(1), table, ints([(i + 1) * chunk]), ints([0, chunk]), rope=rope, **rules
        )
        for i, part in enumerate(qkv.split(chunk))
    ]
    q, k, v = qkv.split(ROW, 1)
    q, k = turned(q, range(length)), turned(k, range(length))
    assert_rows_near(torch.cat(chunks), attended(q, k, v, causal=True, **rules))


def test_a_long_prompt_fills_a_ring_of_slots_whose_keys_are_turned_as_they_are_read(device):
    length, window, sinks = 150, 40, 4
    t, cache = torch.arange(length), poisoned_cache(1, device)
    live = (t < sinks) | (t >= length - (window - sinks))
    slots = torch.where(t < sinks, t, sinks + (t - sinks) % (window - sinks)).where(live, -1).int()
    head_major = torch.randn(2, KV_HEADS, length, DIM)
    cache.write(slots, *head_major.transpose(1, 2))

    rope, q = qmill.Rope(DIM, device=device), torch.randn(1, HEADS, DIM)
    keys, values = cache.read(slots[live])
    out = qmill.attention(q[None], rope(keys, ints(range(window)))[None], values[None])[0]
    k, v = head_major.transpose(1, 2)[:, live]
    assert_rows_near(out, attended(q, turned(k, range(window)), v))
    assert cache.read(ints(range(window, 64)))[0].isnan().all()


def test_a_decoder_attends_to_encoder_rows_that_were_written_once(device):
    lengths, table, cache = [70, 5], ints([[2, 0], [1, -1]]), poisoned_cache(3, device)
    encoder = torch.randn(75, 2, KV_HEADS, DIM)
    slots = torch.cat([slots_of(*pair) for pair in zip(table, lengths, strict=True)])
    cache.write(slots, *encoder.unbind(1))
    for tokens in (3, 1):
        fused = nans(2, tokens, sum(ROW), DIM, dtype=torch.float16)
        q = fused[:, :, :HEADS].normal_()
        out = cache.attention(q, table, ints(lengths))
        for ours, queries, rows in zip(out, q, encoder.split(lengths), strict=True):
            assert_rows_near(ours, attended(queries, *rows.unbind(1)))
