"""GPTQ and AWQ checkpoints against transformers on the weights that they stand for."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import qmill
from support.checkpoints import edit_json
from support.families import TOLERANCE, assert_matches, family_model
from support.grouped_models import save_quantized


def each_its_own(name):
    return {
        "q_proj": {"bits": 8},
        "k_proj": {"group_size": 32, "order_seed": 1},
        "v_proj": None,
        "o_proj": {"group_size": -1},
        "gate_proj": {"order_seed": 2},
        "up_proj": {"order_seed": 3},
        "down_proj": {"group_size": 256},  # Its last group is short.
    }[name.split(".")[-1]]


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        pytest.param("gptq", lambda name: {}, id="gptq"),
        pytest.param("gptq_v2", lambda name: {"bits": 8}, id="gptq-v2-8-bit"),
        pytest.param("gptq", lambda name: {"order_seed": 0}, id="act-order"),
        pytest.param("gptq", each_its_own, id="mixed"),
        pytest.param("gemm", lambda name: {}, id="awq"),
    ],
)
def test_logits_match_transformers(device, tmp_path, layout, options):
    model = family_model("qwen2")
    save_quantized(model, tmp_path, layout, options)
    # The CPU rounds the inputs of eight products in a row to 8 bits, which costs up to 0.9% each.
    eight_bit = 2 * 8**0.5 * 0.009 if device == "cpu" else 0
    assert_matches(model, tmp_path, device, TOLERANCE + eight_bit)


@pytest.mark.parametrize("layout", ["gptq", "gemm"])
def test_scales_of_any_float_type_and_alignment_give_the_same_logits(tmp_path, layout):
    save_quantized(family_model("qwen2"), tmp_path, layout)
    file = tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    scales = {name: t.bfloat16() for name, t in tensors.items() if name.endswith(".scales")}

    def logits(dtype, factor=1, padding=b""):
        save_file(tensors | {name: t.to(dtype) * factor for name, t in scales.items()}, file)
        data = file.read_bytes()
        end = 8 + int.from_bytes(data[:8], "little")
        header = data[8:end] + padding
        file.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])
        return qmill.Model(tmp_path, "cpu").logits(range(30))

    expected = logits(torch.float16)
    np.testing.assert_array_equal(logits(torch.bfloat16), expected)
    np.testing.assert_array_equal(logits(torch.float32, padding=b" "), expected)
    with pytest.raises(OSError, match=r"q_proj.*the largest scale is"):
        logits(torch.bfloat16, factor=1e8)


@pytest.mark.parametrize(
    ("layout", "name", "settings"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 64, "model_name_or_path": None}),
        ("gemm", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}),
    ],
)
def test_settings_in_the_quantizers_own_file(tmp_path, layout, name, settings):
    save_quantized(family_model("qwen2"), tmp_path, layout)
    expected = qmill.Model(tmp_path, "cpu").logits(range(30))
    config = json.loads((tmp_path / "config.json").read_text())
    del config["quantization_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / name).write_text(json.dumps(settings))
    np.testing.assert_array_equal(qmill.Model(tmp_path, "cpu").logits(range(30)), expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method is bitsandbytes"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format is marlin"),
        ({"quant_method": "awq", "version": "gemv"}, "version is gemv"),
        ({"quant_method": "awq"}, "layer model.layers.0.self_attn.q_proj"),
        ({"quant_method": "gptq", "group_size": 2**63 - 1}, "group_size is 9223372036854775807"),
        (None, "lacks tensor model.layers.0.self_attn.q_proj.weight"),
    ],
)
def test_another_kind_of_quantization_is_named(tmp_path, settings, message):
    save_quantized(family_model("mistral"), tmp_path, "gptq")
    edit_json(tmp_path / "config.json", quantization_config=settings)
    with pytest.raises(OSError, match=message):
        qmill.Model(tmp_path, "cpu")


@pytest.mark.parametrize(
    ("part", "damage", "message"),
    [
        ("g_idx", lambda t: t + 1, r"o_proj: .*g_idx\[192\] is 4"),
        ("qweight", lambda t: t[:24].copy(), "o_proj: .*bits is 3"),
        ("scales", lambda t: t.astype(np.float64), "o_proj.scales is F64"),
        ("bias", lambda t: t + 1, "has tensor .*o_proj.bias"),
    ],
)
def test_a_damaged_layer_is_named(tmp_path, part, damage, message):
    name = f"model.layers.1.self_attn.o_proj.{part}"
    model = family_model("mistral")
    save_quantized(model, tmp_path, "gptq", edit=lambda t: t.update({name: damage(t[name])}))
    with pytest.raises(OSError, match=message):
        qmill.Model(tmp_path, "cpu")


def test_act_order_without_its_order_is_refused(tmp_path):
    name = "model.layers.1.mlp.up_proj.g_idx"
    save_quantized(
        family_model("mistral"), tmp_path, "gptq", edit=lambda tensors: tensors.pop(name)
    )
    edit_json(
        tmp_path / "config.json", quantization_config={"quant_method": "gptq", "desc_act": True}
    )
    with pytest.raises(OSError, match=f"lacks tensor {name}"):
        qmill.Model(tmp_path, "cpu")


def test_quantizing_again_is_refused(tmp_path):
    save_quantized(family_model("mistral"), tmp_path, "gemm")
    with pytest.raises(ValueError, match="already AWQ"):
        qmill.Model(tmp_path, "cpu", quant="Q8_0")
