"""`qmill.diffusers` against diffusers' own paths."""

import copy

import gguf
import peft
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


def through_gguf(source, folder, dtype=torch.float32):
    """`source`, as diffusers loads it from a GGUF file."""
    source.save_config(folder)
    writer = gguf.GGUFWriter(folder / "model.gguf", "flux")
    for name, tensor in source.state_dict().items():
        quantized = tensor.ndim == 2 and name.endswith(".weight")
        kind = gguf.GGMLQuantizationType["Q5_0" if quantized else "F32"]
        writer.add_tensor(name, gguf.quantize(tensor.numpy(), kind), raw_dtype=kind)
    finish(writer)
    return type(source).from_single_file(
        str(folder / "model.gguf"),
        config=str(folder),
        quantization_config=diffusers.GGUFQuantizationConfig(compute_dtype=dtype),
        torch_dtype=dtype,
    )


@pytest.fixture
def dense_flux():
    torch.manual_seed(0)
    return diffusers.FluxTransformer2DModel(
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=32,
        num_attention_heads=2,
        joint_attention_dim=64,
        pooled_projection_dim=32,
        axes_dims_rope=(8, 12, 12),
    )


@pytest.fixture
def flux(dense_flux, tmp_path):
    return through_gguf(dense_flux, tmp_path)


def flux_inputs():
    return {
        "hidden_states": torch.randn(2, 48, 64),
        "encoder_hidden_states": torch.randn(2, 7, 64),
        "pooled_projections": torch.randn(2, 32),
        "timestep": torch.rand(2),
        "img_ids": 8 * torch.rand(48, 3),
        "txt_ids": torch.zeros(7, 3),
    }


@torch.no_grad()
def test_a_gguf_transformer_gives_the_same_output(device, flux):
    inputs = flux_inputs()
    expected = flux(**inputs).sample
    assert torch_attention_calls(lambda: flux(**inputs)) == 2

    qmill.diffusers.convert(flux).to(device)
    inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
    assert isinstance(flux.proj_out, Linear)
    assert {type(m) for m in flux.modules() if isinstance(m, torch.nn.Linear)} == {Linear}
    assert torch_attention_calls(lambda: flux(**inputs)) == 0
    assert relative_error(flux(**inputs).sample.cpu(), expected) < TOLERANCE

    compiled = torch.compile(flux, fullgraph=True, backend="eager")
    assert torch.equal(compiled(**inputs).sample, flux(**inputs).sample)


@torch.no_grad()
@pytest.mark.parametrize("converted_first", [True, False])
def test_a_lora_gives_the_result_that_it_gives_unconverted(
    device, dense_flux, tmp_path, converted_first
):
    stock, ours = (through_gguf(dense_flux, tmp_path) for _ in range(2))
    targets = ["to_q", "to_out.0", "proj_mlp", "proj_out", "x_embedder"]
    dense_flux.add_adapter(peft.LoraConfig(r=8, target_modules=targets, init_lora_weights=False))
    diffusers.FluxPipeline.save_lora_weights(tmp_path, peft.get_peft_model_state_dict(dense_flux))

    def with_lora(model):
        pipe = diffusers.FluxPipeline(*[None] * 6, transformer=model)
        pipe.load_lora_weights(tmp_path, weight_name="pytorch_lora_weights.safetensors")
        return pipe

    inputs = flux_inputs()
    plain = stock(**inputs).sample
    expected = with_lora(stock).transformer(**inputs).sample
    assert relative_error(plain, expected) > 10 * TOLERANCE

    if converted_first:
        pipe = with_lora(qmill.diffusers.convert(ours).to(device))
    else:
        pipe = with_lora(ours)
        qmill.diffusers.convert(ours).to(device)
    inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
    with pytest.raises(TypeError, match="keep an adapter unmerged"):
        pipe.fuse_lora()
    assert relative_error(ours(**inputs).sample.cpu(), expected) < TOLERANCE
    pipe.unload_lora_weights()
    assert relative_error(ours(**inputs).sample.cpu(), plain) < TOLERANCE


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_reads_its_weights_type_gives_the_same_output(device, tmp_path, dtype):
    torch.manual_seed(0)
    sizes = {"dim": 96, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 3, "n_kv_heads": 3}
    source = diffusers.ZImageTransformer2DModel(
        **sizes, cap_feat_dim=32, axes_dims=[8, 12, 12], axes_lens=[256, 32, 32]
    )
    for token in (source.x_pad_token, source.cap_pad_token):
        token.normal_()
    image, time, caption = torch.randn(16, 1, 16, 16), torch.rand(1), torch.randn(7, 32)

    def run(model, *kind):
        return model([image.to(*kind)], time.to(*kind), [caption.to(*kind)]).sample[0].cpu()

    expected = run(through_gguf(source, tmp_path), "cpu")
    ours = qmill.diffusers.convert(through_gguf(source, tmp_path, dtype)).to(device)
    assert ours.dtype == dtype
    assert relative_error(run(ours, device, dtype), expected) < TOLERANCE


def test_a_converted_model_counts_its_parameters_and_is_not_saved(dense_flux, flux, tmp_path):
    qmill.diffusers.convert(flux)
    assert flux.num_parameters() == dense_flux.num_parameters()
    with pytest.raises(ValueError, match="not serializable"):
        flux.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


@torch.no_grad()
@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
def test_group_offloading_comes_after_converting(device, flux, level):
    inputs = {name: tensor.to(device) for name, tensor in flux_inputs().items()}
    expected = copy.deepcopy(qmill.diffusers.convert(flux)).to(device)(**inputs).sample
    flux.enable_group_offload(torch.device(device), offload_type=level, num_blocks_per_group=1)
    assert torch.equal(flux(**inputs).sample, expected)
    with pytest.raises(ValueError, match="before offloading"):
        qmill.diffusers.convert(flux)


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
