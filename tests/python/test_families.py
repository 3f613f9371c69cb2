"""Each family of models against transformers, from a folder and from a GGUF file."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import qmill
from support.blocks import row_error
from support.checkpoints import edit_json, reference_logits
from support.families import (
    FAMILIES,
    TOLERANCE,
    WINDOW,
    assert_matches,
    family_model,
    random_ids,
    with_vision_tower,
)
from support.gguf_files import save_gguf

LINEAR_ROPE = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_folder_matches_transformers(device, tmp_path, family):
    model = family_model(family)
    model.save_pretrained(tmp_path)
    assert_matches(model, tmp_path, device)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "recurrent_gemma"])
def test_a_gguf_file_matches_transformers(device, tmp_path, family):
    model = family_model(family)
    assert_matches(model, save_gguf(model, tmp_path / "model.gguf"), device)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {"sliding_window": WINDOW}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}),
        ("qwen3", {"attention_bias": True}),
        ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0]}),
        ("qwen3_moe", {"decoder_sparse_step": 2}),
        ("gpt_oss", {"swiglu_limit": 1.0, "swiglu_alpha": 1.0, "attention_bias": False}),
        ("gemma2", {"query_pre_attn_scalar": 144, "final_logit_softcapping": None}),
        ("gemma3_text", {"head_dim": 256, "query_pre_attn_scalar": 200, "num_key_value_heads": 1}),
    ],
)
def test_a_familys_options_match_transformers(device, tmp_path, family, settings):
    model = family_model(family, **settings)
    model.save_pretrained(tmp_path)
    assert_matches(model, tmp_path, device)


@pytest.mark.parametrize(("family", "layers"), [("gemma2", 46), ("gemma3_text", 62)])
def test_a_gguf_file_with_the_layers_of_gemma_27b_has_its_scale(tmp_path, family, layers):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    model = family_model(family, num_hidden_layers=layers, query_pre_attn_scalar=16, **sizes)
    model.save_pretrained(tmp_path)
    file = save_gguf(model, tmp_path / "model.gguf")
    expected = qmill.Model(tmp_path, "cpu").logits(range(30))
    np.testing.assert_array_equal(qmill.Model(file, "cpu").logits(range(30)), expected)


def test_gemma3_with_images_runs_its_text_model(tmp_path):
    rope = {"full_attention": LINEAR_ROPE, "sliding_attention": {"rope_theta": 500.0}}
    text = family_model("gemma3_text", rope_parameters=rope)
    with_vision_tower(text).save_pretrained(tmp_path)
    assert_matches(text, tmp_path, "cpu")

    # The published checkpoints state their settings in an older way.
    old = json.loads((tmp_path / "config.json").read_text())["text_config"]
    del old["rope_parameters"], old["layer_types"]
    old |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 500}
    edit_json(tmp_path / "config.json", text_config=old | {"sliding_window_pattern": 2})
    assert_matches(text, tmp_path, "cpu")


@pytest.mark.parametrize("family", ["mistral", "ministral3"])
def test_mistral3_runs_its_text_model(tmp_path, family):
    text = family_model(family, tie_word_embeddings=True)
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    whole = transformers.Mistral3ForConditionalGeneration(
        transformers.Mistral3Config(
            text_config=text.config.to_dict() | {"tie_word_embeddings": False}, vision_config=vision
        )
    )
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path)
    assert_matches(text, tmp_path, "cpu")


def test_gpt_oss_with_experts_in_mxfp4_matches_transformers(device, tmp_path):
    model = family_model("gpt_oss")
    tensors = dict(model.state_dict())
    for name in [name for name, tensor in tensors.items() if tensor.ndim == 3]:
        count, cols, rows = tensors[name].shape
        blocks = torch.randint(256, (count, rows, cols // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
        tensors.pop(name).copy_(convert_moe_packed_tensors(blocks, scales))
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    model.config.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    save_file(tensors, tmp_path / "model.safetensors")
    ids = random_ids(model, 0, margin=0.15)
    # The CPU rounds the inputs of four products in a row to 8 bits, which costs up to 0.9% each.
    eight_bit = 2 * 4**0.5 * 0.009 if device == "cpu" else 0
    logits = qmill.Model(tmp_path, device).logits(ids)
    assert row_error(logits, reference_logits(model, ids)) < TOLERANCE + eight_bit


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_a_model_in_several_files_equals_the_whole(tmp_path, family):
    model = family_model(family)
    model.save_pretrained(tmp_path / "whole")
    model.save_pretrained(tmp_path / "shards", max_shard_size="500KB")
    save_gguf(model, tmp_path / "m.gguf", split_max_tensors=10)
    parts = sorted(tmp_path.glob("m-*-of-*.gguf"))
    assert len(parts) > 1
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 1
    expected = qmill.Model(tmp_path / "whole", "cpu").logits(range(30))
    for path in (tmp_path / "shards", parts[0]):
        np.testing.assert_array_equal(qmill.Model(path, "cpu").logits(range(30)), expected)


def test_quantizing_experts_at_load_is_the_same_for_both_containers(device, tmp_path):
    model = family_model("qwen3_moe")
    model.save_pretrained(tmp_path)
    file = save_gguf(model, tmp_path / "model.gguf")
    logits = qmill.Model(file, device, quant="Q8_0").logits(range(30))
    np.testing.assert_array_equal(
        qmill.Model(tmp_path, device, quant="Q8_0").logits(range(30)), logits
    )
    errors = np.linalg.norm(logits - qmill.Model(file, device).logits(range(30)), axis=1)
    # Rounding may send a few tokens to another expert.
    assert 0 < np.median(errors / np.linalg.norm(logits, axis=1)) < 0.05


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("qwen2", {"model_type": "qwen2_vl"}, 'architecture "qwen2_vl"'),
        ("qwen2", {"model_type": "qwen3", "head_dim": 64}, "lacks tensor .*q_norm.weight"),
        ("qwen3", {"model_type": "llama"}, "has tensor .*k_norm.weight and 3 more"),
        ("qwen2", {"hidden_act": "relu"}, "hidden_act is relu"),
        ("qwen2", {"rope_parameters": {"rope_type": "new"}}, "rope_type is new"),
        ("qwen2", {"rope_parameters": {"mrope_section": [1]}}, "mrope_section"),
        ("qwen2", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok is 5"),
        ("gemma2", {"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ("gemma2", {"layer_types": ["full_attention"]}, "must name each layer"),
        ("gemma2", {"attn_logit_softcapping": 3e38}, "attn_logit_softcapping is 3e.38"),
        ("gemma2", {"final_logit_softcapping": 1e-45}, "final_logit_softcapping is 1e-45"),
        ("qwen3", {"rms_norm_eps": 0}, "rms_norm_eps is 0"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
    ],
)
def test_what_is_not_implemented_is_named(tmp_path, family, settings, message):
    family_model(family).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **settings)
    with pytest.raises(OSError, match=message):
        qmill.Model(tmp_path, "cpu")


def test_an_expert_that_is_missing_or_of_another_type_is_named(tmp_path):
    family_model("mixtral").save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    name = "model.layers.1.block_sparse_moe.experts.3.w2.weight"
    save_file(tensors | {name: tensors[name].to(torch.float16)}, file)
    with pytest.raises(OSError, match=f"{name} is F16"):
        qmill.Model(tmp_path, "cpu")
    del tensors[name]
    save_file(tensors, file)
    with pytest.raises(OSError, match=f"lacks tensor {name}"):
        qmill.Model(tmp_path, "cpu")


@pytest.mark.parametrize(
    "setting",
    [
        {"layer_types": ["attention", "mamba"]},
        {"num_local_experts": 4},
        {"position_embedding_type": "nope"},
    ],
)
def test_granites_other_layers_are_refused_by_name(tmp_path, setting):
    family_model("granitemoehybrid").save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **setting)
    with pytest.raises(OSError, match=next(iter(setting))):
        qmill.Model(tmp_path, "cpu")
