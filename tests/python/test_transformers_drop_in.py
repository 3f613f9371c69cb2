"""What users do with a transformers model, done with one from `from_gguf`."""

import copy
import gc
import io
import weakref

import peft
import pytest
import torch
import transformers

from qmill._native import library
from qmill.torch._modules import torch_device
from qmill.transformers import from_gguf, use_rg_lru
from support.adapters import adapt
from support.blocks import row_error
from support.checkpoints import load_reference
from support.families import FAMILIES, family_model
from support.gguf_files import save_gguf

IDS = torch.randint(320, (2, 24), generator=torch.Generator().manual_seed(0))
# Some 16 independent roundings to 16 bits, four times over.
TOLERANCE = 4 * 16**0.5 * 2.0**-11


def pair(tmp_path, device, family="qwen2", **settings):
    """A dense model on the CPU, and the same from a GGUF file."""
    if family == "qwen3_moe":  # Every expert is used, so rounding cannot change which ones are.
        settings["num_experts_per_tok"] = FAMILIES[family]["num_experts"]
    source = family_model(family, **settings).requires_grad_(False)
    return source, from_gguf(save_gguf(source, tmp_path / "m.gguf"), device, torch.float32)


@torch.no_grad()
def logits(model):
    return model(IDS.to(model.device)).logits.float().cpu()


@pytest.mark.parametrize("tied", [False, True])
def test_tie_weights_changes_nothing(device, tmp_path, tied):
    _, model = pair(tmp_path, device, tie_word_embeddings=tied)
    before = logits(model)
    model.tie_weights()
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == tied
    assert torch.equal(logits(model), before)


@pytest.mark.parametrize(
    ("family", "tied"), [("qwen2", True), ("qwen2", False), ("qwen3_moe", False)]
)
def test_num_parameters_is_that_of_the_dense_model(tmp_path, family, tied):
    source, model = pair(tmp_path, "cpu", family, tie_word_embeddings=tied)
    for options in ({}, {"exclude_embeddings": True}, {"only_trainable": True}):
        assert model.num_parameters(**options) == source.num_parameters(**options)


def test_a_copy_stands_alone_and_deleting_a_model_frees_it(tmp_path):
    source, model = pair(tmp_path, "cpu", tie_word_embeddings=True)
    file, expected = io.BytesIO(), logits(model)
    torch.save(model, file)
    file.seek(0)
    copies = copy.deepcopy(model), torch.load(file, weights_only=False)
    weight = weakref.ref(model.lm_head.weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()
    for other in copies:
        other.tie_weights()
        assert other.num_parameters() == source.num_parameters()
        assert torch.equal(logits(other), expected)


def test_types_and_devices_are_named_as_from_pretrained_names_them(device, tiny_gguf):
    default = from_gguf(tiny_gguf, device)
    for options, dtype in [
        ({"dtype": "auto", "device_map": device}, default.dtype),
        ({"dtype": "bfloat16", "device_map": {"": default.device}}, torch.bfloat16),
        ({"torch_dtype": torch.float16, "device": device, "device_map": "auto"}, torch.float16),
    ]:
        model = from_gguf(tiny_gguf, **options)
        assert (model.dtype, model.lm_head.weight.dtype) == (dtype, dtype)
        assert model.device == default.device
        assert model(IDS.to(device)).logits.dtype == dtype
    assert from_gguf(tiny_gguf, device_map="auto").device == from_gguf(tiny_gguf).device


@pytest.mark.parametrize(("ours", "torchs"), [(0, True), (1, False)])
def test_auto_means_the_cpu_unless_both_libraries_have_a_gpu(monkeypatch, ours, torchs):
    monkeypatch.setattr(library(), "cuda_device_count", lambda: ours)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: torchs)
    assert torch_device("auto") == "cpu"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "must be auto, float32"),
        ({"device_map": {"model": 0, "lm_head": "cpu"}}, "onto one device"),
        ({"device_map": "cuda:1", "device": "cpu"}, "give one of them"),
        ({"device_map": "disk"}, "unknown device"),
    ],
)
def test_a_type_or_placement_that_cannot_be_had_is_refused(tiny_gguf, options, message):
    with pytest.raises(ValueError, match=message):
        from_gguf(tiny_gguf, **options)


