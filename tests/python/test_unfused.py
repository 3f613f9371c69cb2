"""`qmill.softmax` and `qmill.convert` against PyTorch."""

import itertools

import pytest
import torch

import qmill
from support.attention import normal, plain_weights

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
TYPES = [*FLOATS, torch.float8_e4m3fn, torch.int8]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_weights(ours, expected):
    """Within one rounding to their type, and what float32 exponents add."""
    info = torch.finfo(ours.dtype)
    assert torch.allclose(ours.double(), expected, info.eps / 2 + 1e-5, info.eps * info.tiny)
    assert not ours[expected == 0].any()


def rounded(x, dtype):
    if dtype == torch.int8:
        return x.nan_to_num().round().clamp(-128, 127).to(dtype)
    return (x.clamp(-448, 448) if dtype == torch.float8_e4m3fn else x).to(dtype)


def assert_same(ours, expected):
    torch.testing.assert_close(
        ours.float().cpu(), expected.float().cpu(), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("keys", [1, 77, 1024, 3001, 70000])
def test_softmax_matches_at_any_width(device, dtype, keys):
    x = 3 * normal(2, 1, 3, keys, dtype=dtype, device=device)
    expected = plain_weights(x.double(), True).nan_to_num()
    assert_weights(qmill.softmax(x, causal=True), expected)
    assert_weights(qmill.softmax(x, causal=True, out=x), expected)


def test_softmax_takes_the_options_of_attention(device):
    floats = {"dtype": torch.float32, "device": device}
    x = normal(2, 3, 40, 300, **floats)
    options = {
        "scale": 0.7,
        "window": 100,
        "soft_cap": 2,
        "mask": normal(2, 1, 40, 300, **floats) > 0,
        "bias": normal(3, 40, 300, device=device),
        "alibi_slopes": normal(3, **floats).abs() / 50,
        "sink_logits": normal(3, **floats),
    }
    out = qmill.softmax(x, out=torch.empty_like(x, dtype=torch.float16), **options)
    assert_weights(out, plain_weights(x.double(), **options))


def test_softmax_gives_padding_zeros(device):
    x = torch.full((2, 2, 20, 20), torch.nan, device=device)
    x[0, :, :9, :9] = normal(2, 9, 9, device=device)
    lengths = torch.tensor([9, 0], dtype=torch.int32, device=device)
    expected = torch.zeros_like(x, dtype=torch.float64)
    expected[:1, :, :9, :9] = plain_weights(x[:1, :, :9, :9].double(), True)
    assert_weights(qmill.softmax(x, True, query_lengths=lengths, key_lengths=lengths), expected)


@pytest.mark.parametrize("offset", [0, 1])
def test_every_pair_of_types_converts_as_in_torch(device, offset):
    special = torch.tensor([torch.nan, torch.inf, -1e9, 0.5, 1.5, 2.5, 2**-10, 3 * 2**-10, 464])
    values = torch.cat([special, torch.randn(2000) * torch.logspace(-4, 3, 2000)])
    for source, target in itertools.product(TYPES, TYPES):
        x = rounded(values, source).to(device)[offset:]
        for scale in (None, torch.tensor([0.37], device=device)):
            out = qmill.convert(x, torch.empty_like(x, dtype=target), scale=scale)
            assert_same(out, rounded(x.float() * (1 if scale is None else scale), target))


def test_packed_int8_rows_become_padded_heads_with_bias_and_gain(device):
    rows = torch.tensor([[0, 1, 2], [-1, -1, -1], [3, -1, -1]], dtype=torch.int32, device=device)
    fused = torch.randint(-128, 128, (4, 7, 20), dtype=torch.int8).to(device)
    k = fused[:, 3:5]
    scale, bias, gain = (normal(*shape, device=device) for shape in [(1,), (2, 20), (3, 1, 2, 20)])
    head_major = torch.full((3, 2, 3, 20), torch.nan, device=device)
    qmill.convert(
        k, head_major.transpose(1, 2), scale=scale.float(), bias=bias, gain=gain, rows=rows
    )
    expected = (k[rows.long()] * scale.float() + bias) * gain * (rows >= 0)[..., None, None]
    assert_same(head_major.transpose(1, 2), expected)


def test_padded_heads_become_packed_rows(device):
    rows = torch.tensor([[1, 2, -1], [0, 4, -1]], dtype=torch.int32, device=device)
    padded = normal(2, 4, 3, 16, device=device).transpose(1, 2)
    out = qmill.convert(
        padded, torch.zeros(4, 4, 16, dtype=torch.float16, device=device), rows=rows
    )
    assert_same(out, torch.stack([padded[1, 0], padded[0, 0], padded[0, 1], 0 * padded[0, 0]]))


def test_empty_tensors_are_no_work(device):
    assert qmill.softmax(normal(1, 2, 0, 5, device=device)).shape == (1, 2, 0, 5)
    assert qmill.convert(normal(0, device=device), normal(0, device=device)).shape == (0,)


def test_wrong_arguments_are_named():
    x = normal(2, 3, 4, 8)
    for call, message in [
        (lambda: qmill.softmax(x[0]), "x is f16"),
        (lambda: qmill.softmax(x, path="mma"), "no path to force"),
        (
            lambda: qmill.softmax(x, key_lengths=torch.tensor([9, 1], dtype=torch.int32)),
            "has 9 keys",
        ),
        (lambda: qmill.convert(x, x[0].clone()), "shapes must agree"),
        (lambda: qmill.convert(x, x[:1].clone()), "y is f16"),
        (lambda: qmill.convert(x, x.to(torch.uint8)), "neither int8 nor"),
        (lambda: qmill.convert(x, x.clone(), bias=x[0, 0, :2]), "bias is f16"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
