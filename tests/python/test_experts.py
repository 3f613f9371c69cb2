"""The expert ops against float64, on weights decoded by the `gguf` package."""

import numpy as np
import pytest
import torch

import qmill
from support.blocks import FORMATS, decode, random_blocks, row_error

EXPERTS, USED = 6, 4


def make_experts(device, format="Q4_K", rows=72, cols=256):
    blocks = random_blocks(np.random.default_rng(rows), format, EXPERTS * rows, cols)
    blocks = blocks.reshape(EXPERTS, rows, -1)
    values = torch.from_numpy(decode(blocks, format).astype(np.float64))
    return qmill.Weight.from_gguf(blocks, format, device), values


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def random_ids(tokens, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(EXPERTS, (tokens, USED), generator=generator, dtype=torch.int32)


def product(x, values, ids):
    return torch.einsum("tuk,tunk->tun", x.double().expand(-1, USED, -1), values[ids.long()])


def tolerance(device):
    """Four roundings to 16 bits, and on the CPU one of the activations to 8 bits."""
    return 4 * 2.0**-11 + (4 / 127 / 12**0.5 if device == "cpu" else 0)


def test_experts_give_back_their_blocks_and_values(device):
    blocks = random_blocks(np.random.default_rng(0), "Q6_K", 15, 256).reshape(3, 5, -1)
    w = qmill.Weight.from_gguf(blocks, "Q6_K", device)
    assert w.shape == (3, 5, 256)
    np.testing.assert_array_equal(w.to_gguf(), blocks)
    np.testing.assert_array_equal(w.to_numpy(), decode(blocks, "Q6_K"))


@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_route_matches_torch(device, score, renormalize):
    logits = randn(128, 50).T  # Its last axis has gaps.
    weights, ids = qmill.route(logits.to(device), 8, score=score, renormalize=renormalize)
    scores = logits.double().softmax(-1) if score == "softmax" else logits.double().sigmoid()
    best, expected_ids = scores.topk(8)
    expected = best / best.sum(-1, keepdim=True) if renormalize else best
    torch.testing.assert_close(ids.cpu(), expected_ids.int())
    torch.testing.assert_close(weights.cpu(), expected.float())


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_matches_float64(device, format):
    w, values = make_experts(device, format)
    for tokens, inputs in [(1, 1), (5, USED), (70, 1)]:
        x, ids = (32 * randn(tokens, inputs, 256)).round().clamp(-127, 127), random_ids(tokens)
        x[..., ::32] = 127  # The CPU's 8-bit codes then hold x exactly.
        y = qmill.expert_matmul(x.half().to(device), w, ids.to(device), out_dtype=torch.float32)
        assert row_error(y.cpu(), product(x, values, ids)) < 4 * 2.0**-11, tokens


def test_numpy_arrays_give_numpy_arrays():
    w, values = make_experts("cpu", "F32")
    weights, ids = qmill.route(randn(3, EXPERTS).numpy(), top_k=USED)
    assert (weights.dtype, ids.dtype) == (np.float32, np.int32)
    x = randn(3, 1, 256)
    y = qmill.expert_matmul(x.numpy(), w, ids)
    assert row_error(y, product(x, values, torch.from_numpy(ids))) < 1e-5


def test_views_equal_their_copies(device):
    w, _ = make_experts(device)
    x = randn(USED, 9, 300).to(device).transpose(0, 1)[..., 1:257]
    ids = random_ids(18).to(device)[::2]
    copies = qmill.expert_matmul(x.contiguous(), w, ids.contiguous())
    assert torch.equal(qmill.expert_matmul(x, w, ids), copies)
    assert qmill.expert_matmul(x[:0], w, ids[:0]).shape == (0, USED, 72)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_feed_forward_matches_float64(device, activation):
    gate_up, up_values = make_experts(device, "Q8_0", 192, 256)
    down, down_values = make_experts(device, "Q4_0", 256, 96)
    x = randn(20, 256) / 8
    weights, ids = qmill.route(randn(20, EXPERTS).to(device), USED)
    y = qmill.expert_feed_forward(x.to(device), gate_up, down, weights, ids, activation=activation)

    z = product(x[:, None], up_values, ids.cpu())
    gate = z[..., 0::2]
    functional = torch.nn.functional
    gate = (
        functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")
    )
    outputs = product(gate * z[..., 1::2], down_values, ids.cpu())
    assert row_error(y.cpu(), (weights.cpu()[..., None] * outputs).sum(1)) < 3 * tolerance(device)


@pytest.mark.parametrize("tokens", [1, 9, 400])
def test_routing_within_the_feed_forward_gives_the_same_bits(device, tokens):
    gate_up, down = make_experts(device, "Q4_K", 512)[0], make_experts(device, "Q6_K", 256)[0]
    x, logits = randn(tokens, 256).to(device) / 8, randn(tokens, EXPERTS).to(device)
    bias, scales = randn(2, EXPERTS, seed=1).to(device)
    routing = {"score": "sigmoid", "bias": bias, "scales": scales, "shared": True}
    options = {"down_bias": randn(EXPERTS, 256).to(device), "swiglu_limit": 1.5}
    choice = qmill.route(logits, 2, **routing)
    expected = qmill.expert_feed_forward(x, gate_up, down, *choice, **options)
    y = qmill.routed_feed_forward(x, gate_up, down, logits, 2, **routing, **options)
    assert torch.equal(y, expected)


def test_every_option_at_once_matches_float64(device):
    gate_up, up_values = make_experts(device, "F16", 192, 256)
    down, down_values = make_experts(device, "F16", 256, 96)
    x, logits = randn(20, 256) / (16 * up_values.float().std()), randn(20, EXPERTS)
    bias, scales = randn(2, EXPERTS, seed=1)
    up_bias, down_bias = randn(EXPERTS, 192), randn(EXPERTS, 256)
    choice = qmill.route(
        logits.to(device), USED - 1, bias=bias.to(device), scales=scales.to(device), shared=True
    )
    biases = {"gate_up_bias": up_bias.to(device), "down_bias": down_bias.to(device)}
    swiglu = {"swiglu_alpha": 1.702, "swiglu_beta": 1, "swiglu_limit": 1.5}
    y = qmill.expert_feed_forward(x.to(device), gate_up, down, *choice, **biases, **swiglu)

    logits = logits.double() + bias
    best, ids = logits[:, :-1].topk(USED - 1)
    ids = torch.cat([ids, torch.full((20, 1), EXPERTS - 1)], 1)
    weights = torch.cat([best.softmax(-1), logits[:, -1:].sigmoid()], 1) * scales[ids]
    z = product(x[:, None], up_values, ids) + up_bias[ids]
    gate, up = z[..., 0::2].clamp(max=1.5), z[..., 1::2].clamp(-1.5, 1.5)
    outputs = product(gate * (1.702 * gate).sigmoid() * (up + 1), down_values, ids) + down_bias[ids]
    # Three products, with inputs that a GPU rounds to fp16.
    assert row_error(y.cpu(), (weights[..., None] * outputs).sum(1)) < 3 * 4 * 2.0**-11


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 100])
def test_a_graph_replays_with_other_experts(tokens):
    w, _ = make_experts("cuda")
    x, logits = randn(tokens, 1, 256).cuda(), randn(tokens, EXPERTS).cuda()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = qmill.expert_matmul(x, w, qmill.route(logits, USED)[1])
    for seed in (1, 2):
        logits.copy_(randn(tokens, EXPERTS, seed=seed))
        graph.replay()
        assert torch.equal(y, qmill.expert_matmul(x, w, qmill.route(logits, USED)[1]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w, x, ids: qmill.route(x, 2), r"logits has shape \[3, 1, 256\]"),
        (lambda w, x, ids: qmill.route(x[:, 0], 257), "top_k is 257"),
        (lambda w, x, ids: qmill.route(x[:, 0], 256, shared=True), "from 1 to 255"),
        (lambda w, x, ids: qmill.route(x[:, 0], 2, score="tanh"), "score is 'tanh'"),
        (lambda w, x, ids: qmill.matmul(x, w), "use expert_matmul"),
        (lambda w, x, ids: qmill.expert_matmul(x, x, ids), "w is a Tensor"),
        (lambda w, x, ids: qmill.expert_matmul(x[:, 0], w, ids), r"\[tokens, inputs, cols\]"),
        (lambda w, x, ids: qmill.expert_matmul(x[..., :128], w, ids), "x is f32.*128.*256"),
        (lambda w, x, ids: qmill.expert_matmul(x, w, ids[:2]), r"ids is i32\[2, 4\]"),
        (lambda w, x, ids: qmill.expert_matmul(x, w, ids.long()), "ids.*int64"),
        (lambda w, x, ids: qmill.expert_feed_forward(x[:, 0], w, w, ids.float(), ids), "72 rows"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(make_experts("cpu")[0], randn(3, 1, 256), random_ids(3))
