"""FP8, NVFP4 and compressed-tensors models, against transformers on the weights they stand for."""

import itertools
import json

import gguf
import numpy as np
import pytest
import torch

import qmill
import qmill.transformers
from qmill._engine import Engine, LoadOptions
from support.blocks import row_error
from support.checkpoints import edit_json, reference_logits
from support.families import TOLERANCE, assert_matches, family_model, random_ids
from support.gguf_files import edit_gguf, save_gguf
from support.named_layers import LAYERS, compressed_config, nvfp4, save_quantized

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
MODELOPT = {
    "quant_method": "modelopt",
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {"model.layers.0.mlp.up_proj": {"quant_algo": "NVFP4", "group_size": 16}},
}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 64, "actorder": None}
FLOAT8 = {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [128, 128]}
MIXED = compressed_config(INT4, FLOAT8, format="mixed-precision", transform_config={})


def tolerance(device, products=8):
    """The CPU rounds the inputs of products in a row to 8 bits, which costs up to 0.9% each."""
    return TOLERANCE + (2 * products**0.5 * 0.009 if device == "cpu" else 0)


def logits_of(path, device="cpu", ids=range(30)):
    return Engine(path, LoadOptions(device)).logits(ids)


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("llama", "fp8-block"),
        ("qwen3_moe", "fp8-row"),
        ("qwen3_next", "fp8-block"),  # It reorders rows, across blocks.
        ("qwen3_5_moe_text", "fp8-block"),  # Its shared expert joins the others.
        ("granitemoehybrid", "fp8-block"),  # Gate and up are one module.
    ],
)
def test_fp8_matches_transformers(device, tmp_path, family, kind):
    model = save_quantized(family_model(family), tmp_path, FP8, lambda module: kind)
    assert_matches(model, tmp_path, device)


def test_every_kind_of_layer_mixes_in_one_model(device, tmp_path):
    kinds = itertools.cycle([*LAYERS, None])
    model = save_quantized(family_model("qwen2"), tmp_path, MIXED, lambda module: next(kinds))
    assert_matches(model, tmp_path, device, tolerance(device))


@pytest.mark.parametrize(
    "kind", ["nvfp4-modelopt", "nvfp4-compressed", "int4-zeros", "int8-bytes", "int8-row"]
)
@pytest.mark.parametrize("family", ["qwen3_next", "granitemoehybrid"])
def test_experts_and_rearranged_rows_match(device, tmp_path, family, kind):
    # With every expert chosen, no rounding can change the choice.
    experts = {"num_experts": 2, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 128}
    settings = experts if family == "qwen3_next" else {}
    config = MODELOPT if "modelopt" in kind else MIXED
    model = save_quantized(family_model(family, **settings), tmp_path, config, lambda module: kind)
    error = row_error(logits_of(tmp_path, device), reference_logits(model, range(30)))
    assert error < tolerance(device, 16)


def test_stacked_experts_give_the_logits_of_separate_ones(tmp_path):
    def stack(tensors):
        for layer, suffix in itertools.product((0, 1), ("", "_scale_inv")):
            at = f"model.layers.{layer}.mlp.experts"
            gate, up, down = (
                torch.stack([tensors.pop(f"{at}.{e}.{part}_proj.weight{suffix}") for e in range(6)])
                for part in ("gate", "up", "down")
            )
            tensors[f"{at}.gate_up_proj{suffix}"] = torch.cat([gate, up], dim=1)
            tensors[f"{at}.down_proj{suffix}"] = down

    model = family_model("qwen3_moe", moe_intermediate_size=256)
    save_quantized(model, tmp_path / "apart", FP8, lambda module: "fp8-block")
    save_quantized(model, tmp_path / "stacked", FP8, lambda module: "fp8-block", stack)
    np.testing.assert_array_equal(logits_of(tmp_path / "stacked"), logits_of(tmp_path / "apart"))


def nvfp4_blocks(matrix):
    tensors, _ = nvfp4(torch.from_numpy(matrix), "modelopt")
    pairs = tensors["weight"].numpy()
    codes = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(matrix), -1, 4, 2, 8)
    nibbles = (codes[..., 0, :] | codes[..., 1, :] << 4).reshape(len(matrix), -1, 32)
    scales = tensors["weight_scale"].view(torch.uint8).numpy().reshape(len(matrix), -1, 4)
    return np.dstack([scales, nibbles]).reshape(len(matrix), -1), tensors["weight_scale_2"].item()


def test_nvfp4_in_gguf_takes_the_scales_beside_it(device, tmp_path):
    model = family_model("qwen3_moe", num_experts=2)
    source = save_gguf(model, tmp_path / "f32.gguf")
    values = {}

    def quantize(tensors):
        for name, w in list(tensors.items()):
            if w.ndim > 1 and name.startswith("blk.") and "gate_inp" not in name:
                blocks, scales = zip(*map(nvfp4_blocks, w.reshape(-1, *w.shape[-2:])), strict=True)
                blocks, scales = np.stack(blocks), np.float32(scales)
                decoded = gguf.dequantize(blocks, gguf.GGMLQuantizationType.NVFP4)
                values[name] = (decoded * scales[:, None, None]).reshape(w.shape)
                tensors[name] = blocks.reshape(*w.shape[:-1], -1)
                tensors[name.replace("weight", "scale")] = scales
                tensors[name.replace("weight", "input_scale")] = scales

    file = edit_gguf(source, tmp_path / "nvfp4.gguf", edit=quantize, format="NVFP4")
    plain = edit_gguf(source, tmp_path / "rounded.gguf", edit=lambda t: t.update(values))
    expected = logits_of(plain)
    assert row_error(logits_of(file, device), expected) < tolerance(device)
    loaded = qmill.transformers.from_gguf(file, device, torch.float32)
    logits = loaded(torch.arange(30, device=device)[None]).logits[0].cpu()
    assert row_error(logits, expected) < tolerance(device)


