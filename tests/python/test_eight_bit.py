"""Models and products whose activations may be rounded to 8 bits."""

import pytest
import torch

import qmill
from qmill._cli.parser import parse
from qmill._engine import Engine, LoadOptions
from support.blocks import row_error
from support.checkpoints import reference_logits
from support.families import TOLERANCE, family_model, random_ids
from support.named_layers import compressed_config, save_quantized

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
FLOAT8 = {"num_bits": 8, "type": "float", "strategy": "channel"}
INT8 = FLOAT8 | {"type": "int"}
# Smaller products are faster on the streaming kernel, which has no 8-bit operands.
SIZES = {"intermediate_size": 2048, "max_position_embeddings": 1024}


def compressed(activations, weights=FLOAT8):
    config = compressed_config(weights, format=f"{weights['type']}-quantized")
    for group in config["config_groups"].values():
        group["input_activations"] = activations
    return config


@pytest.mark.parametrize(
    ("config", "stated"),
    [
        (FP8, "native"),
        ({"quant_method": "fp8"}, "f16"),
        ({"quant_method": "fbgemm_fp8"}, "native"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "native"),
        ({"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, "f16"),
        (compressed(FLOAT8 | {"strategy": "token", "dynamic": True}), "native"),
        (compressed(None), "f16"),
        (compressed(INT8 | {"strategy": "token", "dynamic": True}, INT8), "native"),
        (compressed(INT8 | {"symmetric": False}, INT8), "f16"),
    ],
)
def test_only_a_checkpoint_that_states_8_bit_activations_gets_them(tmp_path, config, stated):
    save_quantized(family_model("llama"), tmp_path, config, lambda module: "fp8-row")
    for asked, expected in (("auto", stated), ("f16", "f16"), ("int8", "int8")):
        options = parse(["run", "m", "Q", "--device", "cpu", "--activations", asked]).load
        assert Engine(tmp_path, options).activations == expected


def test_an_unknown_choice_is_named(tiny):
    with pytest.raises(ValueError, match="activations is 'int4', and must be"):
        qmill.Model(tiny, "cpu", activations="int4")
    with pytest.raises(ValueError, match="precision is 'int4', and must be"):
        qmill.matmul(
            torch.ones(1, 32), qmill.Weight.quantize(torch.ones(2, 32), "Q8_0"), precision="int4"
        )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "activations", "rounding"),
    # E4M3 rounds by 2.7% on average, and int8 rounds each of two operands by about 0.8%.
    [
        ("fp8-row", "auto", 0.027),
        ("fp8-block", "auto", 0.027),
        ("int8-row", "auto", 0.008),
        ("int4-zeros", "int8", 0.012),
    ],
)
def test_a_long_prompt_matches_transformers_within_the_roundings(
    tmp_path, kind, activations, rounding
):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("no wgmma")
    int4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 64}
    configs = {"int8-row": compressed(INT8, INT8), "int4-zeros": compressed_config(int4)}
    config = configs.get(kind, FP8)
    model = save_quantized(family_model("llama", **SIZES), tmp_path, config, lambda module: kind)
    ids = random_ids(model, 0, 900)
    expected = reference_logits(model, ids)
    rounded, plain = (
        row_error(Engine(tmp_path, LoadOptions("cuda", activations=a)).logits(ids), expected)
        for a in (activations, "f16")
    )
    # Eight products in a row each round, and the worst of many tokens has thrice the mean error.
    assert plain < TOLERANCE < rounded < 3 * 8**0.5 * rounding
