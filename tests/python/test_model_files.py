"""A model's files as tools and people write them: the same result, or a message with the cause."""

import json
import os
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import qmill
from support.blocks import row_error
from support.checkpoints import edit_json, load_reference, reference_logits
from support.families import TOLERANCE, family_model
from support.gguf_files import save_gguf

IDS = list(range(100))
JSON_FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
LINEAR = {"factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0}


def answer(folder):
    return "".join(qmill.Model(folder, "cpu").generate("Grüße", 8, 0))


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_scaling": None},
        {"rope_scaling": None, "rope_theta": 500},
        {"rope_scaling": LINEAR | {"type": "linear"}, "rope_theta": 500.0},
        {"rope_scaling": LINEAR | {"rope_type": "linear"}},
        {"rope_parameters": {"rope_theta": 500.0}, "rope_theta": 20.0},
        {"rope_parameters": LINEAR | {"rope_type": "linear"}, "rope_theta": 20.0},
        {"rope_scaling": YARN | {"original_max_position_embeddings": 64, "beta_fast": 8}},
        {"rope_scaling": YARN, "original_max_position_embeddings": 32},
    ],
    ids=json.dumps,
)
def test_each_way_to_state_rope_matches_transformers(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    (folder / "config.json").write_text(json.dumps(config | settings))
    expected = reference_logits(load_reference(folder), IDS)
    assert row_error(qmill.Model(folder, "cpu").logits(IDS), expected) < TOLERANCE


def test_an_outer_original_context_leaves_gemma3s_ropes_alone(tmp_path):
    ropes = {
        "full_attention": YARN | {"original_max_position_embeddings": 128, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }
    family_model("gemma3_text", rope_parameters=ropes).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", original_max_position_embeddings=16)
    ids = IDS[1:]  # Token 0 is padding, whose logits are all 0.
    expected = reference_logits(load_reference(tmp_path), ids)
    assert row_error(qmill.Model(tmp_path, "cpu").logits(ids), expected) < TOLERANCE


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rope_scaling": {"type": "novel"}}, "rope_scaling.type is novel"),
        ({"rope_scaling": "linear"}, "rope_scaling must be an object"),
        ({"rope_scaling": YARN, "rope_parameters": {"rope_theta": 9}}, "rope_scaling overrides"),
        ({"quantization_config": "gptq"}, "quantization_config must be an object"),
        ({"rms_norm_eps": {"value": 1}}, "rms_norm_eps must be one number"),
        ({"rms_norm_eps": "1e-5"}, "rms_norm_eps must be one number"),
        ({"is_causal": False}, "is_causal is false"),
        ({"transformers_weights": "../other.safetensors"}, "transformers_weights"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ({"num_attention_heads": 10**9}, "num_attention_heads is 1000000000"),
        ({"eos_token_id": "2"}, "eos_token_id must be an integer"),
    ],
)
def test_a_setting_that_cannot_be_heeded_is_named(folder, settings, message):
    edit_json(folder / "config.json", **settings)
    with pytest.raises(OSError, match=f"config.json.*{message}"):
        answer(folder)


def test_files_saved_on_windows_give_the_same_answer(tiny, folder):
    config = json.loads((folder / "tokenizer_config.json").read_text())
    template = "{# 模板 #}\n" + config["chat_template"] + "\n"
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8-sig", newline="\r\n")
    for name in JSON_FILES:
        text = json.dumps(json.loads((folder / name).read_bytes()), indent=1, ensure_ascii=False)
        (folder / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert answer(folder.rename(folder.with_name("Мои модели (1)"))) == answer(tiny)


def in_encoding(encoding):
    def save(path):
        text = path.read_text(encoding="utf-8").replace("{", '{"é": 0,', 1)
        path.write_text(text, encoding=encoding, errors="replace")

    return save


def replace_with(make):
    return lambda path: path.unlink() or make(path)


@pytest.mark.parametrize("name", JSON_FILES)
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (in_encoding("utf-16"), "UTF-8"),
        (in_encoding("utf-16-le"), "UTF-8"),
        (in_encoding("cp1252"), "UTF-8"),
        (lambda path: path.write_text(""), "is empty"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "LFS"),
        (lambda path: path.write_text('{"a": 1,}'), "not valid JSON|not a tokenizer"),
        (lambda path: path.write_text("[" * 100_000), "JSON|not a tokenizer"),
        (lambda path: os.truncate(path, 1 << 30), r"has over \d+ bytes"),
        (replace_with(os.mkfifo), "not a regular file"),
        (replace_with(lambda path: path.symlink_to("gone")), "No such file"),
    ],
)
def test_a_damaged_json_file_is_named(folder, name, damage, message):
    damage(folder / name)
    with pytest.raises(OSError, match=message) as raised:
        answer(folder)
    assert name in str(raised.value)


def test_a_header_that_is_not_padded_gives_the_same_logits(device, tiny, folder):
    data = (folder / "model.safetensors").read_bytes()
    length = int.from_bytes(data[:8], "little")
    header = (length + 1).to_bytes(8, "little") + data[8 : 8 + length] + b" "
    (folder / "model.safetensors").write_bytes(header + data[8 + length :])
    for quant in (None, "Q4_0"):
        np.testing.assert_array_equal(
            qmill.Model(folder, device, quant).logits(IDS),
            qmill.Model(tiny, device, quant).logits(IDS),
        )


def test_shards_in_the_hubs_cache_beside_another_copy(tiny, tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    load_reference(tiny).save_pretrained(blobs, max_shard_size="2MB")
    shutil.copy(tiny / "model.safetensors", blobs / "consolidated.safetensors")
    snapshot.mkdir()
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../blobs/{blob.name}")
    np.testing.assert_array_equal(
        qmill.Model(snapshot, "cpu").logits(IDS), qmill.Model(tiny, "cpu").logits(IDS)
    )


def test_a_quantized_embedding_serves_as_the_head(device, tmp_path):
    model = family_model("qwen2", tie_word_embeddings=True)
    file = save_gguf(model, tmp_path / "model.gguf", "Q8_0")
    for module in model.modules():
        if hasattr(module, "weight") and module.weight.ndim == 2:
            blocks = gguf.quantize(module.weight.detach().numpy(), gguf.GGMLQuantizationType.Q8_0)
            module.weight.data = torch.tensor(
                gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q8_0)
            )
    # Nine products in a row may round their inputs to 8 bits, which costs up to 0.9% each.
    error = row_error(qmill.Model(file, device).logits(IDS), reference_logits(model, IDS))
    assert error < TOLERANCE + 2 * 3 * 0.009


def test_no_message_carries_a_files_control_characters(tiny, folder):
    hostile = "a\x1b[2J\x9b\nb"
    changes = [
        ("config.json", {"model_type": hostile}),
        ("config.json", {"hidden_act": hostile}),
        ("config.json", {"rope_parameters": {hostile: 1}}),
        ("tokenizer_config.json", {"bos_token": hostile, "add_bos_token": True}),
        ("tokenizer.json", {"version": hostile}),
        ("tokenizer_config.json", {"chat_template": f"{{{{ raise_exception('{hostile}') }}}}"}),
        ("model.safetensors", {hostile: load_file(tiny / "model.safetensors")["lm_head.weight"]}),
    ]
    for name, change in changes:
        if name.endswith(".json"):
            edit_json(folder / name, **change)
        else:
            save_file(load_file(tiny / name) | change, folder / name)
        with pytest.raises((OSError, ValueError), match=r"\[2J") as raised:
            answer(folder)
        assert str(raised.value).isprintable(), name
        shutil.copy(tiny / name, folder / name)
