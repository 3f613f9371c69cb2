"""GPTQ and AWQ checkpoints against transformers on the weights that they stand for."""

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import qmill
from support.checkpoints import edit_json
from support.families import TOLERANCE, assert_matches, family_model

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def pack(codes, bits, order=slice(None)):
    """Packs the last axis into int32 words, lowest bits first."""
    fields = codes.reshape(len(codes), -1, 32 // bits)[..., order].astype(np.uint32)
    shifts = bits * np.arange(32 // bits, dtype=np.uint32)
    return np.ascontiguousarray((fields << shifts).sum(-1, dtype=np.uint32).view(np.int32))


def quantize(linear, layout, bits=4, group_size=64, order_seed=None):
    """Rounds a module's weight in place, and returns its tensors."""
    w = linear.weight.detach().numpy().T
    size = len(w) if group_size == -1 else group_size
    g_idx = np.arange(len(w), dtype=np.int32) // size
    if order_seed is not None:
        np.random.default_rng(order_seed).shuffle(g_idx)
    groups = [w[g_idx == g] for g in range(g_idx.max() + 1)]
    scales = np.stack([np.ptp(group, axis=0) / (2**bits - 1) for group in groups]).astype(
        np.float16
    )
    zeros = (-np.stack([group.min(0) for group in groups]) / scales).round().clip(1, 2**bits - 1)
    codes = (w / scales[g_idx] + zeros[g_idx]).round().clip(0, 2**bits - 1)
    linear.weight.data = torch.tensor((scales[g_idx] * (codes - zeros[g_idx])).T.copy())
    if layout == "gemm":
        qweight, qzeros = pack(codes, bits, AWQ_ORDER), pack(zeros, bits, AWQ_ORDER)
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales}
    qweight, qzeros = pack(codes.T, bits).T.copy(), pack(zeros - (layout == "gptq"), bits)
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales, "g_idx": g_idx}


def save_quantized(model, folder, layout, options=lambda name: {}, edit=lambda tensors: None):
    """`options(name)` gives a projection's own settings, or None to leave it as it is."""
    model.save_pretrained(folder)
    tensors = {name: tensor.numpy().copy() for name, tensor in model.state_dict().items()}
    for name, module in model.named_modules():
        if name.endswith("_proj") and options(name) is not None:
            del tensors[f"{name}.weight"]
            tensors.setdefault(f"{name}.bias", np.zeros(module.out_features, np.float16))
            for part, values in quantize(module, layout, **options(name)).items():
                tensors[f"{name}.{part}"] = values
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    method = {"quant_method": "awq", "version": layout, "zero_point": True}
    if layout != "gemm":
        method = {"quant_method": "gptq", "checkpoint_format": layout}
    edit_json(folder / "config.json", quantization_config=method | {"bits": 4, "group_size": 64})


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


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method is bitsandbytes"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format is marlin"),
        ({"quant_method": "awq", "version": "gemv"}, "version is gemv"),
        ({"quant_method": "awq"}, "layer model.layers.0.self_attn.q_proj"),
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


def test_quantizing_again_is_refused(tmp_path):
    save_quantized(family_model("mistral"), tmp_path, "gemm")
    with pytest.raises(ValueError, match="already AWQ"):
        qmill.Model(tmp_path, "cpu", quant="Q8_0")
