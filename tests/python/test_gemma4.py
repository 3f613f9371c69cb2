"""What is particular to Gemma 4, against transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import qmill
import qmill.transformers
from qmill._engine import Engine, LoadOptions
from support.adapters import adapt
from support.blocks import row_error
from support.checkpoints import edit_json, reference_logits
from support.families import TOLERANCE, assert_matches, family_model, random_ids
from support.gguf_files import edit_gguf, save_gguf

ALL, UNIFIED = "gemma4_text", "gemma4_unified_text"
SLIDING, FULL = "sliding_attention", "full_attention"
NO_EXPERTS = {"enable_moe_block": False, "num_experts": None, "top_k_experts": None}
# The options of the published models. That of all options, and the 12B's, are among the families.
E4B = NO_EXPERTS | {
    "attention_k_eq_v": False,
    "num_global_key_value_heads": None,
    "use_double_wide_mlp": False,
    "num_hidden_layers": 6,
    "layer_types": [SLIDING, FULL] * 3,
}
A4B = {
    "num_hidden_layers": 2,
    "layer_types": [SLIDING, FULL],
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
}


def logits_of(path, device="cpu", **options):
    return qmill.Model(path, device, **options).logits(range(30))


def assert_prefill_matches(model, path, device, **options):
    ids = random_ids(model, 0)
    logits = Engine(path, LoadOptions(device, **options)).logits(ids)
    assert row_error(logits, reference_logits(model, ids)) < TOLERANCE


@pytest.mark.parametrize("settings", [E4B, A4B], ids=["e4b", "a4b"])
def test_a_published_models_options_match_in_both_containers(device, tmp_path, settings):
    model = family_model(ALL, **settings)
    model.save_pretrained(tmp_path)
    assert_matches(model, tmp_path, device)
    assert_prefill_matches(model, save_gguf(model, tmp_path / "model.gguf"), device)


def test_other_settings_match(tmp_path):
    rope = {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.3, "rope_theta": 900.0},
        SLIDING: {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0},
    }
    rope[FULL]["factor"] = 4.0
    sizes = {"head_dim": 32, "global_head_dim": 96, "rms_norm_eps": 0.05}
    model = family_model(
        ALL, rope_parameters=rope, attention_bias=True, tie_word_embeddings=False, **sizes
    )
    model.save_pretrained(tmp_path)
    assert_prefill_matches(model, tmp_path, "cpu")


@pytest.mark.parametrize(("kv_type", "step"), [("bf16", 2**-9), ("int8", 2**-7), ("nvfp4", 2**-3)])
def test_layers_that_share_a_cache_read_it_in_its_type(device, tmp_path, kv_type, step):
    """`step` is about what the type rounds a key or a value by, beside the size of its head."""
    model = family_model(ALL, **NO_EXPERTS)
    model.save_pretrained(tmp_path)
    ids = random_ids(model, 0, 40)
    for chunk in (40, 1):
        logits = Engine(tmp_path, LoadOptions(device, kv_type=kv_type, chunk=chunk)).logits(ids)
        # Keys and values are rounded for each of four layers.
        assert row_error(logits, reference_logits(model, ids)) < TOLERANCE + 8**0.5 * step


def test_layers_that_share_a_cache_take_no_memory_for_one(tmp_path):
    sizes = []
    for shared in (0, 2):
        family_model(ALL, num_kv_shared_layers=shared).save_pretrained(tmp_path / str(shared))
        sizes.append(Engine(tmp_path / str(shared), LoadOptions("cpu")).cache_bytes)
    assert sizes[0] == 2 * sizes[1]


@pytest.mark.parametrize("family", [ALL, UNIFIED])
def test_a_folder_as_published_runs_its_text_model(tmp_path, family):
    text = family_model(family)
    config = transformers.AutoConfig.for_model(
        family.removesuffix("_text"), text_config=text.config.to_dict()
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    unused = [
        "vision_tower.std_bias",
        "audio_tower.output_proj.bias",
        "vision_embedder.pos_embedding",
    ]
    unused += [f"embed_{kind}.embedding_projection.weight" for kind in ("vision", "audio")]
    if family == ALL:
        unused += [
            f"language_model.layers.2.self_attn.{name}.weight"
            for name in ("k_proj", "v_proj", "k_norm")
        ]
    save_file(tensors | {f"model.{name}": torch.ones(4) for name in unused}, file)

    settings = json.loads((tmp_path / "config.json").read_text())["text_config"]
    del settings["per_layer_config"]
    settings |= {
        "global_head_dim": 512,
        "num_global_key_value_heads": 1,
        "use_bidirectional_attention": "vision",
        "expert_intermediate_size": None,
    }
    edit_json(tmp_path / "config.json", text_config=settings)
    assert_prefill_matches(text, tmp_path, "cpu")


def test_an_adapter_matches_in_both_containers(device, tmp_path):
    model = family_model(ALL, **NO_EXPERTS)
    model.save_pretrained(tmp_path)
    paths = (tmp_path, save_gguf(model, tmp_path / "model.gguf"))
    # Early versions of transformers had this module, and never ran it.
    model.model.layers[2].self_attn.k_proj = torch.nn.Linear(256, 512, bias=False)
    adapted = adapt(model, tmp_path / "lora", lora_alpha=16)
    for path in paths:
        assert_prefill_matches(adapted, path, device, lora=tmp_path / "lora")


def test_other_arrangements_of_a_gguf_file_give_the_same_logits(tmp_path):
    def edit(tensors):
        parts = [tensors.pop(f"blk.0.attn_{part}.weight") for part in "qkv"]
        tensors["blk.0.attn_qkv.weight"] = np.concatenate(parts)
        gate, up = np.split(tensors.pop("blk.1.ffn_gate_up_exps.weight"), 2, axis=1)
        tensors["blk.1.ffn_gate_exps.weight"], tensors["blk.1.ffn_up_exps.weight"] = gate, up
        for name in ("blk.2.attn_k", "blk.2.attn_v", "blk.2.attn_k_norm", "v.patch_embd", "a.x"):
            tensors[f"{name}.weight"] = np.ones(4, np.float32)

    plain = save_gguf(family_model(ALL), tmp_path / "plain.gguf")
    towers = {"vision.projector.scale_factor": 3, "audio.conv_kernel_size": 5}
    other = edit_gguf(plain, tmp_path / "other.gguf", towers, edit)
    np.testing.assert_array_equal(logits_of(other), logits_of(plain))


def test_suppressed_tokens_get_the_least_logit(device, tmp_path):
    family_model(UNIFIED).save_pretrained(tmp_path)
    expected = logits_of(tmp_path, device)
    likely = int(expected[-1].argmax())
    edit_json(tmp_path / "generation_config.json", suppress_tokens=[likely, 258882])
    expected[:, likely] = -3  # The soft cap.
    np.testing.assert_array_equal(logits_of(tmp_path, device), expected)


@pytest.mark.parametrize("settings", [{}, E4B, A4B | NO_EXPERTS], ids=["all", "e4b", "31b"])
def test_from_gguf_gives_its_sources_logits_and_decodes(device, tmp_path, settings):
    source = family_model(ALL, **settings)
    file = save_gguf(source, tmp_path / "model.gguf")
    model = qmill.transformers.from_gguf(file, device, torch.float32)
    ids = random_ids(source, 0, 40)
    batch = torch.tensor([ids], device=device)
    start = model(batch[:, :-1])
    last = model(batch[:, -1:], past_key_values=start.past_key_values)
    logits = torch.cat([start.logits[0], last.logits[0]]).cpu()
    assert row_error(logits, reference_logits(source, ids)) < TOLERANCE


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_kv_shared_layers": 3}, "leaves layer 1 no earlier layer"),
        ({"num_kv_shared_layers": 9}, "leaves layer 0 no earlier layer"),
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention is all"),
        ({"per_layer_config": {"3": {"head_dim": 1024}}}, "3.head_dim is 1024"),
        ({"per_layer_config": {"3": {"head_dim": 512}}}, "1.head_dim is 256"),
        ({"per_layer_config": {"0": {"num_key_value_heads": 3}}}, "3 KV heads do not divide"),
        ({"per_layer_config": {"0": {"sliding_window": 8}}}, "0.sliding_window"),
        ({"attention_k_eq_v": False}, "lacks tensor .*1.self_attn.v_proj"),
    ],
)
def test_what_is_not_implemented_is_named(tmp_path, settings, message):
    family_model(ALL).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **settings)
    with pytest.raises(OSError, match=message):
        qmill.Model(tmp_path, "cpu")
