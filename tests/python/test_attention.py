"""`qmill.attention` against PyTorch and transformers."""

import numpy as np
import pytest
import torch

import qmill
from support.attention import normal, plain_attention

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_as_good_as_torch(out, q, k, v, **options):
    """The largest error is at most twice that of plain PyTorch in the same precision."""
    exact = plain_attention(q.double(), k.double(), v.double(), **options)
    theirs = (plain_attention(q, k, v, **options) - exact).abs().max()
    assert out.dtype == q.dtype
    assert (out - exact).abs().max() <= 2 * theirs


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("head_dim", [40, 100, 128, 512])
def test_matches_torch(device, dtype, causal, head_dim):
    q, k, v = (
        normal(2, *shape, head_dim, dtype=dtype, device=device)
        for shape in [(70, 4), (150, 2), (150, 2)]
    )
    assert_as_good_as_torch(qmill.attention(q, k, v, causal), q, k, v, causal=causal)


def test_packed_and_transposed_inputs_give_the_bits_of_their_copies(device):
    packed = normal(2, 90, 3, 3, 64, device=device).unbind(3)
    transposed = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in packed]
    expected = qmill.attention(*(x.contiguous() for x in packed))
    assert torch.equal(qmill.attention(*packed), expected)
    assert torch.equal(qmill.attention(*transposed), expected)


def test_views_at_odd_offsets_and_expanded_keys_match(device):
    q = normal(2, 33, 2, 70, device=device)[..., 1:65]
    k, v = (normal(1, 50, 1, 64, device=device).expand(2, 50, 2, 64) for _ in "kv")
    assert_as_good_as_torch(qmill.attention(q, k, v), q, k, v)


@pytest.mark.parametrize("queries", [1, 50])
def test_all_options_compose(device, queries):
    q, k, v = (normal(2, tokens, 4, 64, device=device) for tokens in [queries, 200, 200])
    floats = {"dtype": torch.float32, "device": device}
    options = {
        "causal": True,
        "scale": 0.2,
        "window": 120,
        "sink_tokens": 3,
        "soft_cap": 5,
        "mask": normal(queries, 200, **floats) > -1,
        "bias": normal(4, 1, 200, device=device),
        "alibi_slopes": normal(4, **floats).abs() / 50,
        "sink_logits": normal(4, **floats),
    }
    assert_as_good_as_torch(qmill.attention(q, k, v, **options), q, k, v, **options)


@pytest.mark.parametrize("hidden", [-1e9, -torch.inf, torch.finfo(torch.float32).min])
def test_a_huge_negative_bias_hides_keys(device, hidden):
    q, k, v = (normal(1, 300, 2, 64, device=device) for _ in "qkv")
    bias = torch.where(torch.arange(300, device=device) < 100, 0, hidden)
    assert_as_good_as_torch(qmill.attention(q, k, v, bias=bias), q, k[:, :100], v[:, :100])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("queries", "keys"), [(1, 3000), (4, 300), (200, 300)])
def test_a_row_of_huge_finite_biases_averages_the_keys_with_the_largest(
    device, dtype, queries, keys
):
    q, k, v = (normal(4, n, 2, 64, dtype=dtype, device=device) for n in (queries, keys, keys))
    least = torch.finfo(dtype).min
    bias = torch.full((4, 1, 1, keys), least, dtype=dtype, device=device)
    bias[1, ..., 100:] = -torch.inf
    bias[2, ..., :100] = 0.9 * least
    bias[3, ..., :100], bias[3, ..., 100:] = -least, -0.9 * least
    means = torch.stack([v[0].double().mean(0), *v[1:, :100].double().mean(1)])[:, None]
    # The weights are exactly 0 and 1, so only the sum and the output are rounded.
    out, lse = qmill.attention(q, k, v, bias=bias, return_lse=True)
    assert (out - means).abs().max() < max(torch.finfo(dtype).eps, 2**-10) * means.abs().max()
    torch.testing.assert_close(lse, bias.float().amax(-1).expand_as(lse))


def test_padded_and_ragged_batches_match_each_sequence_alone(device):
    lengths = [70, 0, 9]
    q, k, v = (normal(3, 70, 2, 64, device=device) for _ in "qkv")
    counts = torch.tensor(lengths, dtype=torch.int32, device=device)
    starts = torch.tensor([0, 70, 70, 79], dtype=torch.int32, device=device)
    real = torch.arange(70, device=device) < counts[:, None]
    for x in (q, k, v):
        x[~real] = torch.nan
    padded = qmill.attention(q, k, v, True, query_lengths=counts, key_lengths=counts)
    ragged = qmill.attention(
        q[real], k[real], v[real], True, query_starts=starts, key_starts=starts
    )
    assert torch.equal(padded[real], ragged)
    assert not padded[~real].any()
    alone = [x[2:, :9] for x in (q, k, v)]
    assert_as_good_as_torch(padded[2:, :9], *alone, causal=True)


