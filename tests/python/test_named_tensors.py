"""FP8, NVFP4 and compressed-tensors layers, against Torch's reading of their tensors."""

import pickle

import numpy as np
import pytest
import torch

import qmill
import qmill.torch
from support.blocks import decode, random_blocks, row_error
from support.named_layers import E4M3, LAYERS

FLOAT_LAYERS = [kind for kind in LAYERS if not kind.startswith("int")]
TOLERANCE = 4 * 2.0**-11


def make_layer(kind, rows=136, cols=576):
    """It ends inside a block and a tile, and its rows and columns differ in size."""
    w = torch.randn(rows, cols) * torch.logspace(-2, 0, rows)[:, None]
    w[:, 128:256] *= 0.1
    w[::7, ::101] *= 8
    return LAYERS[kind](w)


def ternary(*shape):
    """Activations that 8 bits hold exactly."""
    return torch.randint(-1, 2, shape).half()


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        wide = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
        stored = (wide.view(torch.uint8) if wide.dtype == E4M3 else wide).numpy()
        np.testing.assert_array_equal(np.asarray(actual[name]), stored, name, strict=True)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("kind", LAYERS)
def test_values_and_tensors_come_back(device, kind):
    tensors, values = make_layer(kind)
    tensors["input_scale"] = torch.tensor(0.25)
    w = qmill.Weight.from_tensors(tensors, device=device)
    np.testing.assert_allclose(w.to_numpy(), values, rtol=2.0**-23)  # A reciprocal and a product.
    assert_same_tensors(w.to_tensors(), tensors)
    with pytest.raises(ValueError, match="use to_tensors"):
        w.to_gguf()


@pytest.mark.parametrize("kind", LAYERS)
def test_products_match_float64_and_repeat(device, kind):
    tensors, values = make_layer(kind)
    w = qmill.Weight.from_tensors(tensors, device=device)
    for tokens in (1, 9, 40, 100, 600):
        x = ternary(tokens, 576)
        y = qmill.matmul(x.to(device), w, out_dtype=torch.float32)
        error = (y.cpu() - x.double() @ values.T) / values.norm(dim=1)  # Small rows count alike.
        assert error.square().mean().sqrt() < TOLERANCE, tokens
        assert torch.equal(qmill.matmul(x.to(device), w, out_dtype=torch.float32), y)


@pytest.mark.parametrize("kind", [*FLOAT_LAYERS, "int8-row"])
def test_experts_have_scales_of_their_own(device, kind):
    layers = [LAYERS[kind](torch.randn(72, 320) * size) for size in (1, 0.01, 30)]
    tensors = {name: torch.stack([own[name] for own, _ in layers]) for name in layers[0][0]}
    values = torch.stack([own for _, own in layers])
    w = qmill.Weight.from_tensors(tensors, device=device)
    np.testing.assert_allclose(w.to_numpy(), values, rtol=2.0**-23)
    assert_same_tensors(w.to_tensors(), tensors)
    for tokens in (1, 70):
        x, ids = ternary(tokens, 2, 320), torch.randint(3, (tokens, 2), dtype=torch.int32)
        y = qmill.expert_matmul(x.to(device), w, ids.to(device), out_dtype=torch.float32)
        expected = (values[ids] @ x.double()[..., None])[..., 0]
        assert row_error(y.cpu(), expected) < TOLERANCE, tokens


@pytest.mark.parametrize("kind", ["fp8-row", "fp8-block", "nvfp4-compressed", "int4-zeros"])
def test_a_module_is_saved_moved_and_loaded_under_the_checkpoints_names(device, kind):
    (tensors, values), (others, _) = make_layer(kind), make_layer(kind)
    bias = {"bias": torch.randn(136)}
    linear = qmill.torch.Linear.from_tensors(others | bias).to(device)
    linear.load_state_dict(tensors | bias)
    linear = pickle.loads(pickle.dumps(linear))
    assert_same_tensors({k: v.cpu() for k, v in linear.state_dict().items()}, tensors | bias)
    x = ternary(5, 576).float()
    assert row_error(linear(x.to(device)).cpu(), x.double() @ values.T + bias["bias"]) < TOLERANCE


@pytest.mark.parametrize("kind", [*FLOAT_LAYERS, "int4", "int8-bytes", "int8-row"])
def test_a_packed_weight_is_about_as_small_as_its_tensors(device, kind):
    tensors, _ = make_layer(kind, 128, 2048)
    packed = qmill.torch.Linear.from_tensors(tensors, device=device).weight.packed
    allowed = 1.12 if kind == "int4" else 1.04  # Zero points take room even if they are absent.
    assert packed.numel() < allowed * sum(tensor.nbytes for tensor in tensors.values())


def test_gguf_blocks_take_the_scale_beside_them(device):
    blocks = random_blocks(np.random.default_rng(0), "NVFP4", 40, 128).reshape(2, 20, -1)
    scale = np.float32([0.3, 1e-7])
    w = qmill.Weight.from_gguf(blocks, "NVFP4", device, scale)
    np.testing.assert_array_equal(w.to_numpy(), decode(blocks, "NVFP4") * scale[:, None, None])
    np.testing.assert_equal(w.to_tensors(), {"weight": blocks, "scale": scale})
    with pytest.raises(ValueError, match="only F8_E4M3 and NVFP4 take a scale"):
        qmill.Weight.from_gguf(blocks, "Q4_0", device, scale)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("fp8-row", {"weight": torch.full((136, 576), torch.nan).to(E4M3)}, "codes hold a NaN"),
        ("fp8-row", {"weight": torch.ones(136, 576).to(torch.float8_e5m2)}, "float8_e5m2"),
        ("fp8-row", {"weight_scale": torch.full((136,), torch.inf)}, "a scale is inf"),
        ("fp8-row", {"weight_scale": torch.ones(136, 18)}, r"the scales are \[136, 18\]"),
        ("fp8-row", {"weight_scale": torch.ones(136, 18, dtype=torch.uint8)}, "must hold floats"),
        ("fp8-row", {"pre_quant_scale": torch.ones(576)}, "have pre_quant_scale"),
        ("fp8-row", {"weight": None}, "neither weight nor weight_packed"),
        ("nvfp4-modelopt", {"weight_scale": (-torch.ones(136, 36)).to(E4M3)}, "negative or NaN"),
        ("nvfp4-modelopt", {"weight_scale": None}, "lack weight_scale"),
        ("nvfp4-compressed", {"weight_global_scale": torch.zeros(1)}, "a scale is inf"),
        ("int4", {"weight_shape": torch.tensor([136, 768])}, "bits is 3"),
        ("int4", {"weight_scale": torch.ones(136, 7)}, "scales is f32"),
    ],
)
def test_tensors_that_cannot_be_used_are_named(kind, change, message):
    tensors = make_layer(kind)[0] | change
    with pytest.raises(ValueError, match=message):
        qmill.Weight.from_tensors({k: v for k, v in tensors.items() if v is not None}, device="cpu")
