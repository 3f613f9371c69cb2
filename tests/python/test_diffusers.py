"""`qmill.diffusers` against diffusers' own paths."""

import gguf
import pytest
import torch

import qmill.diffusers
from qmill.torch import Linear
from support.gguf_files import finish

diffusers = pytest.importorskip("diffusers")

# Rounding to 8 bits errs by under 4 / 127 / 12^0.5, and some four products lie on the way.
TOLERANCE = 2 * 4 / 127 / 12**0.5


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def torch_attention_calls(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run()
    return sum(event.name == "aten::scaled_dot_product_attention" for event in profile.events())


@pytest.fixture
def flux(tmp_path):
    """Loaded by diffusers from a GGUF file."""
    torch.manual_seed(0)
    source = diffusers.FluxTransformer2DModel(
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=32,
        num_attention_heads=2,
        joint_attention_dim=64,
        pooled_projection_dim=32,
        axes_dims_rope=(8, 12, 12),
    )
    source.save_config(tmp_path)
    writer = gguf.GGUFWriter(tmp_path / "flux.gguf", "flux")
    for name, tensor in source.state_dict().items():
        kind = gguf.GGMLQuantizationType["Q5_0" if tensor.ndim == 2 else "F32"]
        writer.add_tensor(name, gguf.quantize(tensor.numpy(), kind), raw_dtype=kind)
    finish(writer)
    return diffusers.FluxTransformer2DModel.from_single_file(
        str(tmp_path / "flux.gguf"),
        config=str(tmp_path),
        quantization_config=diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32),
    )


@torch.no_grad()
def test_a_gguf_transformer_gives_the_same_output(device, flux):
    inputs = {
        "hidden_states": torch.randn(2, 48, 64),
        "encoder_hidden_states": torch.randn(2, 7, 64),
        "pooled_projections": torch.randn(2, 32),
        "timestep": torch.rand(2),
        "img_ids": 8 * torch.rand(48, 3),
        "txt_ids": torch.zeros(7, 3),
    }
    expected = flux(**inputs).sample
    assert torch_attention_calls(lambda: flux(**inputs)) == 2

    qmill.diffusers.convert(flux).to(device)
    inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
    assert isinstance(flux.proj_out, Linear)
    assert not any(isinstance(module, torch.nn.Linear) for module in flux.modules())
    assert torch_attention_calls(lambda: flux(**inputs)) == 0
    assert relative_error(flux(**inputs).sample.cpu(), expected) < TOLERANCE

    compiled = torch.compile(flux, fullgraph=True, backend="eager")
    assert torch.equal(compiled(**inputs).sample, flux(**inputs).sample)


@torch.no_grad()
def test_an_older_attention_module_gives_the_same_output_with_a_mask(device):
    torch.manual_seed(0)
    layer = diffusers.models.attention_processor.Attention(80, 48, heads=2, dim_head=40).to(device)
    x, context = torch.randn(2, 30, 80, device=device), torch.randn(2, 9, 48, device=device)
    mask = -1e4 * (torch.arange(9) >= torch.tensor([[[9]], [[4]]])).to(device)
    expected = layer(x, context, mask)
    qmill.diffusers.convert(layer)
    assert torch_attention_calls(lambda: layer(x, context, mask)) == 0
    assert relative_error(layer(x, context, mask), expected) < 4 * 2**-11


def test_nothing_to_convert_is_an_error():
    with pytest.raises(ValueError, match="no layer to convert"):
        qmill.diffusers.convert(torch.nn.Sequential(torch.nn.Linear(32, 32)))
    with pytest.raises(ValueError, match=r"pipe\.transformer"):
        qmill.diffusers.convert(object())