def test_rows_that_belong_to_no_sequence_are_zeros(device):
    q, k, v = (normal(64, 2, 8, device=device) for _ in "qkv")
    starts = torch.tensor([3, 7], dtype=torch.int32, device=device)
    for _ in range(3):
        out, lse = qmill.attention(q, k, v, query_starts=starts, key_starts=starts, return_lse=True)
        assert_as_good_as_torch(out[None, 3:7], *(x[None, 3:7] for x in (q, k, v)))
        for x in (out, lse):
            assert not torch.cat([x[:3], x[7:]]).any()
            x.fill_(torch.nan)  # The next call may get this memory.
        del out, lse, x


def test_a_call_describes_its_plan(device):
    x = normal(1, 200, 2, 64, device=device)
    assert qmill.describe_attention(x[:, :0], x, x) == "no work"
    assert qmill.describe_attention(x, x, x, True, window=9) not in ("", "no work", "None")
    with pytest.raises(ValueError, match="sink_tokens"):
        qmill.describe_attention(x, x, x, sink_tokens=3)


def test_the_log_sum_exp_merges_two_halves_of_the_keys(device):
    q, k, v = (normal(1, tokens, 2, 64, device=device) for tokens in [20, 90, 90])
    (first, a), (second, b) = (
        qmill.attention(q, k[:, part], v[:, part], return_lse=True, out_dtype=torch.float32)
        for part in (slice(0, 30), slice(30, 90))
    )
    merged = torch.lerp(first, second, torch.sigmoid(b - a)[..., None])
    assert_as_good_as_torch(merged.half(), q, k, v)


def test_block_sparsity_equals_its_mask(device):
    q, k, v = (normal(1, 200, 2, 64, device=device) for _ in "qkv")
    block = torch.arange(200, device=device) // 16
    mask = (block[:, None] - block < 2) | ((block + 1) % 4 == 0)
    out = qmill.attention(q, k, v, True, block_sparsity=qmill.BlockSparsity(16, 2, 4))
    assert_as_good_as_torch(out, q, k, v, causal=True, mask=mask)


@pytest.mark.parametrize("bidirectional", [True, False])
@pytest.mark.parametrize(("buckets", "distance"), [(32, 128), (16, 50)])
def test_t5_bias_matches_transformers(device, bidirectional, buckets, distance):
    from transformers.models.t5.modeling_t5 import T5Attention

    q, k, v = (normal(1, 160, 2, 64, device=device) for _ in "qkv")
    table = normal(2, buckets, device=device)
    offsets = torch.arange(160) - torch.arange(160)[:, None]
    theirs = T5Attention._relative_position_bucket(offsets, bidirectional, buckets, distance)
    ours = qmill.t5_buckets(buckets, distance, bidirectional)
    assert np.array_equal(ours[offsets.clamp(-distance, distance) + distance], theirs)
    out = qmill.attention(q, k, v, relative_bias=table[:, ours])
    assert_as_good_as_torch(out, q, k, v, bias=table[:, theirs])


def test_numpy_arrays_give_a_numpy_array():
    q, k, v = (normal(1, 9, 2, 16, dtype=torch.float32) for _ in "qkv")
    out, lse = qmill.attention(
        q.numpy(), k.numpy(), v.numpy(), mask=np.tri(9, dtype=bool), return_lse=True
    )
    assert np.allclose(out, plain_attention(q, k, v, causal=True), atol=1e-5)
    assert lse.shape == (1, 9, 2)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"windw": 3}, TypeError, "unexpected keyword argument 'windw'"),
        ({"window": 0}, ValueError, "window is 0"),
        ({"window": 1 << 40}, ValueError, "does not fit"),
        ({"path": "flash"}, ValueError, "unknown path flash"),
        ({"mask": torch.ones(4, 4)}, ValueError, "mask is f32"),
        ({"key_lengths": torch.tensor([5], dtype=torch.int32)}, ValueError, "has 5 keys"),
        ({"bias": [0.0]}, ValueError, "bias is a list"),
    ],
)
def test_wrong_options_are_named(options, error, message):
    x = normal(1, 4, 2, 8)
    with pytest.raises(error, match=message):
        qmill.attention(x, x, x, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 300])
def test_a_graph_on_a_side_stream_replays_with_new_inputs(queries):
    q, k, v = (normal(1, tokens, 4, 128, device="cuda") for tokens in [queries, 2000, 2000])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        out = qmill.attention(q, k, v, causal=True)
    q.neg_()
    graph.replay()
    assert torch.equal(out, qmill.attention(q, k, v, causal=True))


@pytest.mark.gpu
def test_131072_tokens_match():
    q, k, v = (normal(1, 131072, 1, 64, device="cuda") for _ in "qkv")
    out = qmill.attention(q, k, v, causal=True)
    assert_as_good_as_torch(out[:, -64:], q[:, -64:], k, v, causal=True)
