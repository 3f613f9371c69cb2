"""Hugging Face folders as their makers, and other tools than `save_pretrained`, leave them."""

import json
import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import qmill
from support.blocks import row_error
from support.checkpoints import edit_json, random_model, reference_logits
from support.families import TOLERANCE, family_model, random_ids

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def assert_matches(model, folder):
    ids = random_ids(model, seed=1)
    logits = qmill.Model(folder, "cpu").logits(ids)
    assert row_error(logits, reference_logits(model, ids)) < TOLERANCE


def edit_tensors(folder, edit):
    file = folder / "model.safetensors"
    save_file(edit({name: tensor.clone() for name, tensor in load_file(file).items()}), file)


@pytest.mark.parametrize(
    ("stated", "meant"),
    [
        (YARN | {"attention_factor": 0.7}, None),
        (YARN | {"factor": None, "attention_factor": None, "beta_fast": None}, YARN),
        (YARN | {"attn_factor": 1 / (1 + 0.1 * math.log(4))}, YARN | {"attention_factor": 1.0}),
        (YARN | {"attn_factor": 1.0, "extrapolation_factor": 1.0, "finetuned": True}, YARN),
        (YARN | {"type": "su", "original_max_position_embeddings": 128.0}, YARN),
        ({"rope_type": "dynamic", "factor": 4.0}, None),
        ({"type": "default", "mrope_section": [16, 24, 24]}, {"rope_type": "default"}),
    ],
    ids=json.dumps,
)
def test_ropes_other_settings(tmp_path, stated, meant):
    model = family_model("qwen3", rope_parameters=meant or stated)
    model.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", rope_parameters=None, rope_scaling=stated)
    assert_matches(model, tmp_path)


def test_dynamic_scaling_is_refused_past_the_trained_context(tmp_path):
    model = family_model("llama", rope_parameters={"rope_type": "dynamic", "factor": 4.0})
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"dynamic RoPE scaling .* trained context of 512"):
        qmill.Model(tmp_path, "cpu", context=513)


@pytest.mark.parametrize(
    ("family", "own", "nulls"),
    [
        ("mistral", {"num_key_value_heads": 4}, "num_key_value_heads head_dim rope_theta"),
        ("qwen2", {}, "max_window_layers attention_bias partial_rotary_factor is_causal"),
        ("gemma3_text", {}, "sliding_window_pattern rope_local_base_freq quantization_config"),
    ],
)
def test_a_null_with_one_meaning_takes_it(tmp_path, family, own, nulls):
    model = family_model(family, **own)
    model.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **dict.fromkeys(nulls.split()))
    assert_matches(model, tmp_path)


@pytest.mark.parametrize(
    ("family", "settings", "name"),
    [
        ("llama", {"rope_parameters": None, "rope_theta": None}, "rope_theta"),
        ("llama", {"rope_parameters": {"rope_theta": None}}, "rope_parameters.rope_theta"),
        ("llama", {"rope_parameters": {"rope_type": None}}, "rope_type"),
        ("llama", {"rms_norm_eps": None}, "rms_norm_eps"),
        ("llama", {"rms_norm_eps": {}}, "rms_norm_eps"),
        ("llama", {"hidden_act": None}, "hidden_act"),
        ("llama", {"max_position_embeddings": None}, "max_position_embeddings"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": None}, "max_window_layers"),
        ("qwen3", {"rope_parameters": YARN | {"truncate": None}}, "truncate"),
        ("gemma2", {"query_pre_attn_scalar": None}, "query_pre_attn_scalar"),
        ("gemma3_text", {"layer_types": None, "sliding_window_pattern": None}, "window_pattern"),
        ("recurrent_gemma", {"logits_soft_cap": None}, "logits_soft_cap"),
    ],
)
def test_a_null_never_takes_a_default_silently(tmp_path, family, settings, name):
    family_model(family).config.save_pretrained(tmp_path)
    save_file({}, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", **settings)
    with pytest.raises(OSError, match=f"config.json: .*{name} is null"):
        qmill.Model(tmp_path, "cpu")


def renamed(old, new):
    return lambda tensors: {name.replace(old, new, 1): t for name, t in tensors.items()}


def with_unused(*names):
    return lambda tensors: tensors | {name: torch.ones(4) for name in names}


@pytest.mark.parametrize(
    "edit",
    [
        renamed("model.", ""),
        renamed("model.embed_tokens", "lm_head"),
        renamed("model.", "language_model.model."),
        renamed("model.", "model.language_model."),
        with_unused("visual.blocks.0.norm1.weight", "model.vision_tower.head.bias"),
        with_unused("v_head.summary.weight", "model.rotary_emb.inv_freq"),
    ],
)
def test_tensors_under_other_names_and_unused_parts(tmp_path, edit):
    model = family_model("qwen2", tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    edit_tensors(tmp_path, edit)
    assert_matches(model, tmp_path)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_that_were_saved_stacked(tmp_path, family):
    model = family_model(family)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert_matches(model, tmp_path)


def test_gpt_oss_with_its_published_settings(tmp_path):
    rope = YARN | {"factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
    model = family_model(
        "gpt_oss", max_position_embeddings=131072, rope_parameters=rope | {"rope_theta": 150000}
    )
    model.save_pretrained(tmp_path)
    edit_json(
        tmp_path / "config.json",
        rope_parameters=None,
        rope_scaling=rope | {"beta_fast": 32.0, "beta_slow": 1.0},
        rope_theta=150000,
        experts_per_token=2,
        initial_context_length=4096,
    )
    assert_matches(model, tmp_path)


@pytest.mark.parametrize(
    "rope",
    [
        {"factor": 48.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1, "rope_theta": 1e8},
        {"factor": 64.0, "mscale_all_dim": 0.0, "llama_4_scaling_beta": 0.0, "beta_fast": 4.0},
    ],
    ids=["24B", "123B"],
)
def test_devstral_2_with_its_published_ropes(tmp_path, rope):
    rope = YARN | {"type": "yarn", "mscale": 1.0, "original_max_position_embeddings": 8} | rope
    model = family_model("ministral3", rope_parameters=rope)
    model.save_pretrained(tmp_path)
    assert_matches(model, tmp_path)


def test_a_mistral_with_a_window_in_some_layers(tmp_path):
    layer_types = ["full_attention", "sliding_attention"]
    model = random_model("ministral", head_dim=64, sliding_window=24, layer_types=layer_types)
    model.save_pretrained(tmp_path)
    assert_matches(model, tmp_path)


def test_a_llama_with_biases_on_q_k_and_v_alone(tmp_path):
    family_model("qwen2").save_pretrained(tmp_path)
    expected = qmill.Model(tmp_path, "cpu").logits(range(30))
    edit_json(tmp_path / "config.json", model_type="llama", attention_bias=True)
    np.testing.assert_array_equal(qmill.Model(tmp_path, "cpu").logits(range(30)), expected)
