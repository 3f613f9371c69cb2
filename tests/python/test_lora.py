"""Adapters that `peft` writes, against its own model."""

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import qmill
from support.adapters import adapt
from support.blocks import row_error
from support.checkpoints import edit_json, reference_logits
from support.families import TOLERANCE, assert_matches, family_model, with_vision_tower
from support.gguf_files import save_gguf, save_gguf_adapter


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma2"])
def test_every_projection_matches_peft_from_both_containers(device, tmp_path, family):
    heads = {"num_attention_heads": 8, "head_dim": 64} if family == "llama" else {}
    model = family_model(family, **heads)
    model.save_pretrained(tmp_path)
    file = save_gguf(model, tmp_path / "model.gguf")  # It reorders Llama's Q and K, not Qwen's.
    adapted = adapt(model, tmp_path / "lora")
    for path in (tmp_path, file):
        assert_matches(adapted, path, device, lora=tmp_path / "lora")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {"r": 1, "lora_alpha": 3, "target_modules": ["k_proj", "up_proj"]}),
        (
            "mistral",
            {
                "lora_alpha": 8,
                "use_rslora": True,
                "layers_to_transform": [1],
                "target_modules": ["q_proj", "down_proj"],
            },
        ),
        (
            "mistral",
            {
                "rank_pattern": {"v_proj": 5, r"0\.mlp\..*": 72},
                "alpha_pattern": {"1.self_attn.o_proj": 7},
            },
        ),
        ("mistral", {"use_rslora": True, "target_modules": ["q_proj", "k_proj"], "lora_alpha": 32}),
        ("qwen3_moe", {"target_modules": ["q_proj", "v_proj"]}),
        ("recurrent_gemma", {}),
    ],
)
def test_an_adapters_options_match_peft(device, tmp_path, family, settings):
    model = family_model(family)
    model.save_pretrained(tmp_path)
    assert_matches(
        adapt(model, tmp_path / "lora", **settings), tmp_path, device, lora=tmp_path / "lora"
    )


@pytest.mark.parametrize(("family", "alpha"), [("llama", 32), ("qwen2", 0)])
def test_an_adapter_in_gguf_matches_peft(device, tmp_path, family, alpha):
    model = family_model(family)
    file = save_gguf(model, tmp_path / "model.gguf")
    adapted = adapt(model, tmp_path / "lora", lora_alpha=alpha or 16)  # 0 stands for the rank.
    lora = save_gguf_adapter(tmp_path / "lora", model.config, tmp_path / "lora.gguf", alpha)
    assert_matches(adapted, file, device, lora=lora)


def test_an_adapter_in_gguf_must_suit_its_model(saved):
    folder, peft_folder = saved
    model = family_model("mistral")
    file = save_gguf(model, folder / "model.gguf")
    other = save_gguf(family_model("qwen2"), folder / "other.gguf")
    lora = save_gguf_adapter(peft_folder, model.config, folder / "lora.gguf", 32)
    invoked = {gguf.Keys.Adapter.ALORA_INVOCATION_TOKENS: [5]}
    alora = save_gguf_adapter(peft_folder, model.config, folder / "alora.gguf", 32, invoked)
    for path, adapter, message in [
        (folder, lora, "is an adapter for a GGUF model"),
        (other, lora, "general.architecture is llama, and the model's is qwen2"),
        (file, file, "general.type is model, and must be adapter"),
        (file, alora, "alora.invocation_tokens"),
        (file, peft_folder / "adapter_model.safetensors", "not a GGUF file"),
    ]:
        with pytest.raises(OSError, match=message):
            qmill.Model(path, "cpu", lora=adapter)


