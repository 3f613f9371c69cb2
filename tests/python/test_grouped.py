"""GPTQ and AWQ weights, against NumPy's reading of their tensors."""

import numpy as np
import pytest
import torch

import qmill
from support.blocks import row_error

ROWS = 72


def random_words(rng, *shape):
    return rng.integers(2**32, size=shape, dtype=np.uint32).view(np.int32)


def fields(words, bits):
    """Each word's fields, lowest first, along a new last axis."""
    return (words[..., None] >> np.arange(0, 32, bits)) & (2**bits - 1)


def random_gptq(cols, bits, group_size, version, shuffled):
    """The tensors, and the matrix [N, K] that they stand for."""
    rng = np.random.default_rng(0)
    g_idx = np.arange(cols, dtype=np.int32) // (cols if group_size < 0 else group_size)
    groups = g_idx[-1] + 1
    if shuffled:
        rng.shuffle(g_idx)
    tensors = {
        "qweight": random_words(rng, cols * bits // 32, ROWS),
        "qzeros": random_words(rng, groups, ROWS * bits // 32),
        "scales": rng.uniform(-0.01, 0.01, (groups, ROWS)).astype(np.float16),
    }
    codes = fields(tensors["qweight"], bits).transpose(0, 2, 1).reshape(cols, ROWS)
    zeros = fields(tensors["qzeros"], bits).reshape(groups, ROWS) + (version == 1)
    matrix = tensors["scales"][g_idx].astype(np.float64) * (codes - zeros[g_idx])
    return tensors | ({"g_idx": g_idx} if shuffled else {}), matrix.T


def check(w, tensors, matrix, device):
    assert w.shape == matrix.shape
    np.testing.assert_array_equal(w.to_numpy(), matrix)
    np.testing.assert_equal(w.to_tensors(), tensors)
    for tokens in (1, 40, 1100):
        # The CPU rounds activations to 8 bits, which hold -1, 0 and 1 exactly.
        x = np.random.default_rng(0).integers(-1, 2, (tokens, w.shape[1]))
        y = qmill.matmul(torch.from_numpy(x).to(device, torch.float32), w).cpu()
        assert row_error(y, x @ matrix.T) < (1e-5 if device == "cpu" else 2e-3)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("cols", "bits", "group_size", "shuffled"),
    [(512, 4, 128, False), (192, 4, 128, True), (200, 4, -1, False), (256, 8, 32, True)],
)
def test_gptq_expands_multiplies_and_unpacks(device, cols, bits, group_size, shuffled, version):
    tensors, matrix = random_gptq(cols, bits, group_size, version, shuffled)
    w = qmill.Weight.from_gptq(
        **tensors, bits=bits, group_size=group_size, version=version, device=device
    )
    assert w.format == ("GPTQ" if version == 1 else "GPTQ_V2")
    check(w, tensors, matrix, device)


def test_awq_expands_multiplies_and_unpacks(device):
    rng = np.random.default_rng(0)
    tensors = {
        "qweight": random_words(rng, 256, ROWS // 8),
        "qzeros": random_words(rng, 4, ROWS // 8),
        "scales": rng.uniform(-0.01, 0.01, (4, ROWS)).astype(np.float16),
    }
    codes, zeros = (
        fields(tensors[name], 4)[..., np.argsort([0, 2, 4, 6, 1, 3, 5, 7])].reshape(-1, ROWS)
        for name in ("qweight", "qzeros")
    )
    matrix = tensors["scales"].repeat(64, 0).astype(np.float64) * (codes - zeros.repeat(64, 0))
    w = qmill.Weight.from_awq(**tensors, group_size=64, device=device)
    assert w.format == "AWQ"
    check(w, tensors, matrix.T, device)


def test_takes_torch_tensors_from_any_device(device):
    tensors, matrix = random_gptq(256, 4, 128, 1, shuffled=True)
    given = {name: torch.from_numpy(array).to(device) for name, array in tensors.items()}
    given["g_idx"] = given["g_idx"].long()
    given["qweight"] = given["qweight"].T.contiguous().T
    check(qmill.Weight.from_gptq(**given, device=device), tensors, matrix, device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_takes_scales_in_the_models_own_type(device, dtype):
    tensors, matrix = random_gptq(256, 4, 128, 1, shuffled=False)
    stored = tensors["scales"].astype(np.float64)
    scales = torch.from_numpy(stored).to(torch.bfloat16).to(dtype)
    rounded = scales.double().numpy()
    w = qmill.Weight.from_gptq(**tensors | {"scales": scales}, device=device)
    levels = np.round(matrix / stored.repeat(128, 0).T)
    check(w, tensors | {"scales": rounded}, levels * rounded.repeat(128, 0).T, device)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "version is 3"),
        ({"bits": 2}, "bits is 2"),
        ({"group_size": 64}, "scales has 2 groups"),
        ({"scales": np.zeros((2, ROWS), np.int32)}, "scales is i32"),
        ({"scales": np.full((2, ROWS), 1e5, np.float32)}, "the largest scale is 100000"),
        ({"scales": np.full((2, ROWS), 1e-9, np.float32)}, "the largest scale is 1e-09"),
        ({"qzeros": np.zeros((2, 8), np.int32)}, "qzeros is"),
        ({"qweight": [1]}, "qweight"),
        ({"g_idx": np.full(256, 2)}, r"g_idx\[0\] is 2"),
        ({"g_idx": np.full(256, 2**32)}, "g_idx"),
        ({"g_idx": np.zeros(256, np.float32)}, "g_idx is f32"),
    ],
)
def test_bad_tensors_are_refused(change, message):
    tensors, _ = random_gptq(256, 4, 128, 1, shuffled=False)
    with pytest.raises(ValueError, match=message):
        qmill.Weight.from_gptq(**tensors | change, device="cpu")


def test_each_kind_of_weight_names_its_own_inverse():
    tensors, _ = random_gptq(256, 4, 128, 1, shuffled=False)
    with pytest.raises(ValueError, match="to_tensors"):
        qmill.Weight.from_gptq(**tensors, device="cpu").to_gguf()
    with pytest.raises(ValueError, match="to_gguf"):
        qmill.Weight.quantize(np.ones((2, 32)), "Q8_0", "cpu").to_tensors()