@pytest.fixture
def saved(tmp_path):
    def save(config=FP8, kind="fp8-block", **changes):
        def edit(tensors):
            for name, tensor in changes.items():
                tensors.pop(name := f"model.layers.1.self_attn.o_proj.{name}", None)
                tensors |= {} if tensor is None else {name: tensor}

        model = save_quantized(family_model("mistral"), tmp_path, config, lambda _: kind, edit)
        return tmp_path, model

    return save


@pytest.mark.parametrize(
    ("settings", "tensors"),
    [({"kv_cache_scheme": {"num_bits": 8}}, {}), ({}, {"k_scale": torch.ones(1)})],
)
def test_scales_for_the_cache_are_reported(saved, settings, tensors):
    folder, _ = saved(FP8 | settings, **tensors)
    with pytest.warns(UserWarning, match="scales for a quantized KV cache are not used"):
        logits_of(folder)


@pytest.mark.filterwarnings("error:.*KV cache")
def test_early_exports_need_no_settings_and_activations_no_scales(saved):
    folder, model = saved(None, "fp8-tensor", input_scale=torch.ones(()))
    ids = random_ids(model, 0)
    assert row_error(logits_of(folder, ids=ids), reference_logits(model, ids)) < TOLERANCE
    with pytest.raises(ValueError, match="already F8_E4M3"):
        qmill.Model(folder, "cpu", quant="Q8_0")


def rotation(location):
    return {"config_groups": {"R1": {"type": "hadamard", "apply": [{"location": location}]}}}


def test_a_scheme_that_is_not_implemented_is_named(saved):
    folder, _ = saved(MIXED | {"transform_config": rotation("weight_input")}, "int4-zeros")
    logits_of(folder)
    for config, message in [
        (FP8 | {"fmt": "e5m2"}, "fmt is e5m2"),
        ({"quant_method": "mxfp8"}, "quant_method is mxfp8"),
        (MODELOPT | {"quant_algo": "NVFP4_AWQ"}, "quant_algo is NVFP4_AWQ"),
        (json.loads(json.dumps(MODELOPT).replace("NVFP4", "W4A8_AWQ")), "quant_algo is W4A8_AWQ"),
        (MIXED | {"format": "marlin-24"}, "format is marlin-24"),
        (MIXED | {"format": "mxfp4-pack-quantized"}, "format is mxfp4-pack-quantized"),
        (MIXED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "is sparse-24-bitmask"),
        (MIXED | {"transform_config": rotation("input")}, "a transform at the location input"),
        (compressed_config(INT4 | {"num_bits": 3}), "num_bits is 3"),
        (compressed_config(INT4 | {"type": "codebook"}), "type is codebook"),
        (compressed_config(INT4 | {"type": "float", "group_size": 32}), "group_size is 32"),
        (compressed_config(INT4 | {"actorder": "group"}), "lacks tensor .*weight_g_idx"),
    ]:
        edit_json(folder / "config.json", quantization_config=config)
        with pytest.raises(OSError, match=message):
            logits_of(folder)


@pytest.mark.parametrize(
    ("config", "kind", "changes", "message"),
    [
        (FP8, "fp8-block", {"weight_scale_inv": None}, "lacks tensor .*o_proj.weight_scale"),
        (FP8, "fp8-block", {"weight_scale_inv": torch.ones(2, 8)}, r"o_proj.*scales are \[2, 8\]"),
        (FP8, "fp8-row", {"weight_scale": torch.full((1,), torch.nan)}, "o_proj.*a scale is nan"),
        (FP8, "fp8-row", {"weight_scale": torch.ones(256, 8).byte()}, "weight_scale is U8"),
        (FP8, "fp8-row", {"weight": torch.ones(256, 256).to(torch.float8_e5m2)}, "as F8_E5M2"),
        (MODELOPT, "nvfp4-modelopt", {"pre_quant_scale": torch.ones(256)}, "has tensor .*pre_q"),
        (MODELOPT, "nvfp4-modelopt", {"weight_scale_2": None}, "lacks tensor .*weight_scale_2"),
        (
            compressed_config(INT4 | {"symmetric": False}),
            "int4-zeros",
            {"weight_zero_point": None},
            "lacks tensor .*weight_zero_point",
        ),
    ],
)
def test_a_damaged_layer_is_named(saved, config, kind, changes, message):
    folder, _ = saved(config, kind, **changes)
    with pytest.raises(OSError, match=message):
        logits_of(folder)