def test_an_adapter_of_a_model_with_a_vision_tower(tmp_path):
    text = family_model("gemma3_text")
    whole = with_vision_tower(text)
    whole.save_pretrained(tmp_path)
    pattern = {"language_model.layers.0.self_attn.v_proj": 100}
    adapted = adapt(whole, tmp_path / "lora", target_modules=["v_proj"], alpha_pattern=pattern)
    assert any("vision" in name for name in load_file(tmp_path / "lora/adapter_model.safetensors"))
    logits = qmill.Model(tmp_path, "cpu", lora=tmp_path / "lora").logits(range(1, 50))
    assert row_error(logits, reference_logits(adapted, range(1, 50))) < TOLERANCE


def test_an_adapter_is_not_quantized_with_its_model(device, tmp_path):
    model = family_model("mistral")
    model.save_pretrained(tmp_path)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            kind = "Q8_0" if name == "lm_head" else "Q4_0"
            rounded = qmill.Weight.quantize(module.weight.detach(), kind, "cpu").to_numpy()
            module.weight.data = torch.from_numpy(rounded)
    expected = reference_logits(adapt(model, tmp_path / "lora"), range(50))
    logits = qmill.Model(tmp_path, device, "Q4_0", tmp_path / "lora").logits(range(50))
    # The CPU rounds the inputs of nine products in a row to 8 bits, which costs up to 0.9% each.
    assert row_error(logits, expected) < TOLERANCE + (2 * 3 * 0.009 if device == "cpu" else 0)


@pytest.fixture
def saved(tmp_path):
    model = family_model("mistral")
    model.save_pretrained(tmp_path)
    adapt(model, tmp_path / "lora")
    return tmp_path, tmp_path / "lora"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type is IA3"),
        ({"peft_type": "ADALORA", "rank_pattern": {"q.lora_E": [True, False]}}, "is ADALORA"),
        ({"use_dora": True}, "use_dora is true"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is pissa"),
        ({"layer_replication": [[0, 2], [0, 2]]}, "layer_replication is set"),
        ({"r": 8}, r"lora_A.weight is \[16, 256\], and the settings call for \[8, 256\]"),
        ({"alpha_pattern": {"(": 1}}, "cannot read the pattern"),
        ({"alpha_pattern": {"a{99999}": 1}}, "counted repeats"),
        ({"alpha_pattern": {f"{i}?": 1 for i in range(300)}}, "over 256 regular expressions"),
        ({"alpha_pattern": {"((.*)*)*x": 1}, "lora_alpha": 1e9}, "not finite in fp16"),
        ({"lora_alpha": None}, "lora_alpha is null"),
        ({"r": 10**9}, "impossible rank"),
        ({"alpha_pattern": ["q_proj"]}, "alpha_pattern must be an object"),
        ({"alpha_pattern": {"\x1b": "1"}}, r"alpha_pattern.\? must be one number"),
        ({"alpha_pattern": {"q_proj": 1, ".*": 2}}, "patterns that disagree"),
    ],
)
def test_a_setting_that_is_not_implemented_is_named(saved, settings, message):
    folder, lora = saved
    edit_json(lora / "adapter_config.json", **settings)
    with pytest.raises(OSError, match=message):
        qmill.Model(folder, "cpu", lora=lora)


def test_a_file_that_cannot_be_applied_is_named(saved):
    folder, lora = saved
    file = lora / "adapter_model.safetensors"
    whole = file.read_bytes()
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}

    def refused(message, path=lora):
        with pytest.raises(OSError, match=message):
            qmill.Model(folder, "cpu", lora=path)

    refused("is not the folder of a PEFT adapter", folder)
    file.write_bytes(whole[:-1])
    refused("is truncated")
    file.write_text("version https://git-lfs.github.com/spec/v1\n")
    refused("Git LFS pointer")
    save_file(tensors | {"base_model.model.lm_head.weight": torch.zeros(1)}, file)
    refused("lm_head.weight, which qmill cannot apply")
    name = "base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"
    save_file(tensors | {name: tensors[name] * np.nan}, file)
    refused("layers.1.mlp.up_proj are not finite")
    del tensors[name]
    save_file(tensors, file)
    refused(f"lacks tensor {name}")
