"""`qmill.rms_norm` against PyTorch in float64."""

import numpy as np
import pytest
import torch
from torch.nn.functional import rms_norm

import qmill


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(72,), (0, 8), (2, 5, 4097)])
def test_it_rounds_once(device, dtype, shape):
    x, weight = torch.randn(shape).to(device, dtype), torch.randn(shape[-1]).to(device)
    expected = rms_norm(x.double(), shape[-1:], weight.double(), 0.25)
    ours, info = qmill.rms_norm(x, weight, 0.25), torch.finfo(dtype)
    assert ours.dtype == dtype
    assert torch.allclose(ours.double(), expected, info.eps / 2 + 2**-22, info.eps * info.tiny)


def test_it_works_in_place_and_adds_to_a_residual(device):
    x, residual = torch.randn(2, 3, 100).to(device)
    weight = torch.randn(100).to(device)
    normed = qmill.rms_norm(x, weight)
    expected = residual + normed
    assert qmill.rms_norm(x, weight, out=residual, accumulate=True) is residual
    torch.testing.assert_close(residual, expected)
    assert torch.equal(qmill.rms_norm(x, weight, out=x), normed)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accumulate": True}, "accumulate adds to out, which is missing"),
        ({"out": np.ones((3, 2, 4), np.float32)}, r"out has shape \[3, 2, 4\], and x \[2, 3, 4\]"),
        ({"eps": 0}, "eps is 0, and must be positive"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        qmill.rms_norm(np.ones((2, 3, 4), np.float32), np.ones(4, np.float32), **options)
