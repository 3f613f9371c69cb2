"""What `qmill.matmul` fuses, its paths, and the ops around it."""

import numpy as np
import pytest
import torch

import qmill
from support.blocks import FORMATS, decode, random_blocks, row_error

ROWS, COLS = 136, 512
TOLERANCE = 4 * 2.0**-11


def make_weight(device, format="F16", rows=ROWS, cols=COLS, seed=0):
    blocks = random_blocks(np.random.default_rng(seed), format, rows, cols)
    values = torch.from_numpy(decode(blocks, format).astype(np.float64))
    return qmill.Weight.from_gguf(blocks, format, device), values


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[-1]))


def rms_norm(x, weight, eps):
    return torch.nn.functional.rms_norm(x.double(), (x.shape[-1],), weight.double(), eps)


def run_peaks(matrix):
    return matrix.unflatten(-1, (-1, 32)).abs().amax(-1).repeat_interleave(32, -1)


def check(y, x, values, eight_bit):
    """Rounding to 8 bits moves each activation by up to half its run's step, evenly spread.

    A weight's scaled code and its offset are rounded apart, so its error goes with its run's peak.
    """
    steps = run_peaks(x) / 127 * eight_bit
    expected = x @ values.T
    errors = (y - expected).abs()
    assert (errors <= steps / 2 @ values.abs().T + TOLERANCE * x.abs() @ run_peaks(values).T).all()
    noise = (steps.square() / 12 @ values.square().T).sum(-1).sqrt()
    assert (errors.norm(dim=-1) <= TOLERANCE * expected.norm(dim=-1) + 3 * noise).all()


@pytest.mark.parametrize("tokens", [1, 70, 1100])
def test_every_option_applies_in_order(device, tokens):
    w, values = make_weight(device)
    (a, a_values), (b, b_values) = make_weight(device, rows=3, seed=1), make_weight(device, cols=3)
    x, norm, bias = randn(tokens, COLS), randn(COLS) / 40, randn(ROWS)
    whole = randn(tokens, ROWS).to(device)
    before = whole.cpu().double()
    out = whole[:, 5 : 5 + ROWS // 2]
    options = {"bias": bias.to(device), "norm_weight": norm.to(device), "norm_eps": 0.5}
    result = qmill.matmul(
        x.to(device), w, lora=(a, b), activation="silu", out=out, accumulate=True, **options
    )
    z = rms_norm(x, norm, 0.5) @ (values + b_values @ a_values).T + bias
    before[:, 5 : 5 + ROWS // 2] += torch.nn.functional.silu(z[:, 0::2]) * z[:, 1::2]
    assert result is out
    assert row_error(whole.cpu(), before) < TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_every_path_and_type_matches_float64_with_outliers(format):
    w, values = make_weight("cuda", format)
    hopper = "wgmma" in qmill.describe_matmul(torch.zeros(9999, COLS, device="cuda"), w)
    for path in ["stream", "int8"] + ["wgmma"] * hopper:
        for dtype, tokens in [(torch.float16, 9), (torch.bfloat16, 65), (torch.float32, 129)]:
            x = randn(tokens, COLS)
            x[::2, 7] = 3e4 if dtype == torch.float16 else 1e6
            x = x.to("cuda", dtype)
            plan = qmill.describe_matmul(x, w, path=path)
            y = qmill.matmul(x, w, path=path, out_dtype=torch.float32).cpu()
            assert plan.startswith((path, "mma"))
            check(y, x.cpu().double(), values, eight_bit="int8" in plan)


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("tokens", [1, 40])
def test_each_product_of_a_chain_reads_what_the_one_before_wrote(device, tokens, gaps):
    first, first_values = make_weight(device, rows=2 * COLS, cols=4096)
    second, second_values = make_weight(device, cols=COLS if gaps else 2 * COLS, seed=1)
    x, before = randn(tokens, 4096), randn(tokens, 2 * COLS)
    columns = slice(None, None, 2 if gaps else 1)
    norm = randn(2 * COLS)[columns].contiguous()
    residual, y = before.clone().to(device), torch.empty(tokens, ROWS, device=device)
    qmill.matmul_chain(
        {"x": x.to(device), "w": first, "out": residual, "accumulate": True},
        {"x": residual[:, columns], "w": second, "out": y, "norm_weight": norm.to(device)},
    )
    expected = before + x.double() @ first_values.T
    assert row_error(residual.cpu(), expected) < TOLERANCE
    assert (
        row_error(y.cpu(), rms_norm(expected[:, columns], norm, 1e-5) @ second_values.T) < TOLERANCE
    )


def test_a_chain_needs_each_output():
    with pytest.raises(ValueError, match="each product must have an out"):
        qmill.matmul_chain({"x": randn(1, COLS), "w": make_weight("cpu")[0]})


def test_several_products_share_quantized_activations(device):
    x, norm = randn(2, 9, COLS), randn(COLS)
    quantized = qmill.quantize_activations(x.to(device), norm_weight=norm.to(device))
    for format in ("Q4_K", "IQ2_XS", "Q8_0"):
        w, values = make_weight(device, format)
        y = qmill.matmul(quantized, w)
        assert y.dtype == torch.float32
        check(y.cpu(), rms_norm(x, norm, 1e-5), values, eight_bit=True)


@pytest.mark.parametrize(("inner_weights", "outer", "inner"), [(None, 2, 12), (3, 4, 6), (1, 6, 2)])
def test_consecutive_batches_share_a_matrix(device, inner_weights, outer, inner):
    blocks = random_blocks(np.random.default_rng(0), "F16", 6 * ROWS, COLS).reshape(6, ROWS, -1)
    values = (
        torch.from_numpy(decode(blocks, "F16")).double().reshape(-1, inner_weights or 6, ROWS, COLS)
    )
    for axis, size in enumerate((outer, inner)):
        values = values.repeat_interleave(size // values.shape[axis], axis)
    x = randn(3, outer, inner, COLS).permute(1, 2, 0, 3)
    w = qmill.Weight.from_gguf(blocks, "F16", device)
    y = qmill.batched_matmul(x.to(device), w, inner_weights=inner_weights)
    assert row_error(y.cpu(), x.double() @ values.mT) < TOLERANCE


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"accumulate": True}, "out, which is missing"),
        ({"out": torch.zeros(2, 3)}, r"out has shape \[2, 3\]"),
        ({"activation": "relu"}, "activation is 'relu'"),
        ({"path": "fast"}, "path is 'fast'"),
        ({"path": "int8"}, "not on the CPU"),
        ({"lora": [1, 2]}, "lora is a int"),
        ({"norm_weight": torch.zeros(3)}, "norm_weight"),
    ],
)
def test_a_bad_option_is_named(options, words):
    with pytest.raises(ValueError, match=words):
        qmill.matmul(randn(2, COLS), make_weight("cpu")[0], **options)
