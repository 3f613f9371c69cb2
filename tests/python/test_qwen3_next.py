"""What is particular to Qwen3-Next and Qwen3.5, against transformers."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import qmill
from qmill._engine import Engine, LoadOptions
from qmill.transformers import from_gguf, use_gated_delta_rule
from support.adapters import adapt
from support.blocks import row_error
from support.checkpoints import VOCAB, edit_json, reference_logits
from support.families import TOLERANCE, assert_matches, family_model, random_ids
from support.gguf_files import edit_gguf, save_gguf
from support.grouped_models import save_quantized

NEXT, DENSE, MOE = "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"


def logits_of(path, device="cpu"):
    return qmill.Model(path, device).logits(range(30))


def assert_prefill_matches(model, path, device, **options):
    ids = random_ids(model, 0)
    logits = Engine(path, LoadOptions(device, **options)).logits(ids)
    assert row_error(logits, reference_logits(model, ids)) < TOLERANCE


def assert_converted_matches(model, converted):
    ids = random_ids(model, 0)
    assert row_error(reference_logits(converted, ids), reference_logits(model, ids)) < TOLERANCE


@pytest.mark.parametrize("value_heads", [2, 4, 6])
@pytest.mark.parametrize("family", [NEXT, DENSE])
def test_value_heads_match_in_both_containers_and_with_an_adapter(
    device, tmp_path, family, value_heads
):
    model = family_model(family, linear_num_value_heads=value_heads)
    model.save_pretrained(tmp_path)
    paths = (tmp_path, save_gguf(model, tmp_path / "model.gguf"))
    for path in paths:
        assert_prefill_matches(model, path, device)
    adapted = adapt(model, tmp_path / "lora", target_modules=r".*attn\..*proj.*", lora_alpha=16)
    for path in paths:
        assert_prefill_matches(adapted, path, device, lora=tmp_path / "lora")


def test_an_adapter_on_the_shared_expert_and_its_gate_matches(device, tmp_path):
    model = family_model(MOE)
    model.save_pretrained(tmp_path)
    adapted = adapt(model, tmp_path / "lora", target_modules=r".*shared_expert(_gate|\..*_proj)")
    assert_matches(adapted, tmp_path, device, lora=tmp_path / "lora")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (DENSE, {"attention_bias": True, "linear_key_head_dim": 64, "linear_conv_kernel_dim": 2}),
        (DENSE, {"layer_types": ["linear_attention"] * 2, "linear_value_head_dim": 48}),
        (
            DENSE,
            {
                "rope_parameters": {
                    "rope_type": "yarn",
                    "factor": 4.0,
                    "original_max_position_embeddings": 128,
                }
            },
        ),
        (NEXT, {"mlp_only_layers": [0], "norm_topk_prob": False}),
    ],
)
def test_options_match_transformers(device, tmp_path, family, settings):
    model = family_model(family, **settings)
    model.save_pretrained(tmp_path)
    assert_matches(model, tmp_path, device)


def test_attention_keeps_all_of_5000_tokens(device, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 64, "initializer_range": 0.12}
    heads = {"num_attention_heads": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    model = family_model(DENSE, max_position_embeddings=8192, **sizes, **heads)
    model.set_attn_implementation("sdpa")
    model.save_pretrained(tmp_path)
    ids = np.random.default_rng(0).integers(VOCAB, size=5000).tolist()
    logits = Engine(tmp_path, LoadOptions(device, chunk=512, sequences=1)).logits(ids)
    assert row_error(logits, reference_logits(model, ids)) < TOLERANCE


@pytest.mark.parametrize("family", [DENSE, MOE])
def test_a_folder_with_a_vision_tower_and_a_draft_layer_runs_its_text_model(tmp_path, family):
    text = family_model(
        family, num_hidden_layers=4, layer_types=None, tie_word_embeddings=family == DENSE
    )
    vision = {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 1,
        "out_hidden_size": 256,
    }
    config = transformers.AutoConfig.for_model(
        family.removesuffix("_text"),
        text_config=text.config.to_dict(),
        vision_config=vision,
        tie_word_embeddings=family == DENSE,
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(tensors | {"mtp.fc.weight": torch.ones(256, 512)}, file)

    # These settings are those of published checkpoints, which transformers does not write.
    settings = json.loads((tmp_path / "config.json").read_text())["text_config"]
    del settings["layer_types"], settings["tie_word_embeddings"]
    settings["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}
    settings |= {
        "attn_output_gate": True,
        "output_gate_type": "swish",
        "full_attention_interval": 4,
        "mlp_only_layers": [],
        "mtp_num_hidden_layers": 1,
        "mamba_ssm_dtype": "float32",
    }
    edit_json(tmp_path / "config.json", text_config=settings)
    assert_prefill_matches(text, tmp_path, "cpu")


def join(tensors, whole, *parts, layer=0, axis=0):
    names = (f"blk.{layer}.{part}.weight" for part in parts)
    tensors[f"blk.{layer}.{whole}.weight"] = np.concatenate(list(map(tensors.pop, names)), axis)


def fuse_all(tensors):
    join(tensors, "attn_qkv_gate", "attn_qkv", "attn_gate")
    join(tensors, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
    join(tensors, "attn_qkv", "attn_q", "attn_k", "attn_v", layer=1)
    join(tensors, "ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", axis=1)


def add_draft_layer(tensors):
    tensors |= {
        name.replace("blk.1.", "blk.2."): t for name, t in tensors.items() if "blk.1." in name
    }
    tensors["blk.2.nextn.enorm.weight"] = np.ones(256, np.float32)


def as_ollama(tensors):
    tensors["blk.0.ssm_dt"] = tensors.pop("blk.0.ssm_dt.bias")
    tensors["blk.0.ffn_gate_inp_shexp.weight"] = tensors["blk.0.ffn_gate_inp_shexp.weight"][None]
    tensors["mtp.fc.weight"] = tensors["v.pos_embed.weight"] = np.ones((4, 4), np.float32)


DRAFT_SETTINGS = {
    "block_count": 3,
    "nextn_predict_layers": 1,
    "attention.recurrent_layers": [True, False, False],
}
OLLAMA_SETTINGS = {
    "attention.recurrent_layers": None,
    "full_attention_interval": 2,
    "attention.head_count_kv": [0, 2],
    "feed_forward_length": 0,
    "ssm.v_head_reordered": True,
    "rope.mrope_interleaved": True,
    "mrope_sections": [11, 11, 10],
    "image_token_id": 5,
    "vision_start_token_id": 6,
    "vision.block_count": 1,
}


@pytest.mark.parametrize(
    ("settings", "edit"),
    [({}, fuse_all), (DRAFT_SETTINGS, add_draft_layer), (OLLAMA_SETTINGS, as_ollama)],
)
def test_other_arrangements_of_a_gguf_file_give_the_same_logits(tmp_path, settings, edit):
    plain = save_gguf(family_model(MOE), tmp_path / "plain.gguf")
    other = edit_gguf(plain, tmp_path / "other.gguf", settings, edit)
    np.testing.assert_array_equal(logits_of(other), logits_of(plain))
    np.testing.assert_array_equal(
        *(reference_logits(from_gguf(file, "cpu"), range(30)) for file in (other, plain))
    )


def test_an_early_gguf_file_of_qwen3_next_keeps_its_projection_whole(tmp_path):
    model = family_model(NEXT)

    def edit(tensors):
        del tensors["blk.0.attn_qkv.weight"], tensors["blk.0.attn_gate.weight"]
        tensors["blk.0.ssm_in.weight"] = model.state_dict()[
            "model.layers.0.linear_attn.in_proj_qkvz.weight"
        ].numpy()

    file = edit_gguf(save_gguf(model, tmp_path / "new.gguf"), tmp_path / "old.gguf", {}, edit)
    assert_prefill_matches(model, file, "cpu")
    assert_converted_matches(model, from_gguf(file, "cpu"))


def test_modules_of_different_types_take_products_of_their_own(device, tmp_path):
    model = family_model(MOE)
    tensors = dict(model.state_dict())
    for name in ("0.linear_attn.in_proj_a", "1.mlp.shared_expert.up_proj"):
        weight = tensors[f"model.layers.{name}.weight"]
        tensors[f"model.layers.{name}.weight"] = weight.copy_(weight.half()).half()
    model.config.save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "model.safetensors")
    assert_matches(model, tmp_path, device)


@pytest.mark.parametrize(
    ("layout", "options"), [("gptq", {}), ("gptq_v2", {"bits": 8}), ("gemm", {})]
)
def test_the_rows_of_quantized_modules_are_reordered_without_loss(
    device, tmp_path, layout, options
):
    model = family_model(NEXT, mlp_only_layers=[0, 1])
    reordered = ("in_proj_qkvz", "in_proj_ba", "q_proj")
    save_quantized(
        model, tmp_path, layout, lambda name: options if name.endswith(reordered) else None
    )
    # The CPU rounds the inputs of two products in a row to 8 bits, which costs up to 0.9% each.
    eight_bit = 2 * 2**0.5 * 0.009 if device == "cpu" else 0
    assert (
        row_error(logits_of(tmp_path, device), reference_logits(model, range(30)))
        < TOLERANCE + eight_bit
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"linear_num_key_heads": 4}, "4 key heads do not divide its 6 value heads"),
        ({"linear_key_head_dim": 256}, "linear_key_head_dim is 256"),
        ({"layer_types": ["linear_attention"]}, "must name each layer"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type is sigmoid"),
        ({"attn_output_gate": False}, "attn_output_gate is false"),
    ],
)
def test_what_is_not_implemented_is_named(tmp_path, settings, message):
    family_model(DENSE).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **settings)
    with pytest.raises(OSError, match=message):
        qmill.Model(tmp_path, "cpu")


def test_from_gguf_joins_projections_of_different_formats(tmp_path):
    def narrow(tensors):
        tensors["blk.0.attn_gate.weight"] = tensors["blk.0.attn_gate.weight"].astype(np.float16)

    model = family_model(NEXT)
    file = edit_gguf(save_gguf(model, tmp_path / "a.gguf"), tmp_path / "b.gguf", {}, narrow)
    assert_converted_matches(model, from_gguf(file, "cpu"))


def test_from_gguf_takes_an_adapter_in_transformers_order_of_heads(tmp_path):
    model = family_model(DENSE)
    converted = from_gguf(save_gguf(model, tmp_path / "model.gguf"), "cpu")
    adapted = adapt(model, tmp_path / "lora", target_modules=r".*linear_attn\.\w+_proj\w*")
    assert_converted_matches(adapted, peft.PeftModel.from_pretrained(converted, tmp_path / "lora"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_from_gguf_moves_onto_the_delta_rules_kernels(device, tmp_path, dtype):
    model = family_model(DENSE)
    converted = from_gguf(save_gguf(model, tmp_path / "model.gguf"), device, dtype)
    assert_converted_matches(model, use_gated_delta_rule(converted))