def test_a_pipeline_gives_the_dense_models_text(device, tiny, tiny_gguf):
    def text(model, **options):
        tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
        pipe = transformers.pipeline("text-generation", model, tokenizer=tokenizer, **options)
        return pipe("Once upon", max_new_tokens=4, do_sample=False)

    expected = text(load_reference(tiny), device="cpu")
    assert text(from_gguf(tiny_gguf, device, torch.float32), device=device) == expected
    assert text(from_gguf(tiny_gguf, "cpu")) == expected  # It moves to a GPU, if there is one.


def test_what_a_quantized_model_cannot_do_is_refused_and_leaves_it_whole(tiny_gguf, tmp_path):
    model = from_gguf(tiny_gguf, "cpu")
    before = logits(model)
    with pytest.raises(NotImplementedError, match="load the GGUF file again"):
        model.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()
    with pytest.raises(TypeError, match="quantized weight"):
        model.resize_token_embeddings(400, mean_resizing=False)
    with pytest.raises(IndexError):
        model(torch.tensor([[1, 9999]]))
    assert torch.equal(logits(model), before)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {}),
        ("qwen2", {"use_rslora": True, "rank_pattern": {"q_proj": 4}}),
        ("qwen2", {"target_modules": ".*(q_proj|down_proj).*"}),
        ("gemma2", {"target_modules": ["embed_tokens", "v_proj"]}),
        ("mistral", {"target_modules": ["k_proj"], "modules_to_save": ["lm_head"]}),
        ("qwen3_moe", {"target_modules": ["q_proj", "o_proj"]}),
    ],
)
def test_an_adapter_gives_pefts_result(device, tmp_path, family, settings):
    source, model = pair(tmp_path, device, family)
    plain, other = logits(source), copy.deepcopy(model)
    adapted = adapt(source, tmp_path / "adapter", **settings)
    for name, parameter in adapted.named_parameters():
        if "lora_embedding_A" in name or "modules_to_save" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    adapted.save_pretrained(tmp_path / "adapter")
    expected = logits(adapted)
    assert row_error(plain, expected) > 10 * TOLERANCE

    ours = peft.PeftModel.from_pretrained(model, tmp_path / "adapter", torch_device=device)
    assert row_error(logits(ours), expected) < TOLERANCE
    with ours.disable_adapter():
        assert row_error(logits(ours), plain) < TOLERANCE
    if "embed_tokens" in settings.get("target_modules", []):
        with pytest.raises(TypeError, match=r"PeftModel\.from_pretrained"):
            other.load_adapter(str(tmp_path / "adapter"))
    elif "modules_to_save" not in settings:  # transformers 5.17 skips those even in a dense model.
        other.load_adapter(str(tmp_path / "adapter"))
        assert row_error(logits(other), expected) < TOLERANCE


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_an_adapter_is_refused_and_leaves_it_working(tmp_path, safe_merge):
    adapted = adapt(pair(tmp_path, "cpu")[1], tmp_path / "adapter")
    before = logits(adapted)
    with pytest.raises((TypeError, AttributeError), match="quantized weight"):
        adapted.merge_and_unload(safe_merge=safe_merge)
    assert torch.equal(logits(adapted), before)


def test_dora_is_refused(tmp_path):
    source, model = pair(tmp_path, "cpu")
    adapt(source, tmp_path / "adapter", use_dora=True)
    with pytest.raises((TypeError, AttributeError), match=r"PackedWeight|quantized weight"):
        peft.PeftModel.from_pretrained(model, tmp_path / "adapter")


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_of_experts_is_refused_rather_than_dropped(tmp_path):
    source, model = pair(tmp_path, "cpu", "qwen3_moe")
    targets = {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.down_proj"]}
    adapt(source, tmp_path / "adapter", **targets)
    other = copy.deepcopy(model)
    other.load_adapter(str(tmp_path / "adapter"))
    with pytest.raises(ValueError, match="experts cannot take an adapter"):
        logits(other)
    other.delete_adapter("default")
    assert torch.equal(logits(other), logits(model))
    with pytest.raises(ValueError, match="experts cannot take an adapter"):
        peft.PeftModel.from_pretrained(model, tmp_path / "adapter")


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "recurrent_gemma"])
def test_a_model_is_as_accurate_under_autocast_as_transformers_own(device, tmp_path, family):
    if family == "recurrent_gemma":
        source = family_model(family).requires_grad_(False)
        model = use_rg_lru(copy.deepcopy(source).to(device))
    else:
        source, model = pair(tmp_path, device, family)
        model.set_attn_implementation("qmill")
    exact = logits(source)
    with torch.autocast(device, torch.bfloat16):
        ours, theirs = logits(model), logits(source.to(device))
    assert (ours - exact).norm() < 2 * (theirs - exact).norm()
